"""Max-pooling of channels-last images [N, H, W, C] on the GPU. A tile's rows are pixels."""

import triton
import triton.language as tl
from torch import Tensor

from deepspike.kernels.gpu.launch import Tiling, columns_of_program, launch, read, tile_offsets, write

_SIDES = ["height", "width", "rows", "columns"]


@triton.jit
def _pixels(height, width, ROWS: tl.constexpr):
    """The image, y and x [ROWS, 1] of this program's pixels."""
    pixel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    line = pixel // width
    return line // height, (line % height).to(tl.int32), (pixel % width).to(tl.int32)


@triton.jit
def _at(image, y, x, height, width, CHANNELS, COLUMNS: tl.constexpr):
    """The offsets of those pixels' channels, and which pixels are inside the image."""
    offsets = ((image * height + y) * width + x) * CHANNELS + columns_of_program(COLUMNS)[None, :]
    return offsets, (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit(do_not_specialize=_SIDES)
def _forward(
    x, out, winners, counts, size, height, width, rows, columns,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DIVISOR: tl.constexpr,
    CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    offsets, mask = tile_offsets(tl.program_id(0), size, CHANNELS, ROWS, COLUMNS)
    image, row, column = _pixels(rows, columns, ROWS)
    best = tl.zeros((ROWS, COLUMNS), tl.float32)
    winner = best - 1
    for place in range(SIDE * SIDE):
        y, across = row * STRIDE - PADDING + place // SIDE, column * STRIDE - PADDING + place % SIDE
        source, inside = _at(image, y, across, height, width, CHANNELS, COLUMNS)
        value = read(x, 0, 0, source, mask & inside)
        wins = inside & ((winner < 0) | (value > best) | (value != value))  # NaN wins, as in PyTorch
        best, winner = tl.where(wins, value, best), tl.where(wins, tl.cast(place, tl.float32), winner)
    write(out, 0, 0, offsets, mask, best)
    if winners is not None:
        write(winners, 0, 0, offsets, mask, winner)
    if counts is not None:
        write(counts, 0, 0, offsets, mask, best * DIVISOR)


@triton.jit(do_not_specialize=_SIDES)
def _backward(
    grad, winners, grad_x, size, height, width, rows, columns,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, REACH: tl.constexpr,
    CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each input pixel gathers from the REACH × REACH windows that may cover it, so nothing is atomic."""
    offsets, mask = tile_offsets(tl.program_id(0), size, CHANNELS, ROWS, COLUMNS)
    image, y, x = _pixels(height, width, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for window in range(REACH * REACH):
        row, column = (y + PADDING) // STRIDE - window // REACH, (x + PADDING) // STRIDE - window % REACH
        i, j = y + PADDING - row * STRIDE, x + PADDING - column * STRIDE
        source, inside = _at(image, row, column, rows, columns, CHANNELS, COLUMNS)
        covered = mask & inside & (i < SIDE) & (j < SIDE)
        won = read(winners, 0, 0, source, covered) == (i * SIDE + j).to(tl.float32)
        total += tl.where(won, read(grad, 0, 0, source, covered), 0.0)
    write(grad_x, 0, 0, offsets, mask, total)


def pool_forward(
    x: Tensor, side: int, stride: int, padding: int, divisor: int, out: Tensor, winners: Tensor, counts: Tensor
) -> None:
    tiling, sizes = Tiling.of(x.shape[3]), (out.numel(), *x.shape[1:3], *out.shape[1:3])
    window = {"SIDE": side, "STRIDE": stride, "PADDING": padding, "DIVISOR": divisor}
    launch(_forward, tiling.grid(out.numel()), tiling, x, out, winners, counts, *sizes, **window)


def pool_backward(grad: Tensor, winners: Tensor, side: int, stride: int, padding: int, grad_x: Tensor) -> None:
    tiling, sizes = Tiling.of(grad.shape[3]), (grad_x.numel(), *grad_x.shape[1:3], *grad.shape[1:3])
    window = {"SIDE": side, "STRIDE": stride, "PADDING": padding, "REACH": triton.cdiv(side, stride)}
    launch(_backward, tiling.grid(grad_x.numel()), tiling, grad, winners, grad_x, *sizes, **window)
