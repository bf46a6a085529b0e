"""Firing and gradients, block by block, in a freshly initialised ResNet-152."""

from functools import partial

import torch
from common import arguments, band, heading, images, panels, row, save, spread

import deepspike as ds

NETWORKS = {
    "SEW ADD": ("sew_resnet152", {"join": "add"}),
    "SEW IAND": ("sew_resnet152", {"join": "iand"}),
    "SEW AND": ("sew_resnet152", {"join": "and"}),
    "Spiking": ("spiking_resnet152", {}),
}
# Each threshold and α gives the surrogate another slope at an input of 1: 1, 0.29 and 1.5.
NEURONS = {"θ = 1, α = 2": (1.0, 2.0), "θ = 0.5, α = 2": (0.5, 2.0), "θ = 1, α = 3": (1.0, 3.0)}
FIRST, LAST = 11, 46
"""Of the third stage. The 35 blocks after its first have identity shortcuts."""


def by_block(network: str, seed: int, **settings: object) -> torch.Tensor:
    """[2, blocks]: the percentage of each block's outputs that are not zero, and the norm of their gradient."""
    torch.manual_seed(seed)
    x, labels = images(options.imagenet, "train", preprocessing, 4 * options.scale, seed)
    model, outputs = ds.create_model(NETWORKS[network][0], **NETWORKS[network][1], **settings), []
    for block in model.modules():
        if isinstance(block, ds.nn.Block):
            block.register_forward_hook(lambda *call: outputs.append(call[-1]))
    gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), labels), outputs)
    return torch.tensor([[100 * (y != 0).double().mean() for y in outputs], [g.double().norm() for g in gradients]])


def measure(label: str, network: str, **settings: object) -> tuple[torch.Tensor, ...]:
    active, norms = torch.stack([by_block(network, seed, **settings) for seed in range(options.seeds)]).unbind(1)
    growth = (norms[:, FIRST] / norms[:, LAST]).log10()
    cell = spread(growth.tolist()) if growth.isfinite().all() else "no gradient"
    row(label, spread(active[:, FIRST].tolist()), spread(active[:, LAST].tolist()), cell)
    return active, norms


options = arguments(__doc__, "imagenet")
preprocessing = ds.data.Preprocessing(64, 3, ds.data.IMAGENET.mean, ds.data.IMAGENET.std)
figure, (firing, gradient) = panels(("Block", "Active outputs, %"), ("Block", "Norm of the gradient"))
firing.set(title="Random init")
gradient.set(title="Zero init", yscale="log")
colours = {network: f"C{index}" for index, network in enumerate(NETWORKS)}
heading("Third stage", "Active at its start, %", "At its end", "Gradient, start over end: log₁₀")
for network in NETWORKS:
    band(firing, range(1, 51), measure(network, network)[0], network, color=colours[network])
for network in "SEW ADD", "Spiking":
    for (name, (threshold, alpha)), dashes in zip(NEURONS.items(), ["-", "--", ":"], strict=True):
        neuron = partial(ds.nn.IF, threshold=threshold, surrogate=ds.nn.ATan(alpha))
        norms = measure(f"{network}, zero init, {name}", network, zero_init=True, neuron=neuron)[1]
        label = network if dashes == "-" else f"{network}, {name}"
        band(gradient, range(1, 51), norms, label, color=colours[network], linestyle=dashes)
save(figure, options.out / "claim_depth.png")
