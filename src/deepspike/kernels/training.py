"""A training norm, its neuron and their join as a single node of the autograd graph.

It gives what `kernels.fused` builds from three nodes and the norm's own PyTorch code, in a fraction of the calls.
Each back end has the arithmetic of `nn.Norm` for it, as `normalise` and `differentiate`. There, `moments` is
[2, groups, C], and row r of a table pools the last `window` groups up to r, or the only one there is.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.kernels.backend import kernels_for
from deepspike.kernels.compact import Compact
from deepspike.kernels.dynamics import CURRENT, NO_JOIN, Dynamics, Statistics
from deepspike.kernels.memory import empty


class Plan(NamedTuple):
    dynamics: Dynamics
    steps: int
    norm: Statistics | None
    kept: Compact | None
    """The shortcut, if backward reads it."""
    want_counts: bool
    gates: bool
    """Whether the counts carry their slopes, so that backward needs nothing else from the neuron."""
    want_currents: bool


def _normalise(x: Tensor, leak: Tensor | None, norm: Statistics, plan: Plan) -> tuple[Tensor, Tensor]:
    """The moments [2, groups, C] and the table [2, rows, C]. It also moves the running statistics on."""
    steps, channels = plan.steps, x.shape[-1]
    rows = steps if norm.window or norm.weight.ndim == 2 else 1
    groups = steps if plan.dynamics.norm_potential else x.shape[0] if norm.window else 1
    moments, table = (x.new_empty((2, n, channels), dtype=torch.float32) for n in (groups, rows))
    count = x.numel() // (x.shape[0] * channels) * (1 if norm.window else steps)
    kernels_for(x).normalise(x, leak, plan.dynamics, norm, count, moments, table)
    torch.autograd.graph.increment_version((norm.running_mean, norm.running_var))
    return moments, table


class Fire(torch.autograd.Function):
    """From x [1 or T, ..., C]: the output, and perhaps its counts, the currents and the norm's table."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, x: Tensor, leak: Tensor | None, shortcut: Tensor | None, *parameters: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """`parameters` repeats the first four fields of `plan.norm`, where autograd can see them."""
        moments, table = (None, None) if plan.norm is None else _normalise(x, leak, plan.norm, plan)
        shape = (plan.steps, *x.shape[1:])
        out, currents = empty(x, shape), empty(x, shape) if plan.want_currents else None
        counts = empty(x, shape, torch.uint8) if plan.want_counts else None
        kernels_for(x).fire_forward(x, table, leak, shortcut, plan.dynamics, out, counts, currents, plan.gates)
        ctx.plan, ctx.rebuild = plan._replace(kept=None), plan.kept and plan.kept.rebuild
        own = None if plan.norm is None else x, table, moments, leak, counts if plan.gates else None
        ctx.save_for_backward(*own, *parameters, *(plan.kept.tensors if plan.kept else ()))
        ctx.mark_non_differentiable(*(tensor for tensor in (counts, table) if tensor is not None))
        ctx.set_materialize_grads(False)
        return out, counts, currents, table

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any, _: None, grad_currents: Any, __: None) -> tuple[Tensor | None, ...]:
        if grad is None and grad_currents is None:
            return (None,) * 8
        (x, table, moments, leak, gates, *rest), plan = ctx.saved_tensors, ctx.plan
        parameters, kept, dynamics = rest[:4], rest[4:], plan.dynamics
        grad, grad_currents = (None if g is None else g.contiguous() for g in (grad, grad_currents))
        x = grad if x is None else x  # without a norm, only its shape is read
        shortcut = ctx.rebuild and ctx.rebuild(*kept, x.dtype).contiguous()
        # Any other shortcut was simply added, and takes the output's gradient as it is.
        joins = shortcut is not None or (plan.gates and dynamics.join == CURRENT)
        grad_x, grad_shortcut = empty(x, x.shape), empty(x, (plan.steps, *x.shape[1:])) if joins else None
        by_table, by_leak = (None if tensor is None else torch.empty_like(tensor) for tensor in (table, leak))
        unjoined, grads = dynamics._replace(join=NO_JOIN), (grad_x, by_table, by_leak, grad_shortcut)
        kernels, given = kernels_for(x), (grad, grad_currents, None)
        kernels.fire_backward(
            x, table, leak, shortcut, dynamics if joins else unjoined, plan.steps, given, grads, gates
        )

        by_parameters = [None if parameter is None else torch.empty_like(parameter) for parameter in parameters]
        if plan.norm is not None:
            pull = torch.empty_like(moments)
            count = x.numel() // (x.shape[-1] * (x.shape[0] if plan.norm.window else 1))
            norm = Statistics(*parameters, *plan.norm[4:])
            kernels.differentiate(by_table, moments, norm, count, by_parameters, pull)
            if dynamics.norm_potential:
                more: Any = None if leak is None else torch.empty_like(leak)
                grads = grad_x, None, more, None
                kernels.fire_backward(x, table, leak, None, unjoined, plan.steps, (None, grad_x, pull), grads)
                by_leak = None if by_leak is None else by_leak + more
            else:
                kernels.add_affine(x, pull, grad_x, grad_x)
        by_shortcut = grad_shortcut if joins else None if dynamics.join == NO_JOIN else grad
        return None, grad_x, by_leak, by_shortcut, *by_parameters
