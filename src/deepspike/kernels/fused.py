"""Norm, neuron and residual join as one differentiable step, on the device's kernels.

Backward keeps the layer's input and recomputes the potentials from it. The built-in norms train through
`kernels.training`. For any other, and under `torch.compile`, the norm's own arithmetic stays in PyTorch:
kernels give it moments, and take its scale and shift.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.errors import InputError
from deepspike.kernels import compact, ops, training
from deepspike.kernels.compact import Compact
from deepspike.kernels.dynamics import (
    ADD,
    AND,
    COUNT_EVEN,
    COUNT_UP,
    CURRENT,
    NO_JOIN,
    OPEN,
    PASS,
    Dynamics,
    Statistics,
)

Moments = Callable[[int], tuple[Tensor, Tensor]]
"""Given 1 or T groups of steps, the mean and biased variance [groups, C] of what a norm reads."""


class Norm(Protocol):
    def scale_and_shift(self, x: Tensor, moments: Moments, track: bool = True) -> tuple[Tensor, Tensor]:
        """The [1 or T, C] tables that normalise x [T, B, C, ...]. `track` updates running statistics."""

    def statistics(self, x: Tensor) -> Statistics | None:
        """What equals `scale_and_shift` on x, if that is the built-in arithmetic of training."""


def _numbers(dynamics: Dynamics) -> list[float]:
    return [float(field) for field in dynamics]


def _pull(moments: Tensor, grad_moments: Tensor, count: int) -> Tensor:
    """The table that gives each value's gradient through the moments of the `count` values that it is among."""
    by_mean, by_variance = grad_moments / count
    slope = 2 * by_variance
    return torch.stack([slope, by_mean - slope * moments[0]])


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
        pull = _pull(moments, grad_moments, x.numel() // moments[0].numel())
        # Only _Fire reads the x passed through, so nothing else holds this gradient.
        return ops.add_affine_over(x, pull, grad_x.contiguous()), None


class _PotentialMoments(torch.autograd.Function):
    """The same for the moments of the potentials, already measured along with the table that they gave."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leak: Tensor | None, moments: Tensor, table: Tensor, dynamics: Dynamics
    ) -> tuple[Tensor, Tensor]:
        ctx.numbers = _numbers(dynamics._replace(join=NO_JOIN))
        ctx.save_for_backward(x, leak, moments, table)
        return x.view_as(x), moments.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Tensor, grad_moments: Tensor) -> tuple[Tensor | None, ...]:
        x, leak, moments, table = ctx.saved_tensors
        pull = _pull(moments, grad_moments, x[0].numel() // x.shape[-1])
        grads = ops.fire_backward(x, table, leak, None, ctx.numbers, len(pull[0]), None, grad_x.contiguous(), pull)
        return grads[0], None if leak is None else grads[2], None, None, None


def _measure_potentials(
    x: Tensor, rows: Tensor, leak: Tensor | None, dynamics: Dynamics, norm: Norm
) -> tuple[Tensor, Tensor]:
    """Moments and table, both [2, T, C]. Each step's potentials depend on the last step's table."""
    charged, row, measured = None, None, []
    for t in range(len(x)):
        charged = ops.recharge(rows[min(t, len(rows) - 1)][None], row, leak, _numbers(dynamics), charged)
        measured.append(ops.moments_forward(charged, 1))
        moments = torch.cat(measured, 1)
        table = torch.stack(norm.scale_and_shift(x[: t + 1], lambda _, m=moments: m.unbind(), False)).float()  # type: ignore[misc]
        row = table[:, -1:].contiguous()
    return moments, table


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor | None,
        leak: Tensor | None,
        shortcut: Tensor | None,
        kept: Compact | None,
        dynamics: Dynamics,
        steps: int,
        want_counts: bool,
        want_currents: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wanted = want_counts, want_currents
        out, counts, currents = ops.fire_forward(x, table, leak, shortcut, _numbers(dynamics), steps, *wanted)
        # A shortcut that is not kept was simply added, and takes the output's gradient as it is.
        ctx.numbers = _numbers(dynamics if kept is not None else dynamics._replace(join=NO_JOIN))
        ctx.steps, ctx.has_shortcut, ctx.has_currents = steps, shortcut is not None, want_currents
        ctx.rebuild = None if kept is None else kept.rebuild
        ctx.save_for_backward(x, table, leak, *(() if kept is None else kept.tensors))
        ctx.mark_non_differentiable(counts)
        ctx.set_materialize_grads(False)
        return out, counts, currents

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None, grad_currents: Tensor | None) -> tuple[Tensor | None, ...]:
        x, table, leak, *kept = ctx.saved_tensors
        shortcut = None if ctx.rebuild is None else ctx.rebuild(*kept, x.dtype).contiguous()
        grad = None if grad is None else grad.contiguous()
        grad_currents = grad_currents.contiguous() if ctx.has_currents and grad_currents is not None else None
        grad_x, grad_table, grad_leak, grad_shortcut = ops.fire_backward(
            x, table, leak, shortcut, ctx.numbers, ctx.steps, grad, grad_currents, None
        )
        return (
            grad_x,
            None if table is None else grad_table,
            None if leak is None else grad_leak,
            None if not ctx.has_shortcut else grad if shortcut is None else grad_shortcut,
            *(None,) * 5,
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


def _replay(inputs: tuple[Tensor | None, ...], dynamics: Dynamics, steps: int, most: int) -> Compact:
    def rebuild(*saved: Any) -> Tensor:
        x, table, leak, shortcut, dtype = saved
        return ops.fire_forward(x, table, leak, shortcut, _numbers(dynamics), steps, False, False)[0].to(dtype)

    return Compact(tuple(None if x is None else x.detach() for x in inputs), rebuild, dynamics.divisor, most)


def _innermost(x: Tensor) -> int:
    """The dimension to move last so that a channels-last `x` is contiguous, and needs no copy."""
    if x.ndim == 4 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous():
        return 1
    return 2 if x.ndim > 2 and (x.movedim(2, -1).is_contiguous() or not x.is_contiguous()) else x.ndim - 1


def _with_table(x: Tensor, rows: Tensor, leak: Tensor | None, dynamics: Dynamics, norm: Norm) -> tuple[Tensor, Tensor]:
    """`rows`, which is x with its channels last, passed through the moments; and the norm's table."""

    def moments(groups: int) -> tuple[Tensor, Tensor]:
        nonlocal rows
        if dynamics.norm_potential:
            with torch.no_grad():
                measured = _measure_potentials(x, rows, leak, dynamics, norm)
            rows, both = _PotentialMoments.apply(rows, leak, *measured, dynamics)
        else:
            rows, both = _Moments.apply(rows, min(groups, len(rows)))
        return both.expand(2, groups, -1).unbind()

    table = torch.stack(norm.scale_and_shift(x, moments)).float()
    if table.shape[1:] not in ((1, x.shape[2]), (len(x), x.shape[2])):
        raise InputError(f"A norm's tables {list(table.shape[1:])} do not fit its input {list(x.shape)}.")
    return rows, table


def _forgets(dynamics: Dynamics, steps: int) -> bool:
    """Whether each step's count and slope fit a byte, and no gradient passes from step to step."""
    counts = dynamics.firing in (COUNT_EVEN, COUNT_UP) and dynamics.levels < OPEN
    return counts and dynamics.join in (NO_JOIN, CURRENT) and (steps == 1 or dynamics.leak == 1)


def fire(
    x: Tensor,
    dynamics: Dynamics,
    *,
    leak: Tensor | None = None,
    norm: Norm | None = None,
    shortcut: Tensor | None = None,
    steps: int | None = None,
    want_currents: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run x [T, ...] through `norm` (channels in dimension 2), the neuron, and its join with `shortcut`.

    With `steps`, x is a single step that is presented that many times. Returns the output and, if wanted,
    the currents that the neuron received, both in x's dtype.
    """
    steps = steps or len(x)
    channel = _innermost(x) if norm is None else 2
    rows = x.movedim(channel, -1).contiguous()
    leak = None if leak is None else leak.float().reshape(())

    sequence = x if len(x) == steps else x.expand(steps, *x.shape[1:])
    statistics = norm.statistics(sequence) if norm is not None and not torch.compiler.is_compiling() else None
    table = None
    if norm is not None and statistics is None:
        rows, table = _with_table(sequence, rows, leak, dynamics, norm)

    noted = None if shortcut is None else compact.find(shortcut)
    most = _largest_count(dynamics, noted) if channel == 2 and compact.wanted() else None
    # A byte then stands in for a real shortcut, or for an input that no norm needs.
    spares = rows.requires_grad if norm is None else statistics is not None and shortcut is not None
    gates = spares and most is not None and _forgets(dynamics, steps)
    kept = None
    if shortcut is not None:
        shortcut = shortcut.to(x.dtype)
        if not gates and dynamics.join != ADD and (dynamics.join, dynamics.firing) != (CURRENT, PASS):
            kept = noted or compact.as_it_is(shortcut)
        shortcut = shortcut.movedim(channel, -1).contiguous()
    # The spikes can be replayed for nothing when backward keeps all that made them.
    replays = rows.requires_grad and not gates and (shortcut is None or (kept is not None and noted is None))
    want_counts = most is not None and not replays
    if statistics is not None or gates:
        plan = training.Plan(dynamics, steps, statistics, kept, want_counts, gates, want_currents)
        parameters = (None,) * 4 if statistics is None else statistics[:4]
        out, counts, currents, table = training.Fire.apply(plan, rows, leak, shortcut, *parameters)
    else:
        wanted = want_counts, want_currents
        out, counts, currents = _Fire.apply(rows, table, leak, shortcut, kept, dynamics, steps, *wanted)
    out = out.movedim(-1, channel)
    if most is not None and replays:
        compact.attach(out, _replay((rows, table, leak, shortcut), dynamics, steps, most))
    elif most is not None:
        compact.attach(out, compact.as_bytes(counts, dynamics.divisor, most, gates))
    return out, currents.movedim(-1, channel) if want_currents else currents
