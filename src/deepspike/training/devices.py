"""Where a run computes: its device, its precision, and its place among the ranks."""

import gc
from typing import Any

import torch
from torch import distributed

from deepspike.errors import InputError
from deepspike.kernels.convolution import cpu_gains_from_bfloat16


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype to autocast to; float32 means no autocast."""
    if precision == "fp16" and device.type == "cpu":
        raise InputError("fp16 needs a GPU. On a CPU use --precision auto, bf16 or float32.")
    if precision != "auto":
        return {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_gains_from_bfloat16() else torch.float32


def from_first_rank(function: Any) -> Any:
    """Call `function` on the first rank alone. Every rank gets its result, or raises its error."""
    if not distributed.is_initialized():
        return function()
    outcome = [None]
    if distributed.get_rank() == 0:
        try:
            outcome = [function()]
        except (InputError, OSError) as error:
            outcome = [error]  # type: ignore[list-item]
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def leave_ranks() -> None:
    """Close the process group, if `torchrun` had one opened."""
    if distributed.is_initialized():
        # A group that DDP still holds would keep its threads running into Python's shutdown, which can abort.
        distributed.barrier()
        gc.collect()
        distributed.destroy_process_group()
