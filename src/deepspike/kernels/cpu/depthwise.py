"""Depthwise convolution with stride 1 and "same" padding, forward and backward, in float32.

The output correlates a padded image with the kernel, and the kernel's gradient correlates the same image with
the output's gradient, so one loop does both.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import aligned_floats, launch, serial, threaded
from deepspike.kernels.cpu.simd import LANES, load, multiply_add, splat, store
from deepspike.kernels.memory import empty

Array = np.ndarray

_ABREAST = 4


@serial
def _stage(images: Array, image: int, c: int, staged: Array, pitch: int, margin: int) -> None:
    """Copy one vector of channels of one image to a dense plane, `margin` pixels in from its corner."""
    _, height, width, channels = images.shape
    for y in range(height):
        for x in range(width):
            value = load(images, ((image * height + y) * width + x) * channels + c, LANES)
            store(staged, ((y + margin) * pitch + x + margin) * LANES, LANES, value)


@serial
def _correlate_part(x: Array, other: Array, out: Array, summed: bool, part: int, parts: int) -> None:
    """Either `other` is the kernel [1, k, k, C], or `out` [parts, k, k, C] takes the sum over the images."""
    images, height, width, channels = x.shape
    (_, tall, wide, _), (_, rows, columns, _) = other.shape, out.shape
    margin = (rows if summed else tall) // 2
    pitch = width + 2 * margin + _ABREAST
    padded, factors = aligned_floats((height + 2 * margin) * pitch * LANES), aligned_floats(tall * wide * LANES)
    vectors = channels // LANES
    for task in range(images * vectors * part // parts, images * vectors * (part + 1) // parts):
        image, c = task // vectors, task % vectors * LANES
        _stage(x, image, c, padded, pitch, margin)
        _stage(other, image if summed else 0, c, factors, wide, np.intp(0))
        for row in range(rows):
            for column in range(0, columns, _ABREAST):
                s0 = s1 = s2 = s3 = splat(0)
                for i in range(tall):
                    for j in range(wide):
                        factor = load(factors, (i * wide + j) * LANES, LANES)
                        at = ((row + i) * pitch + column + j) * LANES
                        s0 = multiply_add(factor, load(padded, at, LANES), s0)
                        s1 = multiply_add(factor, load(padded, at + LANES, LANES), s1)
                        s2 = multiply_add(factor, load(padded, at + 2 * LANES, LANES), s2)
                        s3 = multiply_add(factor, load(padded, at + 3 * LANES, LANES), s3)
                target = (((part if summed else image) * rows + row) * columns + column) * channels + c
                for step in range(min(_ABREAST, columns - column)):
                    total = s0 if step == 0 else s1 if step == 1 else s2 if step == 2 else s3
                    if summed:
                        total = total + load(out, target + step * channels, LANES)
                    store(out, target + step * channels, LANES, total)


@threaded
def _correlate(x: Array, other: Array, out: Array, summed: bool, parts: int) -> None:
    for part in prange(parts):
        _correlate_part(x, other, out, summed, np.intp(part), parts)


def suits(weight: Tensor) -> bool:
    return len(weight) % LANES == 0 and weight.shape[2] > 1


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """x [N, C, H, W] and weight [C, 1, k, k], with k odd."""
    rows = x.movedim(1, -1).contiguous()
    out = empty(rows, rows.shape)
    launch(_correlate, rows, weight.movedim(0, -1).contiguous(), out, False, torch.get_num_threads())
    return out.movedim(-1, 1)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad_weight = None
    if want_weight:
        sums = x.new_zeros((4 * torch.get_num_threads(), *weight.shape[2:], len(weight)))
        launch(_correlate, x.movedim(1, -1).contiguous(), grad.movedim(1, -1).contiguous(), sums, True, len(sums))
        grad_weight = sums.sum(0, keepdim=True).movedim(-1, 0)
    return forward(grad, weight.flip(2, 3)) if want_x else None, grad_weight
