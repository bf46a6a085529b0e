"""Per-channel statistics on the CPU, and the pass that carries their gradient back."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import (
    as_array,
    inlined,
    repeat_channels,
    run,
    small,
    split,
    starts_of_part,
    threaded,
)
from deepspike.kernels.cpu.simd import LANES, load, multiply_add, prefetch, store

Array = np.ndarray


@inlined
def add_deviation(sums: Array, span: int, j: int, count: int, value: Any, is_first: bool) -> None:
    """`sums` [3, span] holds each lane's first value, then the sums of the distances from it and of their squares.

    Those do not cancel when the mean dwarfs the spread.
    """
    if is_first:
        store(sums, j, LANES, value)
    else:
        distance = value - load(sums, j, LANES)
        store(sums, span + j, count, load(sums, span + j, LANES) + distance)
        store(sums, 2 * span + j, count, multiply_add(distance, distance, load(sums, 2 * span + j, LANES)))


@small
def moments_of_sums(sums: Array, size: int, channels: int) -> Array:
    """Mean and variance [2, groups, C] from the sums [parts, groups, 3, span] of groups of `size` values."""
    parts, groups, _, span = sums.shape
    out = np.empty((2, groups, channels), np.float32)
    for group in range(groups):
        totals, squares = np.zeros(span), np.zeros(span)
        for part in range(parts):
            starts, own = starts_of_part(part, parts, size, span), sums[part, group]
            spans, last = len(starts), size - (starts.stop - span)
            for j in range(span):
                pivot, distance = np.float64(own[0, j]), np.float64(own[1, j])
                total = pivot * (spans if j < last else spans - 1) + distance
                totals[j] += total
                squares[j] += pivot * (total + distance) + own[2, j]
        for c in range(channels):
            mean = square = 0.0
            for j in range(c, span, channels):
                mean, square = mean + totals[j] * (channels / size), square + squares[j] * (channels / size)
            out[0, group, c], out[1, group, c] = mean, 0 if square < mean * mean else square - mean * mean
    return out


@inlined
def _measure_part(x: Array, sums: Array, part: int, parts: int) -> None:
    (groups, size), span = x.shape, sums.shape[2]
    starts = starts_of_part(part, parts, size, span)
    for group in range(groups):
        own = sums[group]
        for start in starts:
            for j in range(0, min(span, size - start), LANES):
                index, count = group * size + start + j, size - start - j
                prefetch(x, index + 2 * span)
                add_deviation(own, span, j, count, load(x, index, count), start == starts.start)


@threaded
def _measure(x: Array, sums: Array) -> None:
    for part in prange(len(sums)):
        _measure_part(x, sums[part], np.intp(part), len(sums))


def measure(x: Tensor, out: Tensor) -> None:
    _, groups, channels = out.shape
    rows = as_array(x).reshape(groups, -1)
    span, parts = split(rows.shape[1], channels)
    sums = np.zeros((parts, groups, 3, span), np.float32)
    run(_measure, rows, sums)
    out.numpy()[:] = moments_of_sums(sums, rows.shape[1], channels)


@threaded
def _add_affine(x: Array, table: Array, base: Array, out: Array, parts: int) -> None:
    groups, size = x.shape
    span = table.shape[2]
    for part in prange(parts):
        for group in range(groups):
            for start in starts_of_part(np.intp(part), parts, size, span):
                for j in range(0, min(span, size - start), LANES):
                    index, count = group * size + start + j, size - start - j
                    prefetch(x, index + span)
                    prefetch(base, index + span)
                    scale = load(table, group * span + j, LANES)
                    shift = load(table, (groups + group) * span + j, LANES)
                    store(out, index, count, load(base, index, count) + (load(x, index, count) * scale + shift))


def add_affine(x: Tensor, table: Tensor, base: Tensor, out: Tensor) -> None:
    _, groups, channels = table.shape
    rows, before, after = (as_array(tensor).reshape(groups, -1) for tensor in (x, base, out))
    span, parts = split(rows.shape[1], channels)
    run(_add_affine, rows, repeat_channels(as_array(table), span), before, after, parts)
