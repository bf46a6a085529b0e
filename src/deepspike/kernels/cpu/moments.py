"""Per-channel statistics on the CPU, and the pass that carries their gradient back."""

import numpy as np
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import launch, repeat_channels, split, starts_of_part, sum_parts, threaded
from deepspike.kernels.cpu.simd import LANES, load, store

Array = np.ndarray


@threaded
def _sum_deviations(x: Array, pivots: Array, sums: Array) -> None:
    groups, size = x.shape
    parts, _, _, span = sums.shape
    for part in prange(parts):
        for group in range(groups):
            first = (np.intp(part) * 2 * groups + group) * span
            second = first + groups * span
            for start in starts_of_part(np.intp(part), parts, size, span):
                for j in range(0, min(span, size - start), LANES):
                    count = size - start - j
                    value = load(x, group * size + start + j, count) - load(pivots, group * span + j, count)
                    store(sums, first + j, LANES, load(sums, first + j, LANES) + value)
                    store(sums, second + j, LANES, load(sums, second + j, LANES) + value * value)


def sum_deviations(x: Tensor, pivots: Tensor) -> Tensor:
    groups, channels = pivots.shape
    span, parts = split(x.numel() // groups, channels)
    sums = pivots.new_zeros((parts, 2, groups, span))
    launch(_sum_deviations, x.view(groups, -1), repeat_channels(pivots, span), sums)
    return sum_parts(sums, channels)


@threaded
def _add_affine(x: Array, table: Array, base: Array, out: Array, parts: int) -> None:
    groups, size = x.shape
    span = table.shape[2]
    for part in prange(parts):
        for group in range(groups):
            for start in starts_of_part(np.intp(part), parts, size, span):
                for j in range(0, min(span, size - start), LANES):
                    index, count = group * size + start + j, size - start - j
                    scale = load(table, group * span + j, LANES)
                    shift = load(table, (groups + group) * span + j, LANES)
                    store(out, index, count, load(base, index, count) + (load(x, index, count) * scale + shift))


def add_affine(x: Tensor, table: Tensor, base: Tensor, out: Tensor) -> None:
    _, groups, channels = table.shape
    span, parts = split(x.numel() // groups, channels)
    launch(_add_affine, x.view(groups, -1), repeat_channels(table, span), base.view(-1), out.view(-1), parts)
