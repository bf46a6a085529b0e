"""Norm, neuron and join on the GPU. A tile runs through all its steps with its potentials in registers."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspike.kernels import dynamics as k
from deepspike.kernels.dynamics import Dynamics
from deepspike.kernels.gpu.launch import FLAT, Tiling, add_to_row, launch, read, set_row, table_row, tile_offsets, write
from deepspike.kernels.gpu.moments import add_deviation, leave_part, no_sums

PASS, SPIKE, COUNT_EVEN, COUNT_UP = map(tl.constexpr, (k.PASS, k.SPIKE, k.COUNT_EVEN, k.COUNT_UP))
ATAN, SIGMOID, RECTANGULAR = map(tl.constexpr, (k.ATAN, k.SIGMOID, k.RECTANGULAR))
CURRENT, ADD, AND, IAND = map(tl.constexpr, (k.CURRENT, k.ADD, k.AND, k.IAND))
OPEN = tl.constexpr(k.OPEN)
HALF_PI = tl.constexpr(math.pi / 2)
# Floats this large have no fraction, so adding and subtracting it rounds to even.
NO_FRACTION = tl.constexpr(float(2**23))

_STEP_COUNTS = ["steps", "x_steps", "table_rows", "current_steps"]


@triton.jit
def _affine(value, table, t, rows, CHANNELS, COLUMNS: tl.constexpr):
    row = tl.minimum(t, rows - 1)
    return value * table_row(table, row, CHANNELS, COLUMNS) + table_row(table, rows + row, CHANNELS, COLUMNS)


@triton.jit
def _leak(leak, D: tl.constexpr):
    if leak is not None:
        rate = tl.load(leak)
    else:
        rate = tl.full((), D.leak, tl.float32)
    return rate


@triton.jit
def _charge(potential, current, rate, D: tl.constexpr):
    if D.decay_input:
        current = rate * current
    if D.firing != PASS:
        current = (potential - rate * (potential - D.rest)) + current
    return current


@triton.jit
def _fire(trigger, D: tl.constexpr):
    if D.firing == PASS:
        fired = trigger
    else:
        if D.firing == SPIKE:
            fired = (trigger >= D.threshold).to(tl.float32)
        else:
            clipped = tl.minimum(tl.maximum(trigger, 0.0), 1.0 * D.levels)
            if D.firing == COUNT_EVEN:
                fired = (clipped + NO_FRACTION) - NO_FRACTION
            else:
                fired = tl.floor(clipped + 0.5)
        fired += trigger - trigger  # NaN unless the potential is finite
    return fired


@triton.jit
def _reset(charged, fired, D: tl.constexpr):
    if D.soft_reset:
        potential = charged - D.threshold * fired
    else:
        potential = charged * (1 - fired) + D.rest * fired
    return potential


@triton.jit
def _divide(fired, D: tl.constexpr):
    if D.divisor & (D.divisor - 1) == 0:  # the reciprocal is exact
        fired *= 1.0 / D.divisor
    else:
        fired = tl.div_rn(fired, tl.full(fired.shape, D.divisor, tl.float32))
    return fired


@triton.jit
def _times_slope(g, trigger, D: tl.constexpr):
    """`g` times the derivative of `_fire`, or its surrogate."""
    distance = tl.abs(trigger - D.threshold)
    if D.firing == COUNT_EVEN:
        g *= ((trigger >= 0) & (trigger <= D.levels)).to(tl.float32)
    elif D.firing == COUNT_UP:
        g *= ((trigger > 0) & (trigger < D.levels)).to(tl.float32)
    elif D.firing == SPIKE:
        if D.surrogate == ATAN:
            scaled = distance * (HALF_PI * D.alpha)
            g *= (0.5 * D.alpha) / (1 + scaled * scaled)
        elif D.surrogate == SIGMOID:
            tail = tl.exp(-distance * D.alpha)
            g *= D.alpha * tail / ((1 + tail) * (1 + tail))
        elif D.surrogate == RECTANGULAR:
            g *= D.alpha * (distance < 0.5 / D.alpha).to(tl.float32)
        else:
            g *= D.alpha * tl.maximum(1 - D.alpha * distance, 0.0)
    return g


@triton.jit
def _step(
    potential, x, table, shortcut, rate, t, x_steps, table_rows, size, offsets, mask,
    D: tl.constexpr, CHANNELS, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Step `t` up to firing: the input, the current, H, what the firing rule sees, and what it gives."""
    value = read(x, tl.minimum(t, x_steps - 1), size, offsets, mask)
    current = value
    if table is not None and not D.norm_potential:
        current = _affine(value, table, t, table_rows, CHANNELS, COLUMNS)
    if D.join == CURRENT and shortcut is not None:
        current += read(shortcut, t, size, offsets, mask)
    charged = _charge(potential, current, rate, D)
    trigger = charged
    if D.norm_potential:
        trigger = _affine(charged, table, t, table_rows, CHANNELS, COLUMNS)
    return value, current, charged, trigger, _fire(trigger, D)


@triton.jit(do_not_specialize=_STEP_COUNTS[:3])
def _forward(
    x, table, leak, shortcut, out, counts, currents, size, steps, x_steps, table_rows,
    D: tl.constexpr, GATES: tl.constexpr, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    offsets, mask = tile_offsets(tl.program_id(0), size, CHANNELS, ROWS, COLUMNS)
    rate = _leak(leak, D)
    potential = tl.full((ROWS, COLUMNS), D.rest, tl.float32)
    for t in range(steps):
        _, current, charged, _, fired = _step(
            potential, x, table, shortcut, rate, t, x_steps, table_rows, size, offsets, mask, D, CHANNELS, COLUMNS
        )
        potential = _reset(charged, fired, D)
        value = _divide(fired, D)
        if D.join == ADD:
            value += read(shortcut, t, size, offsets, mask)
        elif D.join == AND:
            value *= read(shortcut, t, size, offsets, mask)
        elif D.join == IAND:
            value = (1 - value) * read(shortcut, t, size, offsets, mask)
        write(out, t, size, offsets, mask, value)
        if counts is not None:
            whole = value * D.divisor
            if GATES:
                whole += _times_slope(1.0 * OPEN, charged, D)
            write(counts, t, size, offsets, mask, whole)
        if currents is not None:
            write(currents, t, size, offsets, mask, current)


@triton.jit(do_not_specialize=[*_STEP_COUNTS, "tiles"])
def _backward(
    x, table, leak, shortcut, grad, grad_currents, pull, gates, grad_x, grad_shortcut, table_sums, leak_sums, held,
    size, tiles, steps, x_steps, table_rows, current_steps,
    D: tl.constexpr, PER_STEP: tl.constexpr, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`held` [programs, steps, ROWS, COLUMNS] takes the potential before each step. A program uses its slice
    again for every tile, so that it stays in cache."""
    RECURS: tl.constexpr = D.firing != PASS and gates is None
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    slot = (program * steps * ROWS + tl.arange(0, ROWS)[:, None]) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first_sum = tl.program_id(0) * 2 * table_rows
    rate = _leak(leak, D)
    zero = tl.zeros((ROWS, COLUMNS), tl.float32)
    by_scale, by_shift, by_leak = zero, zero, zero
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        offsets, mask = tile_offsets(tile, size, CHANNELS, ROWS, COLUMNS)
        potential = zero + D.rest
        if RECURS:
            for early in range(steps - 1):
                write(held, early, ROWS * COLUMNS, slot, mask & (early > 0), potential)
                outcome = _step(
                    potential, x, table, shortcut, rate, early, x_steps, table_rows, size, offsets, mask,
                    D, CHANNELS, COLUMNS,
                )  # fmt: skip
                potential = _reset(outcome[2], outcome[4], D)
            tl.debug_barrier()

        later, total = zero, zero
        for back in range(steps):
            t = steps - 1 - back
            if RECURS:
                if back > 0:
                    potential = tl.where(t > 0, read(held, t, ROWS * COLUMNS, slot, mask & (t > 0)), D.rest)
            value, current, charged, trigger, fired = _step(
                potential, x, table, shortcut, rate, t, x_steps, table_rows, size, offsets, mask, D, CHANNELS, COLUMNS
            )
            g = zero
            if grad is not None:
                g = read(grad, t, size, offsets, mask)
            if D.join == AND:
                write(grad_shortcut, t, size, offsets, mask, g * _divide(fired, D))
                g *= read(shortcut, t, size, offsets, mask)
            elif D.join == IAND:
                write(grad_shortcut, t, size, offsets, mask, g * (1 - _divide(fired, D)))
                g *= -read(shortcut, t, size, offsets, mask)
            g *= 1.0 / D.divisor
            if not D.detach_reset:
                if D.soft_reset:
                    g -= later * D.threshold
                else:
                    g -= later * (charged - D.rest)
            if gates is None:
                g = _times_slope(g, trigger, D)
            else:
                g *= (read(gates, t, size, offsets, mask) >= OPEN).to(tl.float32)

            grad_normed, normed = g, charged
            if D.norm_potential:
                g *= table_row(table, tl.minimum(t, table_rows - 1), CHANNELS, COLUMNS)
            if pull is not None:
                g += tl.where(mask, _affine(charged, pull, t, steps, CHANNELS, COLUMNS), 0.0)
            if RECURS:
                if D.soft_reset:
                    g += later
                else:
                    g += later * (1 - fired)
                later = g * (1 - rate)
            if leak is not None:
                by_leak += g * (D.rest - potential + D.decay_input * current)
            if D.decay_input:
                g *= rate
            if grad_currents is not None:
                if t < current_steps:
                    g += read(grad_currents, t, size, offsets, mask)
            if D.join == CURRENT:
                write(grad_shortcut, t, size, offsets, mask, g)

            if table is not None:
                if not D.norm_potential:
                    grad_normed, normed = g, value
                    g *= table_row(table, tl.minimum(t, table_rows - 1), CHANNELS, COLUMNS)
                if PER_STEP:
                    if table_sums is not None:
                        add_to_row(table_sums, first_sum + t, grad_normed * normed, CHANNELS, COLUMNS)
                        add_to_row(table_sums, first_sum + table_rows + t, grad_normed, CHANNELS, COLUMNS)
                else:
                    by_scale += grad_normed * normed
                    by_shift += grad_normed
            # A still input has one step, which takes the sum.
            total += g
            if t < x_steps:
                write(grad_x, t, size, offsets, mask, total)
                total = zero
        if RECURS:
            tl.debug_barrier()

    if table_sums is not None and not PER_STEP:
        set_row(table_sums, first_sum, by_scale, CHANNELS, COLUMNS)
        set_row(table_sums, first_sum + 1, by_shift, CHANNELS, COLUMNS)
    if leak is not None:
        tl.store(leak_sums + program, tl.sum(by_leak))


@triton.jit(do_not_specialize=["tiles", "step", "row", "table_rows"])
def _recharge(
    x, table, leak, charged, out, parts, size, tiles, step, row, table_rows,
    D: tl.constexpr, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rate, sums = _leak(leak, D), no_sums(ROWS, COLUMNS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        offsets, mask = tile_offsets(tile, size, CHANNELS, ROWS, COLUMNS)
        potential = tl.full((ROWS, COLUMNS), D.rest, tl.float32)
        if table is not None:
            before = read(charged, 0, size, offsets, mask)
            potential = _reset(before, _fire(_affine(before, table, row, table_rows, CHANNELS, COLUMNS), D), D)
        after = _charge(potential, read(x, step, size, offsets, mask), rate, D)
        write(out, 0, size, offsets, mask, after)
        sums = add_deviation(sums, after, mask, tile == tl.program_id(0))
    leave_part(parts, sums, CHANNELS, COLUMNS)


@triton.jit
def _expand(
    counts, out, size, MODULUS: tl.constexpr, D: tl.constexpr, CHANNELS, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    offsets, mask = tile_offsets(tl.program_id(0), size, CHANNELS, ROWS, COLUMNS)
    value = read(counts, 0, size, offsets, mask)
    write(out, 0, size, offsets, mask, _divide(tl.where(value >= MODULUS, value - MODULUS, value), D))


def _layout(x: Tensor, table: Tensor | None) -> tuple[Tiling, int, int]:
    """The tiling, the elements in a step, and the rows of the table."""
    size = x.numel() // x.shape[0]
    return (Tiling.of(FLAT), size, 0) if table is None else (Tiling.of(x.shape[-1]), size, table.shape[1])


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
    tiling, size, rows = _layout(x, table)
    tensors = x, table, leak, shortcut, out, counts, currents
    launch(_forward, tiling.grid(size), tiling, *tensors, size, out.shape[0], x.shape[0], rows, D=dynamics, GATES=gates)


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
    grad_x, grad_table, grad_leak, grad_shortcut = grads
    tiling, size, rows = _layout(x, table)
    grid = tiling.resident_grid(size, x.device)
    table_sums = leak_sums = None
    if table is not None and grad_table is not None:
        table_sums = (table.new_zeros if rows > 1 else table.new_empty)((grid[0], *table.shape))
    if leak is not None:
        leak_sums = leak.new_empty(grid)
    held = x.new_empty((*grid, steps, tiling.ROWS, tiling.COLUMNS), dtype=torch.float32)
    tensors = x, table, leak, shortcut, *given, gates, grad_x, grad_shortcut, table_sums, leak_sums, held
    counts = size, tiling.grid(size)[0], steps, x.shape[0], rows, 0 if given[1] is None else len(given[1])
    launch(_backward, grid, tiling, *tensors, *counts, D=dynamics, PER_STEP=rows > 1)
    if table_sums is not None:
        torch.sum(table_sums, 0, out=grad_table)
    if leak_sums is not None:
        torch.sum(leak_sums, (0, 1), out=grad_leak)


def recharge(
    x: Tensor,
    table: Tensor | None,
    leak: Tensor | None,
    dynamics: Dynamics,
    charged: Tensor | None,
    out: Tensor,
    step: int = 0,
    row: int = 0,
) -> Tensor:
    """Reads one `step` of x and `row` of the table. Gives the parts of the moments of `out`, which may be `charged`."""
    tiling, size = Tiling.of(x.shape[-1]), out.numel()
    grid = tiling.resident_grid(size, x.device)
    parts = out.new_empty((1, grid[0], 3, tiling.CHANNELS))
    counts = size, tiling.grid(size)[0], step, row, 0 if table is None else table.shape[1]
    launch(_recharge, grid, tiling, x, table, leak, charged, out, parts, *counts, D=dynamics._replace(join=k.NO_JOIN))
    return parts


def expand(counts: Tensor, modulus: int, divisor: int, out: Tensor) -> None:
    tiling, size = Tiling.of(FLAT), out.numel()
    launch(_expand, tiling.grid(size), tiling, counts, out, size, MODULUS=modulus, D=Dynamics(divisor=divisor))
