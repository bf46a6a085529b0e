"""Max-pooling of channels-last images [N, H, W, C] on the CPU."""

import numpy as np
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import launch, threaded
from deepspike.kernels.cpu.simd import LANES, load, splat, store, where

Array = np.ndarray


@threaded
def _forward(
    x: Array, side: int, stride: int, padding: int, divisor: int, out: Array, winners: Array, counts: Array
) -> None:
    _, height, width, channels = x.shape
    images, rows, columns, _ = out.shape
    for line in prange(images * rows):
        image, row = divmod(np.intp(line), rows)
        top = row * stride - padding
        for column in range(columns):
            left = column * stride - padding
            for c in range(0, channels, LANES):
                count = channels - c
                best, winner = splat(-np.inf), splat(max(0, -top) * side + max(0, -left))
                for i in range(max(0, -top), min(side, height - top)):
                    for j in range(max(0, -left), min(side, width - left)):
                        value = load(x, ((image * height + top + i) * width + left + j) * channels + c, count)
                        wins = where(value == value, value > best, 1)  # NaN wins, as in PyTorch
                        best, winner = where(wins, value, best), where(wins, i * side + j, winner)
                index = ((image * rows + row) * columns + column) * channels + c
                store(out, index, count, best)
                if winners.size:
                    store(winners, index, count, winner)
                if counts.size:
                    store(counts, index, count, best * divisor)


@threaded
def _backward(grad: Array, winners: Array, side: int, stride: int, padding: int, grad_x: Array) -> None:
    images, height, width, channels = grad_x.shape
    _, rows, columns, _ = grad.shape
    for line in prange(images * height):
        image, y = divmod(np.intp(line), height)
        first_row, last_row = max(0, (y + padding - side) // stride + 1), (y + padding) // stride
        for x in range(width):
            first_column, last_column = max(0, (x + padding - side) // stride + 1), (x + padding) // stride
            for c in range(0, channels, LANES):
                count = channels - c
                total = splat(0)
                for row in range(first_row, min(rows, last_row + 1)):
                    for column in range(first_column, min(columns, last_column + 1)):
                        place = (y + padding - row * stride) * side + x + padding - column * stride
                        index = ((image * rows + row) * columns + column) * channels + c
                        total = total + where(load(winners, index, count) == place, load(grad, index, count), 0)
                store(grad_x, ((image * height + y) * width + x) * channels + c, count, total)


def pool_forward(
    x: Tensor, side: int, stride: int, padding: int, divisor: int, out: Tensor, winners: Tensor, counts: Tensor
) -> None:
    launch(_forward, x, side, stride, padding, divisor, out, winners.view(-1), counts.view(-1))


def pool_backward(grad: Tensor, winners: Tensor, side: int, stride: int, padding: int, grad_x: Tensor) -> None:
    launch(_backward, grad, winners, side, stride, padding, grad_x)
