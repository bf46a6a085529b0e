"""Per-channel statistics on the GPU, and the pass that carries their gradient back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspike.kernels.gpu.launch import (
    Tiling,
    columns_of_program,
    launch,
    read,
    set_row,
    table_row,
    tile_offsets,
    write,
)


@triton.jit
def no_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    zero = tl.zeros((ROWS, COLUMNS), tl.float32)
    return zero, zero, zero, zero


@triton.jit
def add_deviation(sums, value, mask, is_first):
    """`sums` holds each lane's count and first value, then the sums of the distances from it and of their squares.

    Those do not cancel when the mean dwarfs the spread.
    """
    count, pivot, distances, squares = sums
    pivot = tl.where(is_first & mask, value, pivot)
    distance = tl.where(mask, value - pivot, 0.0)
    return count + mask.to(tl.float32), pivot, distances + distance, tl.fma(distance, distance, squares)


@triton.jit
def _pool_rows(count, mean, scatter):
    """From each lane's count, mean and sum of squared deviations, those [1, COLUMNS] of each column."""
    total = tl.sum(count, 0)[None, :]
    joint = tl.sum(count * mean, 0)[None, :] / tl.maximum(total, 1.0)
    joint += tl.sum(count * (mean - joint), 0)[None, :] / tl.maximum(total, 1.0)  # what that sum rounded away
    return total, joint, tl.sum(scatter + count * (mean - joint) * (mean - joint), 0)[None, :]


@triton.jit
def leave_part(parts, sums, CHANNELS, COLUMNS: tl.constexpr):
    """Write this program's count, mean and sum of squared deviations to `parts` [groups, programs, 3, C]."""
    count, pivot, distances, squares = sums
    offset = distances / tl.maximum(count, 1.0)
    pooled = _pool_rows(count, pivot + offset, squares - offset * distances)
    for index in tl.static_range(3):
        row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * 3 + index
        set_row(parts, row, pooled[index], CHANNELS, COLUMNS)


@triton.jit(do_not_specialize=["tiles"])
def _measure_parts(x, parts, size, tiles, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    sums = no_sums(ROWS, COLUMNS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        offsets, mask = tile_offsets(tile, size, CHANNELS, ROWS, COLUMNS)
        sums = add_deviation(sums, read(x, tl.program_id(2), size, offsets, mask), mask, tile == tl.program_id(0))
    leave_part(parts, sums, CHANNELS, COLUMNS)


@triton.jit(do_not_specialize=["programs", "first", "groups"])
def _join_parts(parts, moments, programs, first, groups, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns, group = columns_of_program(COLUMNS)[None, :], tl.program_id(2)
    count, mean, scatter, _ = no_sums(ROWS, COLUMNS)
    for start in range(0, programs, ROWS):
        part = start + tl.arange(0, ROWS)[:, None]
        offsets = (group * programs + part).to(tl.int64) * 3 * CHANNELS + columns
        mask = (part < programs) & (columns < CHANNELS)
        more, step = read(parts, 0, CHANNELS, offsets, mask), read(parts, 1, CHANNELS, offsets, mask) - mean
        share = more / tl.maximum(count + more, 1.0)
        scatter += read(parts, 2, CHANNELS, offsets, mask) + step * step * count * share
        count, mean = count + more, mean + step * share
    total, joint, spread = _pool_rows(count, mean, scatter)
    set_row(moments, first + group, joint, CHANNELS, COLUMNS)
    set_row(
        moments, groups + first + group, tl.where(spread < 0, 0.0, spread / tl.maximum(total, 1.0)), CHANNELS, COLUMNS
    )


def join_parts(parts: Tensor, moments: Tensor, first: int = 0) -> None:
    """Fill the groups of `moments` [2, groups, C], from `first` on, that `parts` holds."""
    groups, programs, _, channels = parts.shape
    tiling = Tiling(channels, 256, 4)
    launch(_join_parts, (*tiling.grid(channels), groups), tiling, parts, moments, programs, first, moments.shape[1])


def measure(x: Tensor, out: Tensor) -> None:
    _, groups, channels = out.shape
    tiling, size = Tiling.of(channels), x.numel() // groups
    grid = tiling.resident_grid(size, x.device)
    parts = x.new_empty((groups, grid[0], 3, channels), dtype=torch.float32)
    launch(_measure_parts, (*grid, groups), tiling, x, parts, size, tiling.grid(size)[0])
    join_parts(parts, out)


@triton.jit
def _add_affine(x, table, base, out, size, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    group, groups = tl.program_id(2), tl.num_programs(2)
    offsets, mask = tile_offsets(tl.program_id(0), size, CHANNELS, ROWS, COLUMNS)
    scale, shift = table_row(table, group, CHANNELS, COLUMNS), table_row(table, groups + group, CHANNELS, COLUMNS)
    added = read(x, group, size, offsets, mask) * scale + shift
    write(out, group, size, offsets, mask, read(base, group, size, offsets, mask) + added)


def add_affine(x: Tensor, table: Tensor, base: Tensor, out: Tensor) -> None:
    _, groups, channels = table.shape
    tiling, size = Tiling.of(channels), x.numel() // groups
    launch(_add_affine, (*tiling.grid(size), groups), tiling, x, table, base, out, size)
