"""Depthwise convolution with stride 1 and "same" padding, forward and backward, summed in float32.

The output correlates a padded image with the kernel, and the kernel's gradient correlates the same image with
the output's gradient, so one loop does both. A task is one band of an image's rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import aligned_floats, as_rows, inlined, launch, specialised
from deepspike.kernels.cpu.simd import HAS_AVX512, LANES, load, multiply_add, prefetch, splat, store
from deepspike.kernels.memory import empty

Array = np.ndarray

# The block of sums that stays in registers.
_TALL, _ABREAST = 2 if HAS_AVX512 else 1, 4
_BAND_PIXELS = 2048  # staged, they take 128 KiB
_NO_BIAS = np.empty(0, np.float32)


class _Switches(NamedTuple):
    tall: int
    wide: int
    summed: int
    """Whether this is the kernel's gradient."""
    whole_vectors: int


@inlined
def _stage(images: Array, image: int, rows: range, lanes: range, staged: Array, pitch: int, margin: int) -> None:
    """Copy a vector of channels to a dense plane, `margin` pixels in from its left. Rows outside the image are 0."""
    _, height, width, channels = images.shape
    for y in rows:
        source = (image * height + y) * width * channels + lanes.start
        target = ((y - rows.start) * pitch + margin) * LANES
        if 0 <= y < height:
            for x in range(width):
                prefetch(images, source + (x + 32) * channels)
                store(staged, target + x * LANES, LANES, load(images, source + x * channels, lanes.stop - lanes.start))
        else:
            for x in range(width):
                store(staged, target + x * LANES, LANES, splat(0))


@inlined
def _add_four(sums: tuple, factor: Any, plane: Array, at: int) -> tuple:
    return (
        multiply_add(factor, load(plane, at, LANES), sums[0]),
        multiply_add(factor, load(plane, at + LANES, LANES), sums[1]),
        multiply_add(factor, load(plane, at + 2 * LANES, LANES), sums[2]),
        multiply_add(factor, load(plane, at + 3 * LANES, LANES), sums[3]),
    )


@inlined
def _write_four(sums: tuple, out: Array, at: int, pixels: int, count: int, add: bool) -> None:
    for step in range(_ABREAST):
        if step < pixels:
            total = sums[0] if step == 0 else sums[1] if step == 1 else sums[2] if step == 2 else sums[3]
            place = at + step * out.shape[3]
            store(out, place, count, total + load(out, place, count) if add else total)


@inlined
def _slide(plane: Array, factors: Array, sizes: tuple, bias: Any, out: Array, rows: range, lanes: range) -> None:
    """Correlate `plane` with `factors` into `rows` of all the images of `out` end to end."""
    (pitch, tall, wide, columns, add), channels, count = sizes, out.shape[3], lanes.stop - lanes.start
    for row in range(rows.start, rows.stop, _TALL):
        for column in range(0, columns, _ABREAST):
            upper = lower = bias, bias, bias, bias
            for i in range(tall):
                for j in range(wide):
                    factor = load(factors, (i * wide + j) * LANES, LANES)
                    at = ((row - rows.start + i) * pitch + column + j) * LANES
                    upper = _add_four(upper, factor, plane, at)
                    if _TALL == 2:
                        lower = _add_four(lower, factor, plane, at + pitch * LANES)
            at = (row * columns + column) * channels + lanes.start
            _write_four(upper, out, at, columns - column, count, add)
            if _TALL == 2 and row + 1 < rows.stop:
                _write_four(lower, out, at + columns * channels, columns - column, count, add)


@inlined
def _correlate_part(x: Array, other: Array, bias: Array, out: Array, room: tuple, share: tuple, s: _Switches) -> None:
    """Either `other` is the kernel [1, h, w, C], or `out` [parts, h, w, C] takes the sum over the images."""
    (images, height, width, channels), (plane, factors), (band, pitch, part, parts) = x.shape, room, share
    bands, tall, wide, zero = (height + band - 1) // band, s.tall, s.wide, np.intp(0)
    for task in range(images * bands * part // parts, images * bands * (part + 1) // parts):
        image, top = task // bands, task % bands * band
        end = min(height, top + band)
        for c in range(0, channels, LANES):
            lanes = range(c, c + LANES if s.whole_vectors else min(c + LANES, channels))
            _stage(x, image, range(top - tall // 2, end + tall // 2), lanes, plane, pitch, wide // 2)
            if s.summed:
                _stage(other, image, range(top, end), lanes, factors, width, zero)
                sizes, rows = (pitch, end - top, width, wide, s.summed), range(part * tall, part * tall + tall)
                _slide(plane, factors, sizes, splat(0), out, rows, lanes)
            else:
                _stage(other, zero, range(tall), lanes, factors, wide, zero)
                sizes, rows = (pitch, tall, wide, width, s.summed), range(image * height + top, image * height + end)
                _slide(plane, factors, sizes, load(bias, c, len(lanes)) if bias.size else splat(0), out, rows, lanes)


@specialised
def _correlate(constants: _Switches, fixed: bool) -> Any:
    def correlate(x: Array, other: Array, bias: Array, out: Array, band: int, parts: int, s: _Switches) -> None:
        pitch = x.shape[2] + s.wide + _ABREAST
        plane, factors = (band + s.tall + _TALL) * pitch * LANES, max(band * pitch, s.tall * s.wide) * LANES
        for part in prange(parts):
            room, share = (aligned_floats(plane), aligned_floats(factors)), (band, pitch, np.intp(part), parts)
            _correlate_part(x, other, bias, out, room, share, constants if fixed else s)

    return correlate


def _run(x: Tensor, other: Tensor, bias: Any, out: Tensor, window: torch.Size, summed: bool) -> None:
    images, height, width, channels = x.shape
    parts = len(out) if summed else torch.get_num_threads()
    bands = max(math.ceil(height / max(16, _BAND_PIXELS // width)), torch.get_num_threads() // images)
    s = _Switches(window[0], window[1], int(summed), int(channels % LANES == 0))
    launch(_correlate(s, x.numel()), x, other, bias, out, math.ceil(height / bands), parts, s)


def suits(weight: Tensor) -> bool:
    return (HAS_AVX512 or len(weight) % LANES == 0) and weight.shape[2] > 1


def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [N, C, H, W] and weight [C, 1, h, w], with h and w odd."""
    rows, kernel = as_rows(x), weight.float().movedim(0, -1).contiguous()
    out = empty(rows, rows.shape)
    shifts = _NO_BIAS if bias is None else bias.float().contiguous()
    _run(rows, kernel, shifts, out, weight.shape[2:], False)
    return out.movedim(-1, 1)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad_weight = None
    if want_weight:
        rows, grad_rows = as_rows(x), as_rows(grad)
        sums = x.new_zeros((4 * torch.get_num_threads(), *weight.shape[2:], len(weight)), dtype=torch.float32)
        _run(rows, grad_rows, _NO_BIAS, sums, weight.shape[2:], True)
        grad_weight = sums.sum(0, keepdim=True).movedim(-1, 0)
    return forward(grad, weight.flip(2, 3)) if want_x else None, grad_weight
