"""Allocation that avoids page faults, which on a CPU can cost more than the kernels."""

import ctypes
import mmap
import platform
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous, uninitialised tensor on the device of `like`.

    Faulting a large CPU tensor in by 4 KiB pages takes several times as long as a kernel takes to fill it,
    so we ask Linux for huge pages, as NumPy does.
    """
    out = like.new_empty(shape, dtype=dtype)
    if sys.platform == "linux" and type(out) is Tensor and out.is_cpu and out.nbytes >= 2 * _HUGE_PAGE:
        start = out.data_ptr()
        skipped = -start % mmap.PAGESIZE
        _madvise(start + skipped, out.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return out


def keep_freed_memory() -> None:
    """Have glibc reuse one step's activations for the next, instead of unmapping them and faulting them in.

    This holds for the whole process, so only the command calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
