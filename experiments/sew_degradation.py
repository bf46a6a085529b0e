"""A network 16 channels wide, trained on the digits at three depths with each kind of block."""

import torch
from common import arguments, heading, images, row, spread

import deepspike as ds
from deepspike.models.sew import small_net

DEPTHS = 2, 8, 32


def training_accuracy(block: str, depth: int, seed: int) -> float:
    """Over the last epoch, in percent. Degradation is a failure to fit, so the training set shows it."""
    torch.manual_seed(seed)
    model = small_net(16, [(16, depth)], in_channels=1, block=block)
    optimiser, epochs = torch.optim.Adam(model.parameters(), 0.01), 8 * options.scale
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        right = 0
        for chosen in torch.randperm(len(x)).split(64):
            logits = model(x[chosen])
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels[chosen]).backward()
            optimiser.step()
            right += int((logits.argmax(1) == labels[chosen]).sum())
        schedule.step()
    return 100 * right / len(x)


options = arguments(__doc__)
x, labels = images("digits", "train", ds.data.Preprocessing(8, 1, (0.3,), (0.4,)), 1024)
heading("Training accuracy, %", *(f"{depth} blocks" for depth in DEPTHS))
for block in "sew", "spiking", "plain":
    row(block, *(spread(training_accuracy(block, n, seed) for seed in range(options.seeds)) for n in DEPTHS))
