"""Norm, neuron and join on the CPU. A span runs through all its steps while its potentials stay in cache."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from deepspike.kernels import dynamics as k
from deepspike.kernels.cpu.launch import (
    aligned_floats,
    as_array,
    inlined,
    repeat_channels,
    run,
    specialised,
    split,
    starts_of_part,
)
from deepspike.kernels.cpu.moments import add_deviation, moments_of_sums
from deepspike.kernels.cpu.neuron import Vector, charge, fire, reset, slope
from deepspike.kernels.cpu.simd import LANES, load, multiply_add, prefetch, splat, store, where
from deepspike.kernels.dynamics import OPEN, Dynamics

Array = np.ndarray

_NO_TABLE, _NO_BYTES = np.empty((0, 0, 0), np.float32), np.empty((0, 0), np.uint8)
_CHOICES = "firing", "decay_input", "soft_reset", "detach_reset", "surrogate", "join", "norm_potential"


class _Switches(NamedTuple):
    """All that the loops branch on: the choices in `Dynamics`, the shape, and which tensors there are."""

    firing: int
    decay_input: int
    soft_reset: int
    detach_reset: int
    surrogate: int
    join: int
    norm_potential: int
    whole_vectors: int
    one_step: int
    table: int
    divides: int = 0
    """1 if multiplying by the divisor's reciprocal is exact, 2 if not."""
    counts: int = 0
    gates: int = 0
    currents: int = 0
    grad: int = 0
    pull: int = 0
    leak: int = 0
    still: int = 0


@inlined
def _switched(d: Dynamics, s: _Switches) -> Dynamics:
    return Dynamics(
        s.firing, d.leak, s.decay_input, d.threshold, d.rest, s.soft_reset, s.detach_reset, s.surrogate, d.alpha,
        d.levels, d.divisor, s.join, s.norm_potential,
    )  # fmt: skip


@inlined
def _affine(value: Vector, table: Array, t: int, j: int) -> Vector:
    """`value`, which is `j` into its span, under step `t` of a table [2, 1 or steps, span]."""
    _, rows, span = table.shape
    row = min(t, rows - 1) * span + j
    return value * load(table, row, LANES) + load(table, rows * span + row, LANES)


@inlined
def _input(x: Array, t: int, at: int, count: int) -> Vector:
    steps, size = x.shape
    return load(x, min(t, steps - 1) * size + at, count)


@inlined
def _current(value: Vector, table: Array, shortcut: Array, s: _Switches, t: int, j: int, place: tuple) -> Vector:
    if s.table and not s.norm_potential:
        value = _affine(value, table, t, j)
    return value + load(shortcut, place[0], place[1]) if s.join == k.CURRENT else value


@inlined
def _trigger(charged: Vector, table: Array, d: Dynamics, t: int, j: int) -> Vector:
    """What the firing rule sees."""
    return _affine(charged, table, t, j) if d.norm_potential else charged


@inlined
def _back_through_table(g: Vector, value: Vector, table: Array, sums: Array, t: int, j: int) -> Vector:
    _, rows, span = table.shape
    scale = min(t, rows - 1) * span + j
    shift = rows * span + scale
    store(sums, scale, LANES, multiply_add(g, value, load(sums, scale, LANES)))
    store(sums, shift, LANES, load(sums, shift, LANES) + g)
    return g * load(table, scale, LANES)


@inlined
def _forward_loops(layer: tuple, outputs: tuple, held: Array, part: int, s: _Switches) -> None:
    x, table, shortcut, d, span, parts = layer
    out, counts, currents = outputs
    d, steps, size = _switched(d, s), 1 if s.one_step else len(out), x.shape[1]
    for start in starts_of_part(part, parts, size, span):
        for t in range(steps):
            for j in range(0, min(span, size - start), LANES):
                at = start + j
                index, count = t * size + at, LANES if s.whole_vectors else size - at
                # The hardware does not foresee the jump from one step's span to the next's.
                ahead = index + size if t + 1 < steps else at + span
                prefetch(x, ahead)
                prefetch(out, ahead)
                if s.join:
                    prefetch(shortcut, ahead)
                current = _current(_input(x, t, at, count), table, shortcut, s, t, j, (index, count))
                if s.currents:
                    store(currents, index, count, current)
                charged = charge(load(held, j, LANES) if t else splat(d.rest), current, d)
                value = fire(_trigger(charged, table, d, t, j), d)
                if t + 1 < steps:
                    store(held, j, LANES, reset(charged, value, d))
                if s.divides:
                    value = value * (1 / d.divisor) if s.divides == 1 else value / d.divisor
                if d.join == k.ADD:
                    value = value + load(shortcut, index, count)
                elif d.join >= k.AND:
                    value = (value if d.join == k.AND else 1 - value) * load(shortcut, index, count)
                store(out, index, count, value)
                if s.counts:
                    whole = value * d.divisor
                    store(counts, index, count, where(slope(charged, d), whole + OPEN, whole) if s.gates else whole)


@specialised
def _forward(constants: _Switches, fixed: bool) -> Any:
    def forward(
        x: Array, table: Array, shortcut: Array, d: Dynamics, span: int, parts: int,
        out: Array, counts: Array, currents: Array, s: _Switches,
    ) -> None:  # fmt: skip
        for part in prange(parts):
            layer, outputs = (x, table, shortcut, d, span, parts), (out, counts, currents)
            _forward_loops(layer, outputs, aligned_floats(span), np.intp(part), constants if fixed else s)

    return forward


@inlined
def _backward_loops(layer: tuple, given: tuple, grads: tuple, held: Array, part: int, s: _Switches) -> None:
    """`held` takes the potential before each step; then ∂/∂potential, and a still input's gradient so far."""
    x, table, shortcut, d, span, parts = layer
    grad, grad_currents, pull, gates, steps = given
    grad_x, grad_shortcut, table_sums, leak_sums = grads
    d, steps, size = _switched(d, s), 1 if s.one_step else steps, x.shape[1]
    carried, total = steps * span, (steps + 1) * span
    recurs = d.firing != k.PASS and not s.gates
    for start in starts_of_part(part, parts, size, span):
        length = min(span, size - start)
        for t in range(steps - 1 if recurs else 0):
            for j in range(0, length, LANES):
                index, count = t * size + start + j, LANES if s.whole_vectors else size - start - j
                prefetch(x, index + size)
                current = _current(_input(x, t, start + j, count), table, shortcut, s, t, j, (index, count))
                charged = charge(load(held, t * span + j, LANES) if t else splat(d.rest), current, d)
                fired = fire(_trigger(charged, table, d, t, j), d)
                store(held, (t + 1) * span + j, LANES, reset(charged, fired, d))

        for t in range(steps - 1, -1, -1):
            carries = t + 1 < steps and recurs
            for j in range(0, length, LANES):
                at = start + j
                index, count = t * size + at, LANES if s.whole_vectors else size - at
                ahead = index - size if t else (steps - 1) * size + at + span
                prefetch(grad if s.grad else grad_currents, ahead)
                prefetch(grad_x, ahead)
                if not t:
                    prefetch(x, at + span)
                value = _input(x, t, at, count)
                potential = load(held, t * span + j, LANES) if t else splat(d.rest)
                current = value if s.gates else _current(value, table, shortcut, s, t, j, (index, count))
                charged = charge(potential, current, d)
                trigger = _trigger(charged, table, d, t, j)
                fired = fire(trigger, d)

                g = load(grad, index, count) if s.grad else splat(0)
                if d.join >= k.AND:
                    spikes, other = fired / d.divisor if s.divides else fired, load(shortcut, index, count)
                    store(grad_shortcut, index, count, g * (spikes if d.join == k.AND else 1 - spikes))
                    g = g * (other if d.join == k.AND else 0 - other)
                if s.divides:
                    g = g * (1 / d.divisor)
                later = load(held, carried + j, LANES)
                if carries and not d.detach_reset:
                    g = g - later * (splat(d.threshold) if d.soft_reset else charged - d.rest)
                if s.grad or not d.detach_reset:
                    g = g * (load(gates, index, count) >= OPEN if s.gates else slope(trigger, d))
                    if d.norm_potential:
                        g = _back_through_table(g, charged, table, table_sums, t, j)
                if s.pull:
                    g = g + _affine(charged, pull, t, j)
                if carries:
                    g = g + (later if d.soft_reset else later * (1 - fired))
                if t and recurs:
                    store(held, carried + j, LANES, g * (1 - d.leak))

                if s.leak:
                    by_leak = (d.rest - potential) + (current if d.decay_input else splat(0))
                    store(leak_sums, j, count, load(leak_sums, j, LANES) + g * by_leak)
                if d.decay_input:
                    g = g * d.leak
                if s.currents and t < len(grad_currents):
                    g = g + load(grad_currents, index, count)
                if d.join == k.CURRENT:
                    store(grad_shortcut, index, count, g)
                if s.table and not d.norm_potential:
                    g = _back_through_table(g, value, table, table_sums, t, j)
                if s.still:
                    if t + 1 < steps:
                        g = g + load(held, total + j, LANES)
                    store(held, total + j, LANES, g)
                if not (s.still and t):
                    store(grad_x, index, count, g)


@specialised
def _backward(constants: _Switches, fixed: bool) -> Any:
    def backward(
        x: Array, table: Array, shortcut: Array, d: Dynamics, span: int, parts: int,
        grad: Array, grad_currents: Array, pull: Array, gates: Array, steps: int,
        grad_x: Array, grad_shortcut: Array, table_sums: Array, leak_sums: Array, s: _Switches,
    ) -> None:  # fmt: skip
        for part in prange(parts):
            layer, given = (x, table, shortcut, d, span, parts), (grad, grad_currents, pull, gates, steps)
            grads, held = (grad_x, grad_shortcut, table_sums[part], leak_sums[part]), aligned_floats((steps + 2) * span)
            _backward_loops(layer, given, grads, held, np.intp(part), constants if fixed else s)

    return backward


@inlined
def _recharge_loops(layer: tuple, charged: Array, out: Array, sums: Array, part: int, s: _Switches) -> None:
    x, table, d, span, parts = layer
    d, size, starts = _switched(d, s), x.shape[1], starts_of_part(part, parts, x.shape[1], span)
    for start in starts:
        for j in range(0, min(span, size - start), LANES):
            at, count = start + j, LANES if s.whole_vectors else size - start - j
            prefetch(x, at + span)
            potential = splat(d.rest)
            if s.table:
                before = load(charged, at, count)
                potential = reset(before, fire(_affine(before, table, 0, j), d), d)
            after = charge(potential, load(x, at, count), d)
            store(out, at, count, after)
            add_deviation(sums, span, j, count, after, start == starts.start)


@specialised
def _recharge(constants: _Switches, fixed: bool) -> Any:
    def recharge(
        x: Array, table: Array, d: Dynamics, span: int, charged: Array, out: Array, sums: Array, s: _Switches
    ) -> None:
        for part in prange(len(sums)):
            layer = x, table, d, span, len(sums)
            _recharge_loops(layer, charged, out, sums[part], np.intp(part), constants if fixed else s)

    return recharge


def _steps(x: Tensor | None, like: Array) -> Array:
    """x as [steps, size]. An absent tensor is an empty array."""
    return like[:0] if x is None or not x.numel() else as_array(x).reshape(-1, like.shape[1])


def _table(table: Tensor | None, span: int) -> Array:
    return _NO_TABLE if table is None else repeat_channels(as_array(table), span)


def _layer(x: Tensor, table: Tensor | None, leak: Tensor | None, shortcut: Tensor | None, dynamics: Dynamics) -> tuple:
    """The arguments that the kernels start with."""
    rows = as_array(x).reshape(x.shape[0], -1)
    span, parts = split(rows.shape[1], 1 if table is None else x.shape[-1])
    dynamics = dynamics if leak is None else dynamics._replace(leak=leak.item())
    return rows, _table(table, span), _steps(shortcut, rows), dynamics, span, parts


@lru_cache(maxsize=1024)
def _switches_for(d: Dynamics, shape: tuple[bool, ...], **present: bool) -> _Switches:
    divides = 0 if d.divisor == 1 else 1 if d.divisor.bit_count() == 1 else 2
    flags = {name: int(value) for name, value in present.items()}
    return _Switches(*[getattr(d, name) for name in _CHOICES], *map(int, shape), divides, **flags)  # type: ignore[call-arg]


def _switches(layer: tuple, steps: int, **present: Any) -> _Switches:
    x, table, _, d, _, _ = layer
    shape = x.shape[1] % LANES == 0, steps == 1, table.size > 0
    return _switches_for(d, shape, **{name: bool(value) for name, value in present.items()})


def fire_forward(
    x: Tensor,
    table: Tensor | None,
    leak: Tensor | None,
    shortcut: Tensor | None,
    dynamics: Dynamics,
    out: Tensor,
    counts: Tensor | None,
    currents: Tensor | None,
    gates: bool = False,
) -> None:
    """With `gates`, OPEN is added to each count whose slope is 1."""
    layer = _layer(x, table, leak, shortcut, dynamics)
    outputs = _steps(out, layer[0]), _NO_BYTES if counts is None else _bytes(counts), _steps(currents, layer[0])
    s = _switches(layer, len(outputs[0]), counts=outputs[1].size, gates=gates, currents=outputs[2].size)
    run(_forward(s, outputs[0].size), *layer, *outputs, s)


def _bytes(counts: Tensor) -> Array:
    return counts.numpy().reshape(1, -1)


def fire_backward(
    x: Tensor,
    table: Tensor | None,
    leak: Tensor | None,
    shortcut: Tensor | None,
    dynamics: Dynamics,
    steps: int,
    given: tuple[Tensor | None, Tensor | None, Tensor | None],
    grads: tuple[Tensor, Any, Any, Tensor | None],
    gates: Tensor | None = None,
) -> None:
    """With the `gates` of a neuron that forgets each step, nothing is recomputed and `shortcut` is not read."""
    grad_x, grad_table, grad_leak, grad_shortcut = grads
    layer = rows, repeated, _, _, span, parts = _layer(x, table, leak, shortcut, dynamics)
    grad, grad_currents, pull = _steps(given[0], rows), _steps(given[1], rows), _table(given[2], span)
    table_sums = np.zeros((parts, *repeated.shape), np.float32)
    leak_sums = np.zeros((parts, 0 if leak is None else span), np.float32)
    present = {"grad": grad.size, "currents": grad_currents.size, "pull": pull.size, "leak": leak_sums.size}
    s = _switches(layer, steps, gates=gates is not None, still=len(rows) < steps, **present)
    inputs = grad, grad_currents, pull, _NO_BYTES if gates is None else _bytes(gates), steps
    outputs = _steps(grad_x, rows), _steps(grad_shortcut, rows), table_sums, leak_sums
    run(_backward(s, steps * rows.shape[1]), *layer, *inputs, *outputs, s)
    if table is not None and grad_table is not None:
        table_sums.sum(0).reshape(*table.shape[:2], -1, table.shape[2]).sum(2, out=grad_table.numpy())
    if leak is not None:
        grad_leak.fill_(leak_sums.sum())


def recharger(x: Tensor, leak: Tensor | None, dynamics: Dynamics, charged: Tensor | None, out: Tensor) -> Callable:
    """A function of a step of x, and of the last step's table [2, 1, C] or None, that runs `recharge`.

    It gives the moments [2, 1, C] of `out`, which may be `charged` itself. What all steps share is done here.
    """
    layer = rows, _, _, dynamics, _, _ = _layer(x, None, leak, None, dynamics)
    size, channels, after = rows.shape[1], x.shape[-1], out.numpy().reshape(1, -1)
    (span, parts), before, first = split(size, channels), _steps(charged, after), _switches(layer, 1)
    later = first._replace(table=1)

    def step(t: int, table: Array | None) -> Array:
        sums, s = np.zeros((parts, 1, 3, span), np.float32), first if table is None else later
        repeated = _NO_TABLE if table is None else repeat_channels(table, span)
        run(_recharge(s, size), rows[t : t + 1], repeated, dynamics, span, before, after, sums, s)
        return moments_of_sums(sums, size, channels)

    return step


def recharge(
    x: Tensor, table: Tensor | None, leak: Tensor | None, dynamics: Dynamics, charged: Tensor | None, out: Tensor
) -> None:
    recharger(x, leak, dynamics, charged, out)(0, None if table is None else as_array(table))
