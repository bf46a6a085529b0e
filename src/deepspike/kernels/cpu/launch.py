"""Compiling kernels, and handing them tensors and threads."""

import math
import threading
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from deepspike.kernels.cpu.simd import LANES

# A kernel is a `threaded` loop over parts that calls a `serial` function. Keeping the work out of the
# parallel loop itself halves the time that Numba takes to compile it.
threaded = numba.njit(parallel=True, cache=True, nogil=True, error_model="numpy")
_CALLEE: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
serial: Any = numba.njit(**_CALLEE)
# With its runtime on, Numba would count references to each array argument, atomically, inside the hottest loops.
_INLINED: dict[str, Any] = _CALLEE | {"forceinline": True, "_nrt": False}
inlined: Any = numba.njit(**_INLINED)

_SPAN = 1024
_SPANS_PER_PART = 64
_MIN_PARTS = 16
_MAX_THREADS: int = vars(numba.config)["NUMBA_NUM_THREADS"]

# Numba's fallback thread pool aborts the process when two threads enter it.
_launching = threading.Lock()


def _array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def launch(kernel: Any, *args: Any) -> None:
    """Call `kernel` on PyTorch's number of threads, with tensors as arrays that share their memory."""
    threads = torch.get_num_threads()
    with _launching:
        numba.set_num_threads(min(threads, _MAX_THREADS))
        # Starting Numba's pool resets the OpenMP thread count that it shares with PyTorch.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        kernel(*(_array(arg) if isinstance(arg, Tensor) else arg for arg in args))


def split(size: int, channels: int) -> tuple[int, int]:
    """Cut `size` channels-last elements into spans, and those into parts: (span, parts).

    A span holds whole rows and whole vectors, so any channel count runs at full width against a table
    repeated to that length. A part is one thread's task. It is short enough to sum in float32, and does
    not depend on the number of threads, so neither does any result.
    """
    unit = math.lcm(channels, LANES)
    span = unit * math.ceil(min(_SPAN, size) / unit)
    spans = math.ceil(size / span)
    return span, min(spans, _MIN_PARTS * math.ceil(spans / (_SPANS_PER_PART * _MIN_PARTS)))


@inlined
def starts_of_part(part: int, parts: int, size: int, span: int) -> range:
    """Where each span of one part starts."""
    spans = (size + span - 1) // span
    return range(spans * part // parts * span, spans * (part + 1) // parts * span, span)


def repeat_channels(table: Tensor, span: int) -> Tensor:
    """A table [..., C] repeated to [..., span]."""
    return table.tile(span // table.shape[-1])


def sum_parts(sums: Tensor, channels: int) -> Tensor:
    """Partial sums [parts, ..., span] to totals [..., C]."""
    return sums.sum(0).unflatten(-1, (-1, channels)).sum(-2)


@serial
def aligned_floats(count: int) -> np.ndarray:
    """Zeroed scratch space whose vectors do not straddle cache lines."""
    room = np.zeros(count + LANES, np.float32)
    skipped = -np.intp(room.ctypes.data) % 64 // 4
    return room[skipped : skipped + count]
