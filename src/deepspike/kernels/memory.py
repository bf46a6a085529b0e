"""Allocation that avoids page faults, which on a CPU can cost more than the kernels."""

import ctypes
import math
import mmap
import platform
import sys
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MAX_IDLE_BYTES = 512 << 20
_idle: list[mmap.mmap] = []  # oldest first


def _release(block: mmap.mmap) -> None:
    _idle.append(block)
    while sum(map(len, _idle)) > _MAX_IDLE_BYTES:
        del _idle[:1]


def _block(size: int) -> mmap.mmap:
    # There is no lock, since the garbage collector may call _release in the middle of this.
    for block in _idle[::-1]:
        if len(block) == size:
            with suppress(ValueError):  # another thread took it
                _idle.remove(block)
                return block
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Could not allocate {size:,} bytes.") from error
    with suppress(OSError):  # the system has no huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _leased(size: int) -> Tensor:
    """Bytes in a block that goes back to the idle ones when they are freed."""
    block = _block(math.ceil(size / _HUGE_PAGE) * _HUGE_PAGE)
    lease = memoryview(block)[:size]
    weakref.finalize(lease, _release, block).atexit = False
    return torch.frombuffer(lease, dtype=torch.uint8)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous, uninitialised tensor on the device of `like`.

    Faulting a large CPU tensor in takes longer than a kernel takes to fill it. So on Linux those live in huge
    pages, and up to 512 MiB of freed ones wait for the next tensor of their size.
    """
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or type(like) is not Tensor or not like.is_cpu or size < _HUGE_PAGE:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty(0, dtype=dtype).set_(_leased(size).untyped_storage()).resize_(shape)


def empty_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """As `empty`, for the inference engine. Its steps are short, so smaller buffers are worth keeping too."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if sys.platform != "linux" or size < _HUGE_PAGE // 4:
        return np.empty(shape, dtype)
    return _leased(size).numpy().view(dtype).reshape(shape)


def keep_freed_memory() -> None:
    """Have glibc reuse one step's activations for the next, instead of unmapping them and faulting them in.

    This holds for the whole process, so only the command calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
