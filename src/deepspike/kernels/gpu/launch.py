"""Cutting channels-last tensors into tiles, and launching kernels over them.

A tile is some rows by some channels. T and the batch size are run-time arguments, so changing them does not
compile a kernel again. So is the channel count, if it is a multiple of 16. Every offset is 64 bits wide.
"""

import math
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024
_PROGRAMS_PER_PROCESSOR = 8
FLAT = 128
"""The row length for data that has no channels."""

# A fused multiply-add rounds once where the reference rounds twice, which could flip a spike.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


class Tiling(NamedTuple):
    """The shape of the work."""

    CHANNELS: int
    ROWS: int
    COLUMNS: int

    @staticmethod
    @cache
    def of(channels: int) -> "Tiling":
        # The widest tile that leaves no lane idle, unless that is too narrow for full memory transactions.
        columns = math.gcd(channels, FLAT)
        if columns < 16:
            columns = min(32, triton.next_power_of_2(channels))
        return Tiling(channels, _TILE // columns, columns)

    def grid(self, size: int) -> tuple[int, int]:
        """One program for each tile of `size` elements."""
        return -(-size // (self.CHANNELS * self.ROWS)), -(-self.CHANNELS // self.COLUMNS)

    def resident_grid(self, size: int, device: torch.device) -> tuple[int, int]:
        """Just enough programs to fill the device. Each loops over tiles and keeps its own partial sums,
        so no result depends on the order of atomic additions."""
        tiles, across = self.grid(size)
        return min(tiles, max(1, _PROGRAMS_PER_PROCESSOR * _processors(device) // across)), across


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def launch(kernel: Any, grid: tuple[int, ...], tiling: Tiling, x: Tensor, *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of `x`. It sees an empty tensor as None, and drops that code at compile time."""
    given = [None if isinstance(arg, Tensor) and not arg.numel() else arg for arg in args]
    channels, rows, columns = tiling
    # Triton notes by itself that a number is a multiple of 16, and must know any other to load whole vectors.
    known = tl.constexpr(channels) if channels % 16 else channels
    with torch.cuda.device(x.device.index) if x.is_cuda else nullcontext():
        kernel[grid](x, *given, **constants, CHANNELS=known, ROWS=rows, COLUMNS=columns, **OPTIONS)


@triton.jit
def columns_of_program(COLUMNS: tl.constexpr):
    return tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def tile_offsets(tile, size, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The flat offsets [ROWS, COLUMNS] of a tile, and which of them exist."""
    columns = columns_of_program(COLUMNS)[None, :]
    offsets = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]) * CHANNELS + columns
    return offsets, (columns < CHANNELS) & (offsets < size)


@triton.jit
def read(tensor, step, size, offsets, mask):
    return tl.load(tensor + tl.cast(step, tl.int64) * size + offsets, mask, other=0).to(tl.float32)


@triton.jit
def write(tensor, step, size, offsets, mask, value):
    if tensor.dtype.element_ty == tl.uint8:
        value = (value + 0.5).to(tl.int32)
    tl.store(tensor + tl.cast(step, tl.int64) * size + offsets, value.to(tensor.dtype.element_ty), mask)


@triton.jit
def table_row(table, row, CHANNELS, COLUMNS: tl.constexpr):
    """This program's channels [1, COLUMNS] of one row of a table [rows, C]."""
    columns = columns_of_program(COLUMNS)
    return read(table, row, CHANNELS, columns, columns < CHANNELS)[None, :]


@triton.jit
def set_row(table, row, values, CHANNELS, COLUMNS: tl.constexpr):
    """Write the column sums of a tile to a row of a table."""
    columns = columns_of_program(COLUMNS)
    write(table, row, CHANNELS, columns, columns < CHANNELS, tl.sum(values, 0))


@triton.jit
def replace_row(table, row, values, CHANNELS, COLUMNS: tl.constexpr):
    """`set_row` on a row that this program also reads, and no other does."""
    # Several threads may hold one column, so none may write it before all have read it.
    tl.debug_barrier()
    set_row(table, row, values, CHANNELS, COLUMNS)
    tl.debug_barrier()


@triton.jit
def add_to_row(table, row, values, CHANNELS, COLUMNS: tl.constexpr):
    total = table_row(table, row, CHANNELS, COLUMNS) + tl.sum(values, 0)[None, :]
    replace_row(table, row, total, CHANNELS, COLUMNS)
