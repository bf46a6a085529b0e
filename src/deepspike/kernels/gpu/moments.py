"""Per-channel statistics on the GPU, and the pass that carries their gradient back."""

import triton
import triton.language as tl
from torch import Tensor

from deepspike.kernels.gpu.launch import Tiling, add_to_row, launch, read, table_row, tile_offsets, write


@triton.jit(do_not_specialize=["tiles"])
def _sum_deviations(x, pivots, sums, size, tiles, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    group, groups = tl.program_id(2), tl.num_programs(2)
    pivot = table_row(pivots, group, CHANNELS, COLUMNS)
    first, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        offsets, mask = tile_offsets(tile, size, CHANNELS, ROWS, COLUMNS)
        deviation = tl.where(mask, read(x, group, size, offsets, mask) - pivot, 0.0)
        first += deviation
        second += deviation * deviation
    row = tl.program_id(0) * 2 * groups + group
    add_to_row(sums, row, first, CHANNELS, COLUMNS)
    add_to_row(sums, row + groups, second, CHANNELS, COLUMNS)


def sum_deviations(x: Tensor, pivots: Tensor) -> Tensor:
    groups, channels = pivots.shape
    tiling, size = Tiling.of(channels), x.numel() // groups
    grid = tiling.resident_grid(size, x.device)
    sums = pivots.new_zeros((grid[0], 2, groups, channels))
    launch(_sum_deviations, (*grid, groups), tiling, x, pivots, sums, size, tiling.grid(size)[0])
    return sums.sum(0)


@triton.jit
def _add_affine(x, table, base, out, size, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    group, groups = tl.program_id(2), tl.num_programs(2)
    offsets, mask = tile_offsets(tl.program_id(0), size, CHANNELS, ROWS, COLUMNS)
    scale, shift = table_row(table, group, CHANNELS, COLUMNS), table_row(table, groups + group, CHANNELS, COLUMNS)
    added = read(x, group, size, offsets, mask) * scale + shift
    write(out, group, size, offsets, mask, read(base, group, size, offsets, mask) + added)


def add_affine(x: Tensor, table: Tensor, base: Tensor, out: Tensor) -> None:
    _, groups, channels = table.shape
    tiling, size = Tiling.of(channels), x.numel() // groups
    launch(_add_affine, (*tiling.grid(size), groups), tiling, x, table, base, out, size)
