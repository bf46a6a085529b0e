"""The arithmetic of `nn.Norm` in training on the GPU, as in `cpu/tables.py`. A thread has one channel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspike.kernels.dynamics import Dynamics, Statistics
from deepspike.kernels.gpu.fire import recharge
from deepspike.kernels.gpu.launch import Tiling, add_to_row, launch, replace_row, set_row, table_row
from deepspike.kernels.gpu.moments import join_parts, measure

_COUNTS = ["rows", "groups", "learnt_rows", "window"]


@triton.jit
def _row_or(default, table, row, CHANNELS, COLUMNS: tl.constexpr):
    if table is None:
        found = tl.full((1, COLUMNS), default, tl.float32)
    else:
        found = table_row(table, row, CHANNELS, COLUMNS)
    return found


@triton.jit
def _pooled(moments, row, groups, window, CHANNELS, COLUMNS: tl.constexpr):
    """The first and end of the groups that this row of a table pools, and their mean and variance."""
    end = tl.minimum(row + 1, groups)
    first = tl.maximum(end - window, 0)
    mean, variance = tl.zeros((1, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for group in range(first, end):
        mean += table_row(moments, group, CHANNELS, COLUMNS)
    mean /= (end - first).to(tl.float32)
    for group in range(first, end):
        apart = table_row(moments, group, CHANNELS, COLUMNS) - mean
        variance += table_row(moments, groups + group, CHANNELS, COLUMNS) + apart * apart
    return first, end, mean, variance / (end - first).to(tl.float32)


@triton.jit(do_not_specialize=["start", "stop", *_COUNTS])
def _fill(
    table, moments, weight, bias, layer_scale, offset, means, variances,
    start, stop, rows, groups, learnt_rows, window, count, eps, momentum,
    CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    factor = _row_or(1.0, layer_scale, 0, CHANNELS, COLUMNS)
    rate = momentum / tl.where(learnt_rows == 1, rows, 1).to(tl.float32)
    for row in range(start, stop):
        own = tl.minimum(row, learnt_rows - 1)
        _, _, mean, variance = _pooled(moments, row, groups, window, CHANNELS, COLUMNS)
        scale = table_row(weight, own, CHANNELS, COLUMNS) / tl.sqrt_rn(variance + eps)
        shift = _row_or(0.0, bias, own, CHANNELS, COLUMNS) - mean * scale
        set_row(table, row, factor * scale, CHANNELS, COLUMNS)
        set_row(table, rows + row, factor * shift, CHANNELS, COLUMNS)

        left, values = tl.where(own == row, 1 - momentum, 1.0), count * tl.minimum(row + 1, window).to(tl.float32)
        mean = rate * (mean + _row_or(0.0, offset, 0, CHANNELS, COLUMNS))
        variance *= rate * values / (values - 1)
        replace_row(means, own, left * table_row(means, own, CHANNELS, COLUMNS) + mean, CHANNELS, COLUMNS)
        replace_row(variances, own, left * table_row(variances, own, CHANNELS, COLUMNS) + variance, CHANNELS, COLUMNS)


@triton.jit
def _clear(table, rows, CHANNELS, COLUMNS: tl.constexpr):
    if table is not None:
        for row in range(rows):
            replace_row(table, row, tl.zeros((1, COLUMNS), tl.float32), CHANNELS, COLUMNS)


@triton.jit(do_not_specialize=_COUNTS)
def _differentiate(
    by_table, moments, weight, bias, layer_scale, by_weight, by_bias, by_layer_scale, by_offset, pull,
    rows, groups, learnt_rows, window, count, eps,
    CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    _clear(by_weight, learnt_rows, CHANNELS, COLUMNS)
    _clear(by_bias, learnt_rows, CHANNELS, COLUMNS)
    _clear(by_layer_scale, 1, CHANNELS, COLUMNS)
    _clear(by_offset, 1, CHANNELS, COLUMNS)
    _clear(pull, 2 * groups, CHANNELS, COLUMNS)
    factor = _row_or(1.0, layer_scale, 0, CHANNELS, COLUMNS)
    for row in range(rows):
        own = tl.minimum(row, learnt_rows - 1)
        first, end, mean, variance = _pooled(moments, row, groups, window, CHANNELS, COLUMNS)
        gamma, inverse = table_row(weight, own, CHANNELS, COLUMNS), 1 / tl.sqrt_rn(variance + eps)
        by_shift = table_row(by_table, rows + row, CHANNELS, COLUMNS)
        by_gain = (table_row(by_table, row, CHANNELS, COLUMNS) - mean * by_shift) * inverse
        add_to_row(by_weight, own, factor * by_gain, CHANNELS, COLUMNS)
        if bias is not None:
            add_to_row(by_bias, own, factor * by_shift, CHANNELS, COLUMNS)
        if layer_scale is not None:
            both = gamma * by_gain + _row_or(0.0, bias, own, CHANNELS, COLUMNS) * by_shift
            add_to_row(by_layer_scale, 0, both, CHANNELS, COLUMNS)
        share = factor * gamma * inverse / (count * (end - first).to(tl.float32))
        slope = -share * by_gain * inverse
        for group in range(first, end):
            add_to_row(pull, group, slope, CHANNELS, COLUMNS)
            add_to_row(pull, groups + group, -(share * by_shift + slope * mean), CHANNELS, COLUMNS)


def _shape(table: Tensor, moments: Tensor, norm: Statistics, count: int) -> tuple[Tiling, tuple]:
    """The tiling, and the numbers that both kernels end with."""
    _, rows, channels = table.shape
    counts = rows, moments.shape[1], norm.weight.numel() // channels, norm.window or 1
    return Tiling(channels, 1, 128), (*counts, float(count), norm.eps)


def normalise(
    x: Tensor, leak: Tensor | None, dynamics: Dynamics, norm: Statistics, count: int, moments: Tensor, table: Tensor
) -> None:
    tiling, numbers = _shape(table, moments, norm, count)

    def fill(start: int, stop: int) -> None:
        grid = tiling.grid(tiling.CHANNELS)
        launch(_fill, grid, tiling, table, moments, *norm[:6], start, stop, *numbers, norm.momentum)

    if dynamics.norm_potential:
        charged = x.new_empty(x.shape[1:], dtype=torch.float32)
        for t in range(table.shape[1]):
            parts = recharge(x, table if t else None, leak, dynamics, charged, charged, min(t, x.shape[0] - 1), t - 1)
            join_parts(parts, moments, t)
            fill(t, t + 1)
    else:
        measure(x, moments)
        fill(0, table.shape[1])


def differentiate(
    by_table: Tensor, moments: Tensor, norm: Statistics, count: int, grads: Sequence[Tensor | None], pull: Tensor
) -> None:
    tiling, numbers = _shape(by_table, moments, norm, count)
    launch(_differentiate, tiling.grid(tiling.CHANNELS), tiling, by_table, moments, *norm[:3], *grads, pull, *numbers)
