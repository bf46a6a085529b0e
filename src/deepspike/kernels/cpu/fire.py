"""Norm, neuron and join on the CPU. A span runs through all its steps while its potentials stay in cache.

The switches in `Dynamics` are tested at run time. They never change within a call, so they cost little
beside the memory traffic, and one compilation per dtype serves every neuron.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from deepspike.kernels import dynamics as k
from deepspike.kernels.cpu.launch import (
    inlined,
    launch,
    repeat_channels,
    serial,
    split,
    starts_of_part,
    sum_parts,
    threaded,
)
from deepspike.kernels.cpu.simd import LANES, absolute, floor, load, round_even, splat, store, where
from deepspike.kernels.dynamics import Dynamics

Vector = Any
Array = np.ndarray


@inlined
def _current(x: Array, table: Array, shortcut: Array, d: Dynamics, t: int, at: int, j: int) -> Vector:
    """The neuron's input at step `t` and element `at`, which is `j` into its span."""
    size = x.shape[1]
    current = load(x, min(t, x.shape[0] - 1) * size + at, size - at)
    if table.size:
        _, rows, span = table.shape
        row = min(t, rows - 1) * span + j
        current = current * load(table, row, LANES) + load(table, rows * span + row, LANES)
    if d.join == k.CURRENT:
        current = current + load(shortcut, t * size + at, size - at)
    return current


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


@serial
def _forward_span(
    x: Array, table: Array, shortcut: Array, d: Dynamics, out: Array, counts: Array, start: int, held: Array
) -> None:
    steps, size = out.shape
    for t in range(steps):
        for j in range(0, min(len(held), size - start), LANES):
            at = start + j
            index, count = t * size + at, size - at
            potential = load(held, j, LANES) if t else splat(d.rest)
            charged = _charge(potential, _current(x, table, shortcut, d, t, at, j), d)
            value = _fire(charged, d)
            store(held, j, LANES, _reset(charged, value, d))
            if d.divisor != 1:
                value = value / d.divisor
            if d.join >= k.ADD:
                other = load(shortcut, index, count)
                value = (
                    value + other if d.join == k.ADD else (value if d.join == k.AND else 1 - value) * other
                )
            store(out, index, count, value)
            if counts.size:
                store(counts, index, count, value * d.divisor)


@threaded
def _forward(
    x: Array, table: Array, shortcut: Array, d: Dynamics, out: Array, counts: Array, span: int, parts: int
) -> None:
    for part in prange(parts):
        held = np.empty(span, np.float32)
        for start in starts_of_part(np.intp(part), parts, x.shape[1], span):
            _forward_span(x, table, shortcut, d, out, counts, start, held)


@serial
def _backward_span(
    x: Array,
    table: Array,
    shortcut: Array,
    d: Dynamics,
    grad: Array,
    grad_x: Array,
    grad_shortcut: Array,
    table_sums: Array,
    leak_sums: Array,
    start: int,
    held: Array,
) -> None:
    """`held` [2·steps + 2, span] takes H and ∂H/∂leak of each step, then two values carried over steps."""
    steps, size = grad.shape
    span, rows = held.shape[1], table.shape[1]
    by_leak, carried, total = steps * span, 2 * steps * span, (2 * steps + 1) * span
    length = min(span, size - start)
    for t in range(steps):
        for j in range(0, length, LANES):
            potential = load(held, carried + j, LANES) if t else splat(d.rest)
            current = _current(x, table, shortcut, d, t, start + j, j)
            charged = _charge(potential, current, d)
            store(held, t * span + j, LANES, charged)
            if t + 1 < steps:
                store(held, carried + j, LANES, _reset(charged, _fire(charged, d), d))
            if leak_sums.size:
                drift = d.rest - potential
                store(held, by_leak + t * span + j, LANES, drift + current if d.decay_input else drift)

    for t in range(steps - 1, -1, -1):
        x_row = min(t, x.shape[0] - 1) * size
        for j in range(0, length, LANES):
            at = start + j
            index, count = t * size + at, size - at
            charged = load(held, t * span + j, LANES)
            fired, slope = _fire(charged, d), _slope(charged, d)
            g = load(grad, index, count)
            if d.join >= k.AND:
                value, other = fired / d.divisor, load(shortcut, index, count)
                store(grad_shortcut, index, count, g * (value if d.join == k.AND else 1 - value))
                g = g * (other if d.join == k.AND else 0 - other)
            g = g * (1 / d.divisor) * slope
            if d.firing != k.PASS:
                if t + 1 < steps:
                    through_reset = splat(1) if d.soft_reset else 1 - fired
                    if not d.detach_reset:
                        drop = splat(d.threshold) if d.soft_reset else charged - d.rest
                        through_reset = through_reset - drop * slope
                    g = g + load(held, carried + j, LANES) * through_reset
                store(held, carried + j, LANES, g * (1 - d.leak))
            if leak_sums.size:
                term = g * load(held, by_leak + t * span + j, LANES)
                store(leak_sums, j, LANES, load(leak_sums, j, LANES) + term)
            if d.decay_input:
                g = g * d.leak
            if d.join == k.CURRENT:
                store(grad_shortcut, index, count, g)
            if table.size:
                scale = min(t, rows - 1) * span + j
                shift = rows * span + scale
                store(
                    table_sums, scale, LANES, load(table_sums, scale, LANES) + g * load(x, x_row + at, count)
                )
                store(table_sums, shift, LANES, load(table_sums, shift, LANES) + g)
                g = g * load(table, scale, LANES)
            if x.shape[0] < steps:
                if t + 1 < steps:
                    g = g + load(held, total + j, LANES)
                store(held, total + j, LANES, g)
            store(grad_x, x_row + at, count, g)


@threaded
def _backward(
    x: Array,
    table: Array,
    shortcut: Array,
    d: Dynamics,
    grad: Array,
    grad_x: Array,
    grad_shortcut: Array,
    table_sums: Array,
    leak_sums: Array,
    span: int,
) -> None:
    parts = len(table_sums)
    for part in prange(parts):
        held = np.empty((2 * len(grad) + 2, span), np.float32)
        sums = table_sums[part], leak_sums[part]
        for start in starts_of_part(np.intp(part), parts, x.shape[1], span):
            _backward_span(x, table, shortcut, d, grad, grad_x, grad_shortcut, sums[0], sums[1], start, held)


def _inputs(
    x: Tensor, table: Tensor | None, leak: Tensor | None, shortcut: Tensor | None, dynamics: Dynamics
) -> tuple[tuple[Tensor, Tensor, Tensor, Dynamics], int, int]:
    """The arguments that both directions start with, an absent one as an empty array; the span; the parts."""
    span, parts = split(x.numel() // len(x), 1 if table is None else x.shape[-1])
    inputs = (
        x.view(len(x), -1),
        x.new_empty((0, 0, 0), dtype=torch.float32) if table is None else repeat_channels(table, span),
        (x.new_empty(0) if shortcut is None else shortcut).view(-1),
        dynamics if leak is None else dynamics._replace(leak=leak.item()),
    )
    return inputs, span, parts


def fire_forward(
    x: Tensor,
    table: Tensor | None,
    leak: Tensor | None,
    shortcut: Tensor | None,
    dynamics: Dynamics,
    out: Tensor,
    counts: Tensor,
) -> None:
    inputs, span, parts = _inputs(x, table, leak, shortcut, dynamics)
    launch(_forward, *inputs, out.view(len(out), -1), counts.view(-1), span, parts)


def fire_backward(
    x: Tensor,
    table: Tensor | None,
    leak: Tensor | None,
    shortcut: Tensor | None,
    dynamics: Dynamics,
    grad: Tensor,
    grad_x: Tensor,
    grad_table: Tensor,
    grad_leak: Tensor,
    grad_shortcut: Tensor,
) -> None:
    inputs, span, parts = _inputs(x, table, leak, shortcut, dynamics)
    table_sums = grad_table.new_zeros((parts, *inputs[1].shape))
    leak_sums = grad_table.new_zeros((parts, 0 if leak is None else span))
    grads = grad.view(len(grad), -1), grad_x.view(-1), grad_shortcut.view(-1)
    launch(_backward, *inputs, *grads, table_sums, leak_sums, span)
    if table is not None:
        grad_table.copy_(sum_parts(table_sums, x.shape[-1]))
    if leak is not None:
        grad_leak.copy_(leak_sums.sum())
