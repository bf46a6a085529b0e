"""Max-pooling that keeps one byte per output for backward, where PyTorch keeps eight and the whole input."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.kernels import compact, ops


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, window: list[int], size: list[int], want_winners: bool, divisor: int
    ) -> tuple[Tensor, Tensor]:
        out, winners, counts = ops.pool_forward(x, window, size, want_winners, divisor)
        ctx.window, ctx.size = window, list(x.shape[1:3])
        ctx.save_for_backward(winners)
        ctx.mark_non_differentiable(counts)
        ctx.set_materialize_grads(False)
        return out, counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            grad = ops.pool_backward(grad.contiguous(), ctx.saved_tensors[0], ctx.window, ctx.size)
        return grad, *(None,) * 4


def max_pool(x: Tensor, side: int, stride: int, padding: int, size: list[int]) -> Tensor:
    """Pool x [T, B, C, H, W] to `size` = (height, width). The first of equal maxima takes the gradient."""
    spikes = compact.find(x)
    out, counts = _MaxPool.apply(
        x.movedim(2, -1).flatten(0, 1).contiguous(),
        [side, stride, padding],
        size,
        x.requires_grad and torch.is_grad_enabled(),
        0 if spikes is None else spikes.divisor,
    )
    out = out.unflatten(0, x.shape[:2]).movedim(-1, 2)
    if spikes is not None:
        compact.attach(out, compact.as_bytes(counts.unflatten(0, x.shape[:2]), spikes.divisor, spikes.most))
    return out
