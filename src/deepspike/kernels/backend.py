"""Which code runs a tensor: the device's kernels by default, or the reference."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

_DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float32, torch.bfloat16, torch.float16)}
_NUMBA = "deepspike.kernels.cpu"
_PACKAGES = {"cpu": _NUMBA, "cuda": "deepspike.kernels.gpu"}
_package = cache(importlib.import_module)

# PyTorch's Windows builds come without Triton.
if importlib.util.find_spec("triton") is None:
    del _DTYPES["cuda"]

# Not thread-local: autograd may recompute a checkpointed block on a thread of its own.
_use_reference = False

# OpenMP does not survive a fork, so a DataLoader worker that entered a threaded kernel would be killed.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _DTYPES.pop("cpu", None))


@contextmanager
def reference(enabled: bool = True) -> Iterator[None]:
    """Run every layer in plain PyTorch, in the whole process, until the block ends."""
    global _use_reference
    before, _use_reference = _use_reference, _use_reference or enabled
    try:
        yield
    finally:
        _use_reference = before


def _kind(x: Tensor) -> str:
    """`x.device.type`, which takes longer than many a small layer's kernel can spare."""
    return "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type


def serves(x: Tensor) -> bool:
    """Whether kernels will run `x`. Tracers, exporters and `torch.func` get plain operations instead."""
    if _use_reference or type(x) not in (Tensor, torch.nn.Parameter):
        return False
    if x.dtype not in _DTYPES.get(_kind(x), ()) or x.numel() == 0:
        return False
    return torch.compiler.is_compiling() or not (torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def on_numba(x: Tensor) -> bool:
    """Whether `x`, which the kernels serve, may go to the CPU's directly and not through `kernels.ops`."""
    return _PACKAGES[_kind(x)] == _NUMBA and not torch.compiler.is_compiling()


def kernels_for(x: Tensor) -> Any:
    """The kernel package of `x`'s device, imported on first use because Numba and Triton load slowly."""
    return _package(_PACKAGES[_kind(x)])
