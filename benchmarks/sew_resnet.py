"""A SEW ResNet training step beside SpikingJelly 2.0, eager and compiled, in both memory formats."""

import argparse
from functools import partial

import torch
from harness import DTYPES, Cases, Job, compare, dtype_label, parser, training_job

import deepspike as ds


def _images(options: argparse.Namespace) -> torch.Tensor:
    return torch.randn(options.batch, 3, options.size, options.size, device=options.device)


def ours(depth: int, dtype: str, options: argparse.Namespace) -> Job:
    model = ds.create_model(f"sew_resnet{depth}", time_steps=options.time_steps).to(options.device)
    return training_job(model, partial(model, _images(options)), dtype)


def spikingjelly_fastest(model: torch.nn.Module, dtype: str, options: argparse.Namespace) -> torch.nn.Module:
    """Under mixed precision on a GPU, SpikingJelly leaves its fused kernels unless it is prepared like this."""
    from spikingjelly.activation_based import precision

    if options.device != "cuda" or dtype != "bf16":
        return model
    config = precision.PrecisionConfig(mode="bf16", neuron_storage="fp32")
    return precision.prepare_model_for_precision(model, options.device, config).model


def spikingjelly(depth: int, dtype: str, options: argparse.Namespace, compiled: bool, channels_last: bool) -> Job:
    from spikingjelly.activation_based import functional, neuron, surrogate
    from spikingjelly.activation_based.model import sew_resnet

    settings = {"spiking_neuron": neuron.IFNode, "surrogate_function": surrogate.ATan(), "detach_reset": True}
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = getattr(sew_resnet, f"sew_resnet{depth}")(cnf="ADD", **settings).to(options.device, memory_format=layout)
    functional.set_step_mode(model, "m")
    model = spikingjelly_fastest(model, dtype, options)
    steps = _images(options).repeat(options.time_steps, 1, 1, 1).contiguous(memory_format=layout)
    steps = steps.unflatten(0, (options.time_steps, -1))
    forward = torch.compile(model) if compiled else model
    return training_job(model, lambda: forward(steps).mean(0), dtype, partial(functional.reset_net, model))


def convolutions(depth: int, dtype: str, options: argparse.Namespace) -> Job:
    """The network's convolutions alone as PyTorch runs them, stem once: the floor for any faster neuron."""
    model, layers = ds.create_model(f"sew_resnet{depth}", time_steps=options.time_steps).to(options.device), []

    def note(layer: ds.nn.Conv2d, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        x, grad = (torch.randn_like(t.flatten(0, 1), dtype=DTYPES[dtype]) for t in (inputs[0], output))
        weight = layer.weight.to(x.dtype).requires_grad_()
        layers.append((x.requires_grad_(bool(layers)), weight, grad, layer.stride, layer.padding))

    for layer in model.modules():
        if isinstance(layer, ds.nn.Conv2d):
            layer.register_forward_hook(note)
    with torch.no_grad():
        model(_images(options))

    def run(_: torch.Tensor) -> None:
        for x, weight, grad, *geometry in layers:
            torch.autograd.grad(torch.conv2d(x, weight, None, *geometry), [weight, x][: 1 + x.requires_grad], grad)

    return Job(torch.Tensor, run, [])


def cases(options: argparse.Namespace) -> Cases:
    found = {}
    for depth in options.depths:
        for dtype in options.dtypes:
            case = depth, dtype, options
            contenders = {"deepspike": partial(ours, *case)}
            for compiled in False, True:
                for channels_last in (True,) if options.channels_last else (False, True):
                    name = f"SpikingJelly, {'compiled' if compiled else 'eager'}{', channels-last' * channels_last}"
                    contenders[name] = partial(spikingjelly, *case, compiled, channels_last)
            contenders["PyTorch's convolutions alone"] = partial(convolutions, *case)
            sizes = f"T = {options.time_steps}, batch {options.batch}, {options.size}²"
            found[f"SEW-ResNet-{depth}, {dtype_label(dtype, options)}, {sizes}"] = contenders
    return found


def arguments() -> argparse.ArgumentParser:
    flags = parser(__doc__)
    flags.add_argument("--depths", type=int, nargs="+", default=[18])
    flags.add_argument("--batch", type=int, default=4)
    flags.add_argument("--size", type=int, default=224)
    flags.add_argument("--time-steps", type=int, default=4)
    flags.add_argument("--channels-last", action="store_true", help="leave out SpikingJelly's other memory format")
    return flags


if __name__ == "__main__":
    options = arguments().parse_args()
    compare(cases(options), options)
