"""The moments of several depthwise 3×3 convolutions of one input, without computing any of them.

Over an endless zero-padded plane, the sum of a convolution's squared outputs is a quadratic form of its kernel
in the input's 5×5 autocorrelation. What lies outside the image is a ring one pixel wide, which only the
input's border reaches. So however many branches there are, the input is read once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.kernels import compact, ops
from deepspike.kernels.compact import Compact
from deepspike.kernels.convolution import Library, fastest_method


def _borders(x: Tensor) -> tuple[Tensor, ...]:
    """The top, bottom, left and right lines of images [N, H, W, C]."""
    return x[:, 0], x[:, -1], x[:, :, 0], x[:, :, -1]


def _correlation(x: Tensor) -> tuple[Any, Tensor]:
    window = x.new_empty((x.shape[1], 1, 5, 5))
    return fastest_method(x, window, Library((1, 1), (2, 2), (1, 1), x.shape[1]), x.dtype, True), window


class _Summary(torch.autograd.Function):
    """Of images [N, H, W, C]: the autocorrelation [C, 1, 5, 5], the mean [C] and the borders, in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spikes: Compact) -> tuple[Tensor, ...]:
        ctx.rebuild = spikes.rebuild
        ctx.save_for_backward(*spikes.tensors)
        images = x.float().movedim(-1, 1)
        method, window = _correlation(images)
        correlation = method.backward(images, window, images, False, True)[1]
        borders = (line.to(torch.float32, copy=True) for line in _borders(x))
        return correlation, ops.moments_forward(x, 1)[0, 0].clone(), *borders

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_correlation: Tensor, by_mean: Tensor, *by_borders: Tensor) -> tuple[Tensor, None]:
        images = ctx.rebuild(*ctx.saved_tensors, torch.float32).flatten(0, 1).movedim(-1, 1)
        with torch.autocast(images.device.type, enabled=False):
            grad = _correlation(images)[0].forward(images, by_correlation + by_correlation.flip(2, 3)).movedim(1, -1)
        grad += by_mean / (grad.numel() // len(by_mean))
        for line, by_line in zip(_borders(grad), by_borders, strict=True):
            line += by_line
        return grad, None


def _line_sums(line: Tensor, taps: Tensor, overhang: int) -> tuple[Tensor, Tensor]:
    """The sums [K, C] of the outputs, and of their squares, as `taps` [K, C, 3] slide along `line` [N, L, C]."""
    padded = torch.nn.functional.pad(line, (0, 0, 1 + overhang, 1 + overhang))
    shifts = [padded[:, i : i + line.shape[1] + 2 * overhang] for i in range(3)]
    products = {(i, j): (shifts[i] * shifts[j]).sum((0, 1)) for i in range(3) for j in range(i + 1)}
    squares = sum((1 if i == j else 2) * taps[..., i] * taps[..., j] * total for (i, j), total in products.items())
    return sum(taps[..., i] * shift.sum((0, 1)) for i, shift in enumerate(shifts)), squares  # type: ignore[return-value]


def branch_moments(x: Tensor, kernels: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and biased variance [K, C] of x [T, B, C, H, W] under each of `kernels` [K, C, 3, 3], zero-padded."""
    images = x.movedim(2, -1).flatten(0, 1).contiguous()
    count = images.numel() // images.shape[-1]
    with torch.autocast(x.device.type, enabled=False):
        correlation, mean, *borders = _Summary.apply(images, compact.find(x) or compact.as_it_is(x))
        wide = kernels.double()  # the variance below is a difference of squares
        # Row u of the form holds the autocorrelation at each tap v's distance from tap u.
        form = correlation[:, 0].double().unfold(1, 3, 1).unfold(2, 3, 1).flip(1, 2).reshape(-1, 9, 9)
        squares = torch.einsum("kcu,cuv,kcv->kc", wide.flatten(2), form, wide.flatten(2))
        sums = wide.sum((2, 3)) * mean * count
        # The ring's top and bottom include its corners.
        facing = wide[:, :, 2], wide[:, :, 0], wide[..., 2], wide[..., 0]
        for line, taps, overhang in zip(borders, facing, (1, 1, 0, 0), strict=True):
            ring_sums, ring_squares = _line_sums(line, taps, overhang)
            sums, squares = sums - ring_sums, squares - ring_squares
        mean = sums / count
        return mean.float(), (squares / count - mean * mean).clamp_min(0).float()
