"""The plain PyTorch twin of the kernels: any device, any float type, gradients by autograd."""

from collections.abc import Callable

import torch
from torch import Tensor

from deepspike.kernels.dynamics import ADD, AND, COUNT_EVEN, IAND, Dynamics


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32, which potentials and statistics never go below."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def with_slope(value: Tensor, x: Tensor, slope: Callable[[Tensor], Tensor]) -> Tensor:
    """`value`, with derivative `slope(x)` with respect to `x`, and NaN where `x` is not finite."""
    fixed = x.detach()
    zero = x - fixed
    return value + (zero * slope(fixed) if zero.requires_grad else zero)


def count(potential: Tensor, dynamics: Dynamics) -> Tensor:
    """The integer firing rule. Each tie rule has its own gradient window: closed for even, open for up."""
    top = dynamics.levels
    clipped = potential.detach().clamp(0, top)
    if dynamics.firing == COUNT_EVEN:
        return with_slope(clipped.round(), potential, lambda h: (h >= 0) & (h <= top))
    return with_slope((clipped + 0.5).floor(), potential, lambda h: (h > 0) & (h < top))


def step(
    current: Tensor, potential: Tensor, dynamics: Dynamics, fire: Callable[[Tensor], Tensor], leak: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One step of the recurrence: (output, potential after reset). A learnt `leak` replaces the fixed one."""
    d = dynamics
    rate = d.leak if leak is None else leak
    charged = (potential - rate * (potential - d.rest)) + (rate * current if d.decay_input else current)
    spikes = fire(charged)
    fired = spikes.detach() if d.detach_reset else spikes
    potential = charged - d.threshold * fired if d.soft_reset else charged * (1 - fired) + d.rest * fired
    return (spikes if d.divisor == 1 else spikes / d.divisor), potential


def join(spikes: Tensor, shortcut: Tensor | None, how: int) -> Tensor:
    """SEW's element-wise functions. Any other `how` leaves the spikes as they are."""
    if shortcut is None or how not in (ADD, AND, IAND):
        return spikes
    if how == ADD:
        return spikes + shortcut
    return (spikes if how == AND else 1 - spikes) * shortcut


def moments(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Mean and biased variance [groups, C] of x [T, B, C, ...], per step (groups = T) or pooled (1)."""
    steps = [0] if groups == 1 else []
    variance, mean = torch.var_mean(widen(x), [*steps, 1, *range(3, x.ndim)], correction=0)
    return mean.reshape(groups, -1), variance.reshape(groups, -1)


def affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x [T, B, C, ...] times `scale` plus `shift`, both [1 or T, C], in at least float32."""
    shape = (-1, 1, x.shape[2]) + (1,) * (x.ndim - 3)
    return widen(x) * scale.reshape(shape) + shift.reshape(shape)


def stack_steps(steps: list[Tensor]) -> Tensor:
    """`torch.stack` that keeps channels-last images channels-last."""
    if steps[0].ndim == 4 and not steps[0].is_contiguous():
        return torch.stack([step.movedim(1, -1) for step in steps]).movedim(-1, 2)
    return torch.stack(steps)
