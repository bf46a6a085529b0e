"""Compiling kernels, and handing them tensors and threads."""

import logging
import math
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from deepspike.kernels.cpu.simd import LANES


@cache
def _warn_of_no_cache() -> None:
    logging.getLogger("deepspike").warning(
        "No cache folder is writable, so every run compiles the kernels again. Set NUMBA_CACHE_DIR to one that is."
    )


def cached(**options: Any) -> Callable[[Any], Any]:
    """`numba.njit`, with the result kept on disk if there is anywhere to write it."""

    def decorate(function: Any) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            _warn_of_no_cache()
            return numba.njit(**options)(function)

    return decorate


# A kernel is a `threaded` loop over parts that calls a `serial` function. Keeping the work out of the
# parallel loop itself halves the time that Numba takes to compile it.
threaded = cached(parallel=True, nogil=True, error_model="numpy")
_CALLEE: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
serial: Any = numba.njit(**_CALLEE)
# With its runtime on, Numba would count references to each array argument, atomically, inside the hottest loops.
_INLINED: dict[str, Any] = _CALLEE | {"forceinline": True, "_nrt": False}
inlined: Any = numba.njit(**_INLINED)

# For arithmetic on a few numbers per channel, called from Python.
small = cached(error_model="numpy")

SPECIALISE_FROM = 2**16
"""Smaller tensors are not worth the second that it takes to compile a kernel for their switches."""

_SPAN = 1024
_SPANS_PER_PART = range(8, 256)
_MIN_PARTS = 16
_MAX_THREADS: int = vars(numba.config)["NUMBA_NUM_THREADS"]

# Numba's fallback thread pool aborts the process when two threads enter it.
_launching = threading.Lock()
_told_numba = threading.local()  # it keeps a count for each calling thread, and setting that is slow


def specialised(define: Callable[[Any, bool], Any]) -> Callable[[Any, int], Any]:
    """The threaded kernel for a tuple of small integer switches and a tensor's size.

    `define(switches, fixed)` gives a function that takes those switches as constants or, unless `fixed`, as they
    are passed to it. Constants remove the branches from its loops, which makes them several times faster.
    """

    @cache
    def compiled(switches: Any, fixed: bool) -> Any:
        function = define(switches, fixed)
        # A cache file of its own: processes that add to one index at once could mix up its entries.
        function.__qualname__ = function.__name__ + "_" + "".join(f"{value:x}" for value in switches) * fixed
        return threaded(function)

    def choose(switches: Any, size: int) -> Any:
        fixed = size >= SPECIALISE_FROM and max(switches) < 16
        return compiled(switches if fixed else switches._make([0] * len(switches)), fixed)

    return choose


def as_array(tensor: Tensor) -> np.ndarray:
    """An array that shares the tensor's memory, with bfloat16 as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def as_rows(x: Tensor) -> Tensor:
    """[N, C, H, W] as contiguous [N, H, W, C], which is no copy if it is channels-last."""
    return x.movedim(1, -1).contiguous()


def run(kernel: Any, *args: Any) -> None:
    """Call `kernel` on PyTorch's number of threads."""
    threads = torch.get_num_threads()
    with _launching:
        if getattr(_told_numba, "threads", 0) != threads:
            numba.set_num_threads(min(threads, _MAX_THREADS))
            _told_numba.threads = threads
            # Starting Numba's pool resets the OpenMP thread count that it shares with PyTorch.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
        kernel(*args)


def launch(kernel: Any, *args: Any) -> None:
    """`run`, with tensors as arrays that share their memory."""
    run(kernel, *[as_array(arg) if isinstance(arg, Tensor) else arg for arg in args])


@lru_cache(1024)
def split(size: int, channels: int) -> tuple[int, int]:
    """Cut `size` channels-last elements into spans, and those into parts: (span, parts).

    A span holds whole rows and whole vectors, so any channel count runs at full width against a table
    repeated to that length. A part is one thread's task. It is short enough to sum in float32, and does
    not depend on the number of threads, so neither does any result.
    """
    unit = math.lcm(channels, LANES)
    span = unit * math.ceil(min(_SPAN, size) / unit)
    spans = math.ceil(size / span)
    if spans < _MIN_PARTS * _SPANS_PER_PART.start:
        return span, 2 ** (spans // (2 * _SPANS_PER_PART.start)).bit_length()
    return span, _MIN_PARTS * math.ceil(spans / (_SPANS_PER_PART.stop * _MIN_PARTS))


@inlined
def starts_of_part(part: int, parts: int, size: int, span: int) -> range:
    """Where each span of one part starts."""
    spans = (size + span - 1) // span
    return range(spans * part // parts * span, spans * (part + 1) // parts * span, span)


def repeat_channels(rows: np.ndarray, span: int) -> np.ndarray:
    """A table [..., C] repeated to [..., span]."""
    return rows[..., None, :].repeat(span // rows.shape[-1], -2).reshape(*rows.shape[:-1], span)


@serial
def aligned_floats(count: int) -> np.ndarray:
    """Zeroed scratch space whose vectors do not straddle cache lines."""
    room = np.zeros(count + LANES, np.float32)
    skipped = -np.intp(room.ctypes.data) % 64 // 4
    return room[skipped : skipped + count]
