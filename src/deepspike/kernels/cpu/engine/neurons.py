"""One step of a tile's neurons, from its sums to the spikes as bytes. An empty array stands for something absent."""

import numpy as np

from deepspike.kernels import dynamics as k
from deepspike.kernels.cpu.launch import inlined
from deepspike.kernels.cpu.neuron import charge, fire, reset
from deepspike.kernels.cpu.simd import LANES, load, multiply_add, prefetch, store
from deepspike.kernels.dynamics import Dynamics

Array = np.ndarray

_PIXELS_AHEAD = 24


@inlined
def _of_step(x: Array, t: int, size: int) -> int:
    """Where step `t` starts in an array that holds either every step or one for all."""
    return t * size if len(x) > size else 0


@inlined
def _respond(layer: tuple, outputs: tuple, scratch: tuple, place: tuple, d: Dynamics, plain: bool) -> None:
    """One step of the neurons. A `plain` layer has whole vectors, and nothing on its currents but one table."""
    table, thresholds, added_bytes, added_floats, joined = layer
    currents, spikes = outputs
    sums, potentials = scratch
    t, size, first, pixels, column, used, width, channels, remembers = place
    row = min(t, table.shape[1] - 1) * table.shape[2] + column
    limit = min(t, thresholds.shape[1] - 1) * table.shape[2] + column
    byte_step, float_step, join_step = (
        _of_step(added_bytes, t, size),
        _of_step(added_floats, t, size),
        _of_step(joined, t, size),
    )
    for pixel in range(pixels):
        for j in range(0, used, LANES):
            at, here, count = (first + pixel) * channels + column + j, pixel * width + j, LANES if plain else used - j
            value = multiply_add(
                load(sums, here, LANES), load(table, row + j, LANES), load(table, table.size // 3 + row + j, LANES)
            )
            if not plain:
                if len(added_bytes):
                    gain = load(table, table.size // 3 * 2 + row + j, LANES)
                    value = multiply_add(load(added_bytes, byte_step + at, count), gain, value)
                if len(added_floats):
                    prefetch(added_floats, float_step + at + _PIXELS_AHEAD * channels)
                    value = value + load(added_floats, float_step + at, count)
                if len(currents):
                    prefetch(currents, t * size + at + _PIXELS_AHEAD * channels)
                    store(currents, t * size + at, count, value)
            if d.firing == k.PASS:
                continue
            if remembers:
                value = charge(load(potentials, here, LANES), value, d)
            trigger = value
            if not plain and thresholds.size:
                trigger = value * load(thresholds, limit + j, LANES) + load(
                    thresholds, thresholds.size // 2 + limit + j, LANES
                )
            fired = fire(trigger, d)
            if remembers:
                store(potentials, here, LANES, reset(value, fired, d))
            if len(joined):
                other = load(joined, join_step + at, count)
                fired = fired + other if d.join == k.ADD else (fired if d.join == k.AND else 1 - fired) * other
            store(spikes, t * size + at, count, fired)


@inlined
def _with_firing(d: Dynamics, firing: int, soft_reset: int) -> Dynamics:
    return Dynamics(firing, d.leak, d.decay_input, d.threshold, d.rest, soft_reset, 1, 0, 0.0, d.levels, 1, d.join, 0)


@inlined
def step_neurons(layer: tuple, outputs: tuple, scratch: tuple, place: tuple, d: Dynamics) -> None:
    """The commonest layers get copies of the loops in which their switches are constants."""
    extras = layer[1].size + len(layer[2]) + len(layer[3]) + len(outputs[0]) + place[5] % LANES
    counts = d.firing == k.COUNT_EVEN and not place[8]
    if not extras and d.firing == k.SPIKE and not d.soft_reset and place[8]:
        _respond(layer, outputs, scratch, (*place[:8], True), _with_firing(d, k.SPIKE, 0), True)
    elif not extras and counts:
        _respond(layer, outputs, scratch, (*place[:8], False), _with_firing(d, k.COUNT_EVEN, 1), True)
    elif d.firing == k.PASS:
        _respond(layer, outputs, scratch, (*place[:8], False), _with_firing(d, k.PASS, 1), False)
    elif counts:
        _respond(layer, outputs, scratch, (*place[:8], False), _with_firing(d, k.COUNT_EVEN, 1), False)
    else:
        _respond(layer, outputs, scratch, place, d, False)
