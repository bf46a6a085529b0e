"""A training step of 7B-Net, the event-camera SEW network, beside the same network of SpikingJelly 2.0's layers."""

import argparse
from functools import partial

import torch
from harness import Cases, Job, compare, dtype_label, parser, training_job
from peers import in_spikingjelly
from sew_resnet import spikingjelly_fastest
from spikingjelly.activation_based import functional
from torch import Tensor

import deepspike as ds


def _frames(options: argparse.Namespace) -> Tensor:
    """Counts [T, B, 2, H, W], channels-last, with events at about a tenth of the pixels."""
    rates = torch.full((options.time_steps, options.batch, options.size, options.size, 2), 0.1, device=options.device)
    return torch.poisson(rates).movedim(-1, 2)


def ours(dtype: str, options: argparse.Namespace) -> Job:
    model = ds.create_model("sew_7b").to(options.device)
    return training_job(model, partial(model, _frames(options).transpose(0, 1)), dtype)


def spikingjelly(dtype: str, options: argparse.Namespace, compiled: bool) -> Job:
    model = spikingjelly_fastest(in_spikingjelly(ds.create_model("sew_7b").to(options.device)), dtype, options)
    forward, frames = torch.compile(model) if compiled else model, _frames(options)
    return training_job(model, lambda: forward(frames).mean(0), dtype, partial(functional.reset_net, model))


def cases(options: argparse.Namespace) -> Cases:
    found = {}
    for dtype in options.dtypes:
        contenders = {"deepspike": partial(ours, dtype, options)}
        for name, compiled in ("eager", False), ("compiled", True):
            contenders[f"SpikingJelly, {name}, channels-last"] = partial(spikingjelly, dtype, options, compiled)
        sizes = f"T = {options.time_steps}, batch {options.batch}, {options.size}²"
        found[f"7B-Net, {dtype_label(dtype, options)}, {sizes}"] = contenders
    return found


def arguments() -> argparse.ArgumentParser:
    flags = parser(__doc__)
    flags.add_argument("--batch", type=int, default=4)
    flags.add_argument("--size", type=int, default=128, help="at least 128")
    flags.add_argument("--time-steps", type=int, default=8)
    return flags


if __name__ == "__main__":
    options = arguments().parse_args()
    compare(cases(options), options)
