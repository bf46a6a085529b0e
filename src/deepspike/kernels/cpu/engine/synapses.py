"""Calling the fused kernel: packing weights, and choosing between dense and event-driven sums.

A small layer takes microseconds, so this works on NumPy's arrays, whose views are far cheaper than PyTorch's.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepspike.kernels.cpu.address_events import (
    CACHED_WEIGHT_BYTES,
    CHUNK,
    STACKED_WIDTHS,
    Reach,
    Table,
    Window,
    density_of,
    event_cost,
)
from deepspike.kernels.cpu.engine import tiles
from deepspike.kernels.cpu.engine.attention import memories
from deepspike.kernels.cpu.engine.maps import padded
from deepspike.kernels.cpu.engine.sums import SLACK
from deepspike.kernels.cpu.launch import run
from deepspike.kernels.cpu.simd import LANES
from deepspike.kernels.dynamics import PASS, Dynamics
from deepspike.kernels.memory import empty_array

Array = np.ndarray

_GROUP = 24  # a multiple of each number of pixels that the dense loops take at once
# A longer tile uses each chunk of weights more often while it is in the cache, and spends less on its halo.
_TILE_FLOATS = {tiles.DENSE: 24576, tiles.EVENTS: 49152, tiles.STACKED_EVENTS: 49152}

_NO_BYTES, _NO_FLOATS = (np.empty(0, dtype) for dtype in (np.uint8, np.float32))
_NO_TABLE = np.empty((0, 0, 0), np.float32)

_window = lru_cache(maxsize=1024)(Window.of)
_numbers = lru_cache(maxsize=4096)(np.array)


class Weights(NamedTuple):
    """A synapse in the kernel's layout."""

    method: int
    table: Table
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    heads: int = 0
    pool: int = 1
    """The side of the squares over which the sums are max-pooled."""
    overhang: bool = False
    """Whether squares that overhang the far edges count."""

    @classmethod
    def of(cls, weight: Tensor, stride: tuple[int, ...], padding: tuple[int, ...], depthwise: bool) -> "Weights":
        """From weight [K, C, height, width] in float32, or in int8 for integer sums of bytes."""
        if depthwise or weight.dtype != torch.int8:
            return cls(tiles.DEPTHWISE if depthwise else tiles.DENSE, Table.of(weight.float()), stride, padding)
        fours = functional.pad(weight.movedim(1, -1), (0, -weight.shape[1] % 4)).contiguous()
        words = Table.of(fours.flatten().view(torch.int32).view(*fours.shape[:3], -1).movedim(-1, 1))
        return cls(tiles.DENSE_BYTES, words._replace(rows=words.rows.view(np.float32)), stride, padding)

    @classmethod
    @cache
    def none(cls, channels: int) -> "Weights":
        """For neurons that take their input as it is."""
        return cls(tiles.GIVEN, Table.of(torch.empty(channels, 0, 1, 1)))

    @classmethod
    def attending(cls, key: Array, value: Array, heads: int) -> "Weights":
        """KᵀV of contiguous bytes [T, B, H, W, C], for Q to go through."""
        key, value = (x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1]) for x in (key, value))
        return cls(tiles.HEADS, Table(memories(key, value, heads), value.shape[-1], (1, 1)), heads=heads)

    @property
    def stacks(self) -> bool:
        """Whether one event can add to the sums of all the kernel's lines at once."""
        return self.table.kernel[0] == 3 and self.stride == (1, 1) and self.table.rows.shape[2] in STACKED_WIDTHS

    def window(self, size: Any) -> Window:
        """The geometry on maps of this height and width."""
        return _window(size, self.table.kernel, self.stride, self.padding)

    def size_after(self, size: Any) -> tuple[int, ...]:
        """The height and width of the neurons, for maps of this size."""
        sums = self.window(size)[-2:]
        return sums if self.pool == 1 else tuple((n + (self.pool - 1) * self.overhang) // self.pool for n in sums)

    def by_output(self, *tables: Tensor) -> Array:
        """Tables [1 or T, K] stacked, and with a spare vector."""
        stacked = torch.stack(torch.broadcast_tensors(*tables)).float()
        return functional.pad(stacked.expand(-1, -1, self.table.outputs), (0, LANES)).numpy(force=True)


class Response(NamedTuple):
    """What follows the sums. Maps are contiguous [1 or T, B, H, W, K]."""

    dynamics: Dynamics
    table: Array
    """The sums' scale and shift, and the factor on `added` if that is bytes."""
    thresholds: Array | None = None
    """The potential's scale and shift."""
    added: Array | None = None
    """Bytes or floats to add to the current."""
    joined: Array | None = None
    """Bytes that the spikes meet by the dynamics' join."""


def _by_type(x: Array | None) -> tuple[Array, Array]:
    """`x` flattened, as the first of a pair if it is bytes and as the second if floats."""
    if x is None:
        return _NO_BYTES, _NO_FLOATS
    return (x.ravel(), _NO_FLOATS) if x.itemsize == 1 else (_NO_BYTES, x.ravel())


def _prepare(maps: Array, weights: Weights) -> tuple[int, Array]:
    """The method, and the source as it needs it."""
    method = weights.method
    if method == tiles.DENSE_BYTES:
        fours = np.pad(maps, [(0, 0)] * 3 + [(0, -maps.shape[3] % 4)]) if maps.shape[3] % 4 else maps
        return method, padded(fours, weights.padding, np.uint8).view(np.float32)
    if method == tiles.DEPTHWISE:
        return method, padded(maps, weights.padding, maps.dtype, SLACK * maps.shape[3] + LANES)
    if method != tiles.DENSE or maps.itemsize > 1:
        return method, padded(maps, weights.padding, np.float32)
    width = weights.table.rows.shape[2] * (2 if weights.stacks else 1)  # as measured
    if maps.size >= CHUNK and event_cost(density_of(maps.ravel()), width) < 1:
        method = tiles.STACKED_EVENTS if weights.stacks else tiles.EVENTS
    return method, padded(maps, weights.padding, np.uint8)


def _tiling(method: int, weights: Weights, images: int, each: int, threads: int) -> tuple[int, bool, int]:
    """The last three fields of a `Plan`, for images of `each` pixels of neurons."""
    pixels, rows = images * each, weights.table.rows
    if method == tiles.HEADS:
        return each, False, weights.table.outputs // weights.heads
    (blocks, _, width), pooled = rows.shape, weights.pool**2
    unit = 1 if method in (tiles.EVENTS, tiles.STACKED_EVENTS) else _GROUP // math.gcd(_GROUP, pooled)
    count = math.ceil(pixels * pooled * width / _TILE_FLOATS.get(method, 6144))
    count += -count % threads if blocks % threads else 0
    return unit * math.ceil(pixels / (count * unit)), rows.nbytes > CACHED_WEIGHT_BYTES, width


@lru_cache(maxsize=1024)
def _constants(d: Dynamics) -> Array:
    return np.array([d.firing, d.leak, d.decay_input, d.threshold, d.rest, d.soft_reset, d.levels, d.join], np.float64)


def respond(
    x: Array, weights: Weights, response: Response, steps: int, want_currents: bool, state: Any = False
) -> tuple[Any, Any, Any]:
    """The currents if wanted, the spikes as bytes, and the potentials afterwards, of contiguous x [1 or T, B, H, W, C].

    `state` is the potentials before, None to start from rest, or False if they are not wanted afterwards either.
    """
    table, size, threads = weights.table, weights.size_after(x.shape[2:4]), torch.get_num_threads()
    shape = steps, x.shape[1], *size, table.outputs
    method, source = _prepare(x.reshape(-1, *x.shape[2:]), weights)
    currents = empty_array(shape, np.float32) if want_currents else None
    spikes = None if response.dynamics.firing == PASS else empty_array(shape, np.uint8)
    after = None if state is False else empty_array(shape[1:], np.float32)
    tiling = _tiling(method, weights, x.shape[1], size[0] * size[1], threads)
    sizes = *x.shape[:2], *source.shape[1:], *table.kernel, weights.pool**2, table.outputs, *tiling
    run(
        tiles.run_tiles,
        *_by_type(source),
        *Reach.of(weights.window(x.shape[2:4]), source.shape[1:], (weights.pool, *size)),
        table.rows,
        response.table,
        _NO_TABLE if response.thresholds is None else response.thresholds,
        *_by_type(response.added),
        _by_type(response.joined)[0],
        _by_type(currents)[1],
        _by_type(spikes)[0],
        _by_type(None if state is False else state)[1],
        _by_type(after)[1],
        _numbers(tiles.Plan(method, steps, *sizes)),  # type: ignore[call-arg]
        _constants(response.dynamics),
        threads,
    )
    return currents, spikes, after
