"""Norm, neuron and join on the CPU. A span runs through all its steps while its potentials stay in cache.

The switches in `Dynamics` are tested at run time. So one compilation per dtype serves every neuron. It holds
a second copy of the loops, in which the commonest layer's switches are constants.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from deepspike.kernels import dynamics as k
from deepspike.kernels.cpu.launch import (
    aligned_floats,
    inlined,
    launch,
    repeat_channels,
    serial,
    split,
    starts_of_part,
    sum_parts,
    threaded,
)
from deepspike.kernels.cpu.simd import LANES, absolute, floor, load, prefetch, round_even, splat, store, where
from deepspike.kernels.dynamics import Dynamics

Vector = Any
Array = np.ndarray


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
def _current(value: Vector, table: Array, shortcut: Array, d: Dynamics, t: int, at: int, j: int) -> Vector:
    if table.size and not d.norm_potential:
        value = _affine(value, table, t, j)
    return value + _input(shortcut, t, at, shortcut.shape[1] - at) if d.join == k.CURRENT else value


@inlined
def _trigger(charged: Vector, table: Array, d: Dynamics, t: int, j: int) -> Vector:
    """What the firing rule sees."""
    return _affine(charged, table, t, j) if d.norm_potential else charged


@inlined
def _charge(potential: Vector, current: Vector, d: Dynamics) -> Vector:
    if d.firing == k.PASS:
        return current
    return (potential - d.leak * (potential - d.rest)) + (d.leak if d.decay_input else 1.0) * current


@inlined
def _fire(charged: Vector, d: Dynamics) -> Vector:
    if d.firing == k.PASS:
        return charged
    if d.firing == k.SPIKE:
        fired = charged >= d.threshold
    else:
        clipped = where(charged > 0, where(charged < d.levels, charged, d.levels), 0)
        fired = round_even(clipped) if d.firing == k.COUNT_EVEN else floor(clipped + 0.5)
    return fired + (charged - charged)  # NaN unless the potential is finite


@inlined
def _reset(charged: Vector, fired: Vector, d: Dynamics) -> Vector:
    return charged - d.threshold * fired if d.soft_reset else charged * (1 - fired) + d.rest * fired


@inlined
def _exp_of_negative(z: Vector) -> Vector:
    """e^(−z) for z ≥ 0, as the 32nd power of a short series; within 4e-6 where it matters."""
    u = where(z < 32, z, 32) * (-1 / 32)
    power = 1 + u * (1 + u * (1 / 2 + u * (1 / 6 + u * (1 / 24 + u * (1 / 120 + u * (1 / 720))))))
    for _ in range(5):
        power = power * power
    return power


@inlined
def _slope(charged: Vector, d: Dynamics) -> Vector:
    """The derivative of `_fire`, or its surrogate."""
    if d.firing == k.PASS:
        return splat(1)
    if d.firing == k.COUNT_EVEN:
        return (charged >= 0) * (charged <= d.levels)
    if d.firing == k.COUNT_UP:
        return (charged > 0) * (charged < d.levels)
    distance = absolute(charged - d.threshold)
    if d.surrogate == k.ATAN:
        scaled = distance * (math.pi / 2 * d.alpha)
        return (d.alpha / 2) / (1 + scaled * scaled)
    if d.surrogate == k.SIGMOID:
        tail = _exp_of_negative(distance * d.alpha)
        return d.alpha * tail / ((1 + tail) * (1 + tail))
    if d.surrogate == k.RECTANGULAR:
        return d.alpha * (distance < 0.5 / d.alpha)
    height = 1 - d.alpha * distance
    return d.alpha * where(height > 0, height, 0)


@inlined
def _back_through_table(g: Vector, value: Vector, table: Array, sums: Array, t: int, j: int) -> Vector:
    _, rows, span = table.shape
    scale = min(t, rows - 1) * span + j
    shift = rows * span + scale
    store(sums, scale, LANES, load(sums, scale, LANES) + g * value)
    store(sums, shift, LANES, load(sums, shift, LANES) + g)
    return g * load(table, scale, LANES)


@inlined
def _commonest(d: Dynamics) -> Dynamics:
    """`d` with the switches of the commonest layer: binary, ATan, a hard and detached reset, and no join."""
    return Dynamics(k.SPIKE, d.leak, d.decay_input, d.threshold, d.rest, 0, 1, k.ATAN, d.alpha, 1, 1, k.NO_JOIN, 0)


@inlined
def _forward_loops(layer: tuple, outputs: tuple, held: Array, share: tuple, common: bool) -> None:
    x, table, shortcut, d = layer
    out, counts, currents = outputs
    span, part, parts = share
    steps, size = out.shape
    d = _commonest(d) if common else d
    for start in starts_of_part(part, parts, size, span):
        for t in range(steps):
            for j in range(0, min(span, size - start), LANES):
                at = start + j
                index, count = t * size + at, LANES if common else size - at
                # The hardware does not foresee the jump from one step's span to the next's.
                ahead = index + size if t + 1 < steps else at + span
                prefetch(x, ahead)
                prefetch(out, ahead)
                current = _current(_input(x, t, at, count), table, shortcut, d, t, at, j)
                if not common and currents.size:
                    store(currents, index, count, current)
                charged = _charge(load(held, j, LANES) if t else splat(d.rest), current, d)
                value = _fire(_trigger(charged, table, d, t, j), d)
                if t + 1 < steps:
                    store(held, j, LANES, _reset(charged, value, d))
                if d.divisor != 1:
                    value = value / d.divisor
                if d.join == k.ADD:
                    value = value + load(shortcut, index, count)
                elif d.join >= k.AND:
                    value = (value if d.join == k.AND else 1 - value) * load(shortcut, index, count)
                store(out, index, count, value)
                if not common and counts.size:
                    store(counts, index, count, value * d.divisor)


@serial
def _forward_part(layer: tuple, outputs: tuple, share: tuple, common: bool) -> None:
    held = aligned_floats(share[0])
    if common:
        _forward_loops(layer, outputs, held, share, np.bool_(True))
    else:
        _forward_loops(layer, outputs, held, share, np.bool_(False))


@threaded
def _forward(
    x: Array,
    table: Array,
    shortcut: Array,
    d: Dynamics,
    out: Array,
    counts: Array,
    currents: Array,
    span: int,
    parts: int,
    common: bool,
) -> None:
    for part in prange(parts):
        _forward_part((x, table, shortcut, d), (out, counts, currents), (span, np.intp(part), parts), common)


@inlined
def _backward_loops(layer: tuple, given: tuple, grads: tuple, held: Array, share: tuple, common: bool) -> None:
    """`held` takes the potential before each step; then ∂/∂potential, and a still input's gradient so far."""
    x, table, shortcut, d = layer
    grad, grad_currents, pull = given
    grad_x, grad_shortcut, table_sums, leak_sums = grads
    size = x.shape[1]
    steps, span, part, parts = share
    d = _commonest(d) if common else d
    carried, total = steps * span, (steps + 1) * span
    for start in starts_of_part(part, parts, size, span):
        length = min(span, size - start)
        for t in range(steps - 1):
            for j in range(0, length, LANES):
                prefetch(x, (t + 1) * size + start + j)
                value = _input(x, t, start + j, LANES if common else size - start - j)
                current = _current(value, table, shortcut, d, t, start + j, j)
                charged = _charge(load(held, t * span + j, LANES) if t else splat(d.rest), current, d)
                fired = _fire(_trigger(charged, table, d, t, j), d)
                store(held, (t + 1) * span + j, LANES, _reset(charged, fired, d))

        for t in range(steps - 1, -1, -1):
            carries = t + 1 < steps and d.firing != k.PASS
            for j in range(0, length, LANES):
                at = start + j
                index, count = t * size + at, LANES if common else size - at
                ahead = index - size if t else (steps - 1) * size + at + span
                prefetch(grad, ahead)
                prefetch(grad_x, ahead)
                value = _input(x, t, at, count)
                potential = load(held, t * span + j, LANES) if t else splat(d.rest)
                current = _current(value, table, shortcut, d, t, at, j)
                charged = _charge(potential, current, d)
                trigger = _trigger(charged, table, d, t, j)
                fired = _fire(trigger, d)

                g = load(grad, index, count) if common or grad.size else splat(0)
                if d.join >= k.AND:
                    spikes, other = fired / d.divisor, load(shortcut, index, count)
                    store(grad_shortcut, index, count, g * (spikes if d.join == k.AND else 1 - spikes))
                    g = g * (other if d.join == k.AND else 0 - other)
                g = g * (1 / d.divisor)
                later = load(held, carried + j, LANES)
                if carries and not d.detach_reset:
                    g = g - later * (splat(d.threshold) if d.soft_reset else charged - d.rest)
                if common or grad.size or not d.detach_reset:
                    g = g * _slope(trigger, d)
                    if d.norm_potential:
                        g = _back_through_table(g, charged, table, table_sums, t, j)
                if not common and pull.size:
                    g = g + _affine(charged, pull, t, j)
                if carries:
                    g = g + (later if d.soft_reset else later * (1 - fired))
                store(held, carried + j, LANES, g * (1 - d.leak))

                if not common and leak_sums.size:
                    by_leak = (d.rest - potential) + (current if d.decay_input else splat(0))
                    store(leak_sums, j, count, load(leak_sums, j, LANES) + g * by_leak)
                if d.decay_input:
                    g = g * d.leak
                if not common and t < len(grad_currents):
                    g = g + load(grad_currents, index, count)
                if d.join == k.CURRENT:
                    store(grad_shortcut, index, count, g)
                if table.size and not d.norm_potential:
                    g = _back_through_table(g, value, table, table_sums, t, j)
                if len(x) < steps:
                    if t + 1 < steps:
                        g = g + load(held, total + j, LANES)
                    store(held, total + j, LANES, g)
                if t < len(x):
                    store(grad_x, index, count, g)


@serial
def _backward_part(layer: tuple, given: tuple, grads: tuple, share: tuple, common: bool) -> None:
    held = aligned_floats((share[0] + 2) * share[1])
    if common:
        _backward_loops(layer, given, grads, held, share, np.bool_(True))
    else:
        _backward_loops(layer, given, grads, held, share, np.bool_(False))


@threaded
def _backward(
    x: Array,
    table: Array,
    shortcut: Array,
    d: Dynamics,
    grad: Array,
    grad_currents: Array,
    pull: Array,
    grad_x: Array,
    grad_shortcut: Array,
    table_sums: Array,
    leak_sums: Array,
    steps: int,
    span: int,
    common: bool,
) -> None:
    parts = len(table_sums)
    for part in prange(parts):
        grads = grad_x, grad_shortcut, table_sums[part], leak_sums[part]
        share = steps, span, np.intp(part), parts
        _backward_part((x, table, shortcut, d), (grad, grad_currents, pull), grads, share, common)


@threaded
def _recharge(x: Array, table: Array, d: Dynamics, charged: Array, out: Array, span: int, parts: int) -> None:
    size = x.shape[1]
    for part in prange(parts):
        for start in starts_of_part(np.intp(part), parts, size, span):
            for j in range(0, min(span, size - start), LANES):
                potential = splat(d.rest)
                if table.size:
                    before = load(charged, start + j, size - start - j)
                    potential = _reset(before, _fire(_affine(before, table, 0, j), d), d)
                store(
                    out, start + j, size - start - j, _charge(potential, _input(x, 0, start + j, size - start - j), d)
                )


def _steps(x: Tensor | None, like: Tensor) -> Tensor:
    """x as [steps, size]. Kernels know an absent tensor by its being empty."""
    return like.new_empty((0, 0)) if x is None or not x.numel() else x.view(len(x), -1)


def _table(table: Tensor | None, span: int) -> Tensor:
    return torch.empty((0, 0, 0), dtype=torch.float32) if table is None else repeat_channels(table, span)


def _layer(
    x: Tensor, table: Tensor | None, leak: Tensor | None, shortcut: Tensor | None, dynamics: Dynamics
) -> tuple[tuple[Tensor, Tensor, Tensor, Dynamics], int, int]:
    """The arguments that every kernel here starts with, the span, and the number of parts."""
    span, parts = split(x.numel() // len(x), 1 if table is None else x.shape[-1])
    dynamics = dynamics if leak is None else dynamics._replace(leak=leak.item())
    return (_steps(x, x), _table(table, span), _steps(shortcut, x), dynamics), span, parts


def _is_common(x: Tensor, dynamics: Dynamics, *unused: Tensor | None) -> bool:
    whole_vectors = x.numel() // len(x) % LANES == 0
    return (
        whole_vectors
        and dynamics == _commonest.py_func(dynamics)
        and not any(t is not None and t.numel() for t in unused)
    )


def fire_forward(
    x: Tensor,
    table: Tensor | None,
    leak: Tensor | None,
    shortcut: Tensor | None,
    dynamics: Dynamics,
    out: Tensor,
    counts: Tensor,
    currents: Tensor,
) -> None:
    layer, span, parts = _layer(x, table, leak, shortcut, dynamics)
    common = _is_common(x, dynamics, counts, currents)
    launch(_forward, *layer, _steps(out, x), counts.view(-1), currents.view(-1), span, parts, common)


def fire_backward(
    x: Tensor,
    table: Tensor | None,
    leak: Tensor | None,
    shortcut: Tensor | None,
    dynamics: Dynamics,
    steps: int,
    given: tuple[Tensor | None, Tensor | None, Tensor | None],
    grads: tuple[Tensor, Tensor, Tensor, Tensor],
) -> None:
    grad, grad_currents, pull = given
    grad_x, grad_table, grad_leak, grad_shortcut = grads
    layer, span, parts = _layer(x, table, leak, shortcut, dynamics)
    table_sums = grad_table.new_zeros((parts, *layer[1].shape))
    leak_sums = grad_table.new_zeros((parts, 0 if leak is None else span))
    inputs = _steps(grad, x), _steps(grad_currents, x), _table(pull, span)
    common = grad is not None and _is_common(x, dynamics, leak, grad_currents, pull)
    outputs = grad_x.view(-1), grad_shortcut.view(-1), table_sums, leak_sums
    launch(_backward, *layer, *inputs, *outputs, steps, span, common)
    if table is not None:
        grad_table.copy_(sum_parts(table_sums, x.shape[-1]))
    if leak is not None:
        grad_leak.copy_(leak_sums.sum())


def recharge(
    x: Tensor, table: Tensor | None, leak: Tensor | None, dynamics: Dynamics, charged: Tensor | None, out: Tensor
) -> None:
    (x, table, _, dynamics), span, parts = _layer(x, table, leak, None, dynamics)
    launch(_recharge, x, table, dynamics, _steps(charged, out), out.view(-1), span, parts)
