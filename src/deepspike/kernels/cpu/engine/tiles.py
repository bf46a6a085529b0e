"""The fused kernel. A tile of pixels and a block of outputs run through all the steps: sums, neuron, join.

An empty array stands for something that the layer does not have.
"""

from typing import Any, Final, NamedTuple

import numpy as np
from numba import prange

from deepspike.kernels import dynamics as k
from deepspike.kernels.cpu.address_events import add_windows, locate
from deepspike.kernels.cpu.engine.neurons import step_neurons
from deepspike.kernels.cpu.engine.sums import SLACK, dense, dense_by_chunks, depthwise, stacked_events
from deepspike.kernels.cpu.launch import aligned_floats, inlined, serial, threaded
from deepspike.kernels.cpu.simd import LANES, load, splat, store, where
from deepspike.kernels.dynamics import Dynamics

Array = np.ndarray

# How the sums are made.
DENSE: Final = 0
DENSE_BYTES: Final = 1
EVENTS: Final = 2
DEPTHWISE: Final = 3
GIVEN: Final = 4
HEADS: Final = 5
"""Dense, but each head of each image has its own weights and its own run of the source's channels."""
STACKED_EVENTS: Final = 6


class Plan(NamedTuple):
    """A call's sizes. The source is [`source_steps`, images, `height`, `width`, `channels`], with its padding."""

    method: int
    steps: int
    source_steps: int
    images: int
    height: int
    width: int
    channels: int
    tall: int
    wide: int
    pooled: int
    """How many pixels' sums compete for each neuron."""
    outputs: int
    tile: int
    blocks_outermost: int
    block: int
    """The outputs in a block."""


@inlined
def _copy(source: Array, source_at: tuple, target: Array, target_at: tuple, pixels: int, used: int) -> None:
    """Copy a block of channels. Each place is where it starts, and how far apart its pixels are."""
    for pixel in range(pixels):
        for j in range(0, used, LANES):
            value = load(source, source_at[0] + pixel * source_at[1] + j, used - j)
            store(target, target_at[0] + pixel * target_at[1] + j, used - j, value)


@inlined
def _keep_largest(sums: Array, pixels: int, pooled: int, width: int) -> None:
    """Max-pool each run of `pooled` pixels, in place."""
    for pixel in range(pixels):
        for j in range(0, width, LANES):
            best = load(sums, pixel * pooled * width + j, LANES)
            for rival in range(pixel * pooled + 1, (pixel + 1) * pooled):
                value = load(sums, rival * width + j, LANES)
                best = where(value > best, value, best)
            store(sums, pixel * width + j, LANES, best)


@serial
def _run_part(sources: tuple, layer: tuple, outputs: tuple, states: tuple, numbers: tuple, share: tuple) -> None:
    source_bytes, source_floats, corners, chunks, rows = sources
    sizes, constants = numbers
    before, after = states
    method, steps, source_steps, images, height, width, channels, tall, wide, pooled, total = sizes[:11]
    tile, blocks_outermost, span = sizes[11:]
    firing, leak, decay_input, threshold, rest, soft_reset, levels, join = constants
    d = Dynamics(
        int(firing), leak, int(decay_input), threshold, rest, int(soft_reset), 1, 0, 0.0, int(levels), 1, int(join), 0
    )
    remembers = d.firing == k.SPIKE or (d.firing != k.PASS and d.leak < 1)
    blocks, block_width = (total + span - 1) // span, rows.shape[2]
    all_pixels, step_size = images * (len(corners) - 1) // pooled, images * height * width * channels
    tiles = (all_pixels + tile - 1) // tile
    sums, potentials = aligned_floats((tile * pooled + SLACK) * block_width), aligned_floats(tile * block_width)
    offsets, spare = np.zeros(tile * pooled + SLACK, np.intp), aligned_floats(0)
    places, in_turn = np.empty_like(offsets), np.empty(0, np.intp)
    (part, parts), zero = share, np.intp(0)
    for task in range(blocks * tiles * part // parts, blocks * tiles * (part + 1) // parts):
        block, index = divmod(task, tiles) if blocks_outermost else (task % blocks, task // blocks)
        first, column = index * tile, block * span
        pixels, used = min(tile, all_pixels - first), min(span, total - column)
        summed = pixels * pooled
        locate(offsets, corners, first * pooled, summed)
        low, high, run, pitch = offsets[0], offsets.max(), wide * channels, width * channels
        reached = high - low + (tall - 1) * pitch + run  # how much of the source the tile reads
        room = reached + LANES if method == DENSE and len(source_bytes) else 0
        if method == STACKED_EVENTS:
            room = (reached // channels + 2 * width) * block_width
            for pixel in range(summed):
                places[pixel] = (offsets[pixel] - low) // channels
            if len(in_turn) * channels < reached:
                in_turn = np.arange(0, reached, channels)
        if len(spare) < room:
            spare = aligned_floats(room)
        in_layer, in_tile = (first * total + column, total), (zero, block_width)
        if len(before):
            _copy(before, in_layer, potentials, in_tile, pixels, used)
        elif remembers:
            for j in range(0, pixels * block_width, LANES):
                store(potentials, j, LANES, splat(d.rest))
        for t in range(steps):
            origin, box = t * step_size, (tall, wide, channels, pitch)
            if t >= source_steps:
                pass  # a still image's sums stand
            elif method == EVENTS:
                for j in range(0, summed * block_width, LANES):
                    store(sums, j, LANES, splat(0))
                add_windows(sums, source_bytes, offsets, rows[block], chunks, (summed, origin))
            elif method == STACKED_EVENTS:
                senders = origin + low, (high - low) // channels + 2 * width + 1, width
                stacked_events(sums, source_bytes, places[:summed], rows[block], chunks, (spare, in_turn), senders)
            elif method == GIVEN:
                _copy(source_floats, (origin + in_layer[0], total), sums, in_tile, pixels, used)
            elif method == DEPTHWISE and len(source_bytes):
                depthwise(sums, source_bytes, offsets, rows[block], (pixels, origin + column, used), box)
            elif method == DEPTHWISE:
                depthwise(sums, source_floats, offsets, rows[block], (pixels, origin + column, used), box)
            elif method == HEADS:
                head, narrow = rows[(t * images + index) * blocks + block], rows.shape[1]
                place_of_head = summed, origin + block * narrow, zero, narrow
                dense(sums, source_floats, offsets, head, place_of_head, (tall, narrow, pitch), np.bool_(False))
            elif method == DENSE_BYTES:
                dense(
                    sums,
                    source_floats,
                    offsets,
                    rows[block],
                    (summed, origin, zero, run),
                    (tall, run, pitch),
                    np.bool_(True),
                )
            elif len(source_bytes):  # widening them here keeps the floats in the cache
                for j in range(0, reached, LANES):
                    store(spare, j, LANES, load(source_bytes, origin + low + j, reached - j))
                dense_by_chunks(sums, spare, offsets, rows[block], chunks, (summed, -low, tall, pitch))
            else:
                dense_by_chunks(sums, source_floats, offsets, rows[block], chunks, (summed, origin, tall, pitch))
            if pooled > 1 and t < source_steps:
                _keep_largest(sums, pixels, pooled, block_width)
            place = t, all_pixels * total, first, pixels, column, used, block_width, total, remembers
            step_neurons(layer, outputs, (sums, potentials), place, d)
        if len(after):
            _copy(potentials, in_tile, after, in_layer, pixels, used)


@threaded
def run_tiles(
    source_bytes: Array,
    source_floats: Array,
    corners: Array,
    chunks: Array,
    rows: Array,
    table: Array,
    thresholds: Array,
    added_bytes: Array,
    added_floats: Array,
    joined: Array,
    currents: Array,
    spikes: Array,
    before: Array,
    after: Array,
    sizes: Array,
    constants: Array,
    parts: int,
) -> None:
    for part in prange(parts):
        sources: Any = source_bytes, source_floats, corners, chunks, rows
        layer = table, thresholds, added_bytes, added_floats, joined
        _run_part(sources, layer, (currents, spikes), (before, after), (sizes, constants), (np.intp(part), parts))
