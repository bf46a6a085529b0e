"""One LIF layer, forward and backward, beside SpikingJelly 2.0."""

import argparse
from functools import partial

import torch
from harness import DTYPES, Job, parser, race, report
from sew_resnet import spikingjelly_fastest

import deepspike as ds


def job(library: str, dtype: str, options: argparse.Namespace, compiled: bool = False) -> Job:
    x, upstream = torch.randn(2, options.time_steps, options.neurons, device=options.device, dtype=DTYPES[dtype])
    x = (x * 2).requires_grad_()
    if library == "deepspike":
        layer, reset = ds.nn.LIF(), list
    else:
        from spikingjelly.activation_based import neuron, surrogate

        layer = neuron.LIFNode(surrogate_function=surrogate.ATan(), detach_reset=True, step_mode="m")
        reset = layer.reset
        layer = spikingjelly_fastest(layer, dtype, options)
    forward = partial(torch.compile(layer) if compiled else layer, x)
    return Job(forward, lambda spikes: (torch.autograd.grad(spikes, x, upstream), reset()), [])


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--neurons", type=int, default=2**20)
    flags.add_argument("--time-steps", type=int, default=16)
    flags.set_defaults(device="cpu", dtypes=["float32"])
    options = flags.parse_args()
    for dtype in options.dtypes:
        contenders = {
            "deepspike": partial(job, "deepspike", dtype, options),
            "SpikingJelly, eager": partial(job, "spikingjelly", dtype, options),
            "SpikingJelly, compiled": partial(job, "spikingjelly", dtype, options, compiled=True),
        }
        report(f"LIF, {dtype}, T = {options.time_steps}, {options.neurons:,} neurons", race(contenders, options))
