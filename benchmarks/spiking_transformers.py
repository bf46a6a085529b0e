"""A training step of each Transformer beside the same model in plain PyTorch, eager and compiled."""

import argparse
from functools import partial

import torch
from harness import Cases, Job, compare, dtype_label, parser, training_job
from plain_transformers import ESpikeFormer, RTFormer

import deepspike as ds
from deepspike.models import model_defaults

SIDES = {"espikeformer_10m": 224, "rtformer_4_384": 32}


def plain_model(name: str, **arguments: object) -> torch.nn.Module:
    a = model_defaults(name) | arguments
    if name.startswith("rtformer"):
        return RTFormer(a["depth"], a["width"], a["pools"], a["time_steps"], a["num_classes"])
    return ESpikeFormer(a["widths"], a["depths"], a["num_classes"])


def job(name: str, kind: str, dtype: str, options: argparse.Namespace) -> Job:
    batch, side = options.batch, SIDES[name]
    where = {"device": options.device, "memory_format": torch.channels_last}
    model = (ds.create_model(name) if kind == "deepspike" else plain_model(name)).to(**where)
    forward = torch.compile(model) if "compiled" in kind else model
    return training_job(model, partial(forward, torch.randn(batch, 3, side, side).to(**where)), dtype)


def cases(options: argparse.Namespace) -> Cases:
    return {
        f"{name}, {dtype_label(dtype, options)}, batch {options.batch}, {SIDES[name]}²": {
            kind: partial(job, name, kind, dtype, options)
            for kind in ("deepspike", "PyTorch, eager", "PyTorch, compiled")
        }
        for name in options.models
        for dtype in options.dtypes
    }


def arguments() -> argparse.ArgumentParser:
    flags = parser(__doc__)
    flags.add_argument("--models", nargs="+", choices=SIDES, default=list(SIDES))
    flags.add_argument("--batch", type=int, default=8)
    return flags


if __name__ == "__main__":
    options = arguments().parse_args()
    compare(cases(options), options)
