"""Norm, neuron and residual join as one differentiable step, on the device's kernels.

Backward keeps the layer's input and recomputes the potentials from it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.kernels import compact, ops
from deepspike.kernels.compact import Compact
from deepspike.kernels.dynamics import ADD, AND, CURRENT, NO_JOIN, PASS, Dynamics

Moments = Callable[[int], tuple[Tensor, Tensor]]
"""Given 1 or T groups of steps, the mean and biased variance [groups, C] of a layer's input."""
Norm = Callable[[Tensor, Moments], tuple[Tensor, Tensor]]
"""Given the input [T, B, C, ...] and its moments, the scale and shift [1 or T, C] that normalise it."""


class _Moments(torch.autograd.Function):
    """Passes x through beside its moments, so that both gradients arrive together and take one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
        moments = ops.moments_forward(x, groups)
        ctx.save_for_backward(x, moments)
        return x.view_as(x), moments

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Tensor, grad_moments: Tensor) -> tuple[Tensor, None]:
        x, moments = ctx.saved_tensors
        by_mean, by_variance = grad_moments / (x.numel() // moments[0].numel())
        slope = 2 * by_variance
        table = torch.stack([slope, by_mean - slope * moments[0]])
        # Only _Fire reads the x passed through, so nothing else holds this gradient.
        return ops.add_affine_over(x, table, grad_x.contiguous()), None


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor | None,
        leak: Tensor | None,
        shortcut: Tensor | None,
        shortcut_bytes: Compact | None,
        dynamics: Dynamics,
        steps: int,
        want_counts: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.numbers, ctx.join = [float(field) for field in dynamics], dynamics.join
        out, counts = ops.fire_forward(x, table, leak, shortcut, ctx.numbers, steps, want_counts)
        kept, ctx.divisor = (shortcut, 1) if shortcut_bytes is None else shortcut_bytes[:2]
        ctx.save_for_backward(x, table, leak, None if dynamics.join == ADD else kept)
        ctx.mark_non_differentiable(counts)
        ctx.set_materialize_grads(False)
        return out, counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        x, table, leak, kept = ctx.saved_tensors
        shortcut = None if kept is None else compact.restore(kept, ctx.divisor, x.dtype)
        grad = grad.contiguous()
        grad_x, grad_table, grad_leak, grad_shortcut = ops.fire_backward(
            x, table, leak, shortcut, ctx.numbers, grad
        )
        return (
            grad_x,
            None if table is None else grad_table,
            None if leak is None else grad_leak,
            None if ctx.join == NO_JOIN else grad if ctx.join == ADD else grad_shortcut,
            *(None,) * 4,
        )


def _largest_count(dynamics: Dynamics, shortcut: Compact | None) -> int | None:
    """The bound on output × divisor, if that is a whole number that fits a byte."""
    if dynamics.firing == PASS:
        return None
    if dynamics.join in (NO_JOIN, CURRENT):
        most = dynamics.levels
    elif shortcut is None or shortcut.divisor != dynamics.divisor:
        return None
    elif dynamics.join == ADD:
        most = dynamics.levels + shortcut.most
    elif dynamics.levels == 1 or (dynamics.join == AND and dynamics.divisor == 1):
        most = dynamics.levels * shortcut.most
    else:
        return None
    # bfloat16 has 8 bits, so fractions finer than this would not round back to their counts.
    return most if most <= (255 if dynamics.divisor == 1 else 64) else None


def _innermost(x: Tensor) -> int:
    """The dimension to move last so that a channels-last `x` is contiguous, and needs no copy."""
    if x.ndim > 2 and not x.is_contiguous():
        return 1 if x.movedim(1, -1).is_contiguous() else 2
    return x.ndim - 1


def fire(
    x: Tensor,
    dynamics: Dynamics,
    *,
    leak: Tensor | None = None,
    norm: Norm | None = None,
    shortcut: Tensor | None = None,
    steps: int | None = None,
) -> Tensor:
    """Run x [T, ...] through `norm` (channels in dimension 2), the neuron, and its join with `shortcut`.

    With `steps`, x is a single step that is presented that many times. The result has x's dtype.
    """
    channel = _innermost(x) if norm is None else 2
    rows = x.movedim(channel, -1).contiguous()

    def moments(groups: int) -> tuple[Tensor, Tensor]:
        nonlocal rows
        rows, both = _Moments.apply(rows, groups)
        return both.unbind()

    table = None if norm is None else torch.stack(norm(x, moments)).float()
    shortcut_bytes = None
    if shortcut is not None:
        shortcut_bytes = compact.find(shortcut)
        shortcut = shortcut.to(x.dtype).movedim(channel, -1).contiguous()
    most = _largest_count(dynamics, shortcut_bytes) if channel == 2 and compact.wanted() else None
    leak = None if leak is None else leak.float().reshape(())
    out, counts = _Fire.apply(
        rows, table, leak, shortcut, shortcut_bytes, dynamics, steps or len(x), most is not None
    )
    out = out.movedim(-1, channel)
    if most is not None:
        compact.attach(out, Compact(counts, dynamics.divisor, most))
    return out
