"""Training a convolution of spikes by events, in float32.

Forward, each event adds a row of weights to a pixel's sums. For the weight's gradient, the same loop runs on the
transposed spikes: each event adds a pixel's gradient to a row of weights. The input's gradient is dense.
The weights change at every step, so each chunk of them is laid out just before its use, inside the cache.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from torch import Tensor

from deepspike.kernels.cpu import address_events, winograd
from deepspike.kernels.cpu.address_events import (
    BYTES,
    CHUNK,
    Reach,
    Window,
    add_events,
    block_width,
    density_of,
    locate,
)
from deepspike.kernels.cpu.launch import aligned_floats, as_rows, launch, serial, threaded
from deepspike.kernels.cpu.simd import HAS_AVX512, LANES, intrinsic, load, prefetch, splat, store
from deepspike.kernels.cpu.winograd_tiles import transpose
from deepspike.kernels.memory import empty

Array = np.ndarray

_TILE = 800  # pixels, or rows of weights, whose sums stay in the second-level cache
_FEWEST_PIXELS = 128


@threaded
def _narrow(x: Array, divisor: int, out: Array, checks: Array) -> None:
    """Write x [N, H, W·C] times `divisor` into the middle of `out`. `checks` [N, 16] turns NaN if x is not finite."""
    (images, height, length), (_, tall, wide) = x.shape, out.shape
    for task in prange(images):
        image, check = np.intp(task), splat(0)
        for y in range(height):
            at, to = (image * height + y) * length, (image * tall + y + (tall - height) // 2) * wide
            for j in range(0, length, LANES):
                value = load(x, at + j, length - j)
                check = check + (value - value)
                store(out, to + (wide - length) // 2 + j, length - j, value * divisor)
        store(checks, image * LANES, LANES, check)


@serial
def _convolve_tile(layer: tuple, weight: Array, out: Array, place: tuple, scale: float) -> None:
    source, corners, chunks = layer
    first, pixels, column, width = place
    (outputs, depth), used = weight.shape, min(width, len(weight) - column)
    sums, rows, offsets = aligned_floats(pixels * width), aligned_floats(CHUNK * width), np.empty(pixels, np.intp)
    locate(offsets, corners, first, pixels)
    for index in range(len(chunks)):
        origin, row, length = chunks[index]
        for j in range(0, used, LANES):
            for c in range(0, length, LANES):
                at = (column + j) * depth + row + c
                transpose(weight, at, depth, used - j, length - c, rows, c * width + j, width)
                for line in range(LANES):
                    prefetch(weight, at + line * depth + length)
        # The sums leave the memory idle, so each chunk fetches its share of the output.
        low, high = pixels * index // len(chunks), pixels * (index + 1) // len(chunks)
        ahead = out, (first + low) * outputs + column, outputs, high - low
        add_events(sums, source, offsets, rows, (pixels, origin, 0, length, width), None, ahead)
    for pixel in range(pixels):
        for j in range(0, used, LANES):
            at = (first + pixel) * outputs + column + j
            store(out, at, used - j, load(sums, pixel * width + j, LANES) * scale)


@threaded
def _convolve(
    source: Array, corners: Array, chunks: Array, weight: Array, out: Array, width: int, tiles: int, scale: float
) -> None:
    blocks = (len(weight) + width - 1) // width
    for task in prange(tiles * blocks):
        tile, block = divmod(np.intp(task), blocks)
        first, end = len(out) * tile // tiles, len(out) * (tile + 1) // tiles
        _convolve_tile((source, corners, chunks), weight, out, (first, end - first, block * width, width), scale)


@intrinsic
def _turn(_: Any, source: Any, offsets: Any, origin: Any, target: Any, to: Any) -> Any:
    """Copy a chunk of each of 16 pixels into 16 adjacent columns of `target` [CHUNK, CHUNK], from `to` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def at(argument: int, index: Any, kind: Any) -> Any:
            data = context.make_array(signature.args[argument])(context, builder, arguments[argument]).data
            return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())

        def places(numbers: Any) -> Any:
            return ir.VectorType(ir.IntType(32), len(numbers))(list(numbers))

        n, quarters = arguments[2].type, range(0, CHUNK, 16)
        starts = (builder.add(arguments[2], builder.load(at(1, n(i), n))) for i in range(16))
        vectors = [builder.load(at(0, start, BYTES), align=1) for start in starts]
        # As in `transpose`, but within each quarter of a vector, where interleaving bytes is one instruction.
        halves = [places([q + half + i // 2 + i % 2 * CHUNK for q in quarters for i in range(16)]) for half in (0, 8)]
        for _ in range(4):
            pairs = zip(vectors[:8], vectors[8:], strict=True)
            vectors = [builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]
        for i, vector in enumerate(vectors):
            for q in quarters:
                line = builder.shuffle_vector(vector, vector, places(range(q, q + 16)))
                builder.store(line, at(3, builder.add(arguments[4], n((q + i) * CHUNK)), line.type), align=1)

    return types.void(source, offsets, types.intp, target, types.intp), generate


@serial
def _correlate_tile(layer: tuple, grad: Array, out: Array, place: tuple, scale: float) -> None:
    """Fill the rows of `out` [K, depth] from `column` on, where `chunks` reach, from pixels `first` to `end`."""
    source, corners, chunks = layer
    first, end, column, width = place
    (outputs, depth), used, low = out.shape, min(width, len(out) - column), chunks[0, 1]
    height = chunks[-1, 1] + chunks[-1, 2] - low
    sums, rows = aligned_floats(height * width), aligned_floats(CHUNK * width)
    offsets, lines = np.empty(CHUNK, np.intp), np.arange(0, height * CHUNK, CHUNK)
    turned = aligned_floats((height + CHUNK) * CHUNK // 4).view(np.uint8)
    for start in range(first, end, CHUNK):
        pixels = min(CHUNK, end - start)
        locate(offsets, corners, start, pixels)
        for index in range(len(chunks)):
            for pixel in range(0, pixels, 16):
                _turn(source, offsets[pixel:], chunks[index, 0], turned, (chunks[index, 1] - low) * CHUNK + pixel)
        for pixel in range(pixels):
            for j in range(0, used, LANES):
                at = (start + pixel) * outputs + column + j
                store(rows, pixel * width + j, LANES, load(grad, at, used - j))
        ahead = grad, (start + CHUNK) * outputs + column, outputs, CHUNK
        add_events(sums, turned, lines, rows, (height, 0, 0, pixels, width), None, ahead)
    for j in range(0, used, LANES):
        for row in range(0, height, LANES):
            transpose(sums, row * width + j, width, height - row, LANES, rows, 0, LANES)
            for k in range(min(LANES, used - j)):
                store(out, (column + j + k) * depth + low + row, height - row, load(rows, k * LANES, LANES) * scale)


@threaded
def _correlate(
    source: Array, corners: Array, chunks: Array, grad: Array, out: Array, width: int, tiles: int, scale: float
) -> None:
    parts, blocks = len(out), (grad.shape[1] + width - 1) // width
    for task in prange(parts * blocks * tiles):
        part, block, tile = np.intp(task) // (blocks * tiles), np.intp(task) // tiles % blocks, np.intp(task) % tiles
        layer = source, corners, chunks[len(chunks) * tile // tiles : len(chunks) * (tile + 1) // tiles]
        place = len(grad) * part // parts, len(grad) * (part + 1) // parts, block * width, width
        _correlate_tile(layer, grad, out[part], place, scale)


class ByEvents(NamedTuple):
    """The methods of `Library`, for x whose values are whole counts over `divisor`."""

    window: Window
    divisor: int
    dense: Any
    """The method for the input's gradient, and for the output if the spikes are not finite."""

    def _layer(self, x: Tensor) -> tuple[tuple[Any, ...], bool]:
        """The counts as padded bytes and their `Reach`, and whether x is finite."""
        (images, channels, height, width), w = x.shape, self.window
        shape = height + 2 * w.top, width + 2 * w.left, channels
        source = empty(x, (images * math.prod(shape) + CHUNK,), torch.uint8)
        if w.top or w.left:
            source.zero_()
        checks = np.empty((images, LANES), np.float32)
        launch(_narrow, as_rows(x).flatten(2), self.divisor, source[:-CHUNK].view(images, shape[0], -1), checks)
        return (source, *Reach.of(w, shape)), not checks.any()

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        layer, is_finite = self._layer(x)
        if not is_finite:
            return self.dense.forward(x, weight)
        outputs, threads = weight.shape[0], torch.get_num_threads()
        out, width = empty(x, (x.shape[0], *self.window[-2:], outputs)), block_width(outputs)
        tiles = math.ceil(out.numel() / outputs / _TILE)
        tiles += -tiles % threads if math.ceil(outputs / width) % threads else 0
        launch(_convolve, *layer, as_rows(weight).flatten(1), out.flatten(0, 2), width, tiles, 1 / self.divisor)
        return out.movedim(-1, 1)

    def _weight_gradient(self, x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        (source, corners, chunks), rows, threads = (
            self._layer(x)[0],
            as_rows(grad).flatten(0, 2),
            torch.get_num_threads(),
        )
        outputs, depth = weight.shape[0], weight.numel() // weight.shape[0]
        width, tiles = block_width(outputs), math.ceil(depth / _TILE)
        # Threads share out the pixels only if they cannot share out the weights evenly.
        parts = threads if math.ceil(outputs / width) * tiles % threads else 1
        parts = max(1, min(parts, len(rows) // _FEWEST_PIXELS))
        sums = empty(x, (parts, outputs, depth))
        launch(_correlate, source, corners, chunks[chunks[:, 1].argsort()], rows, sums, width, tiles, 1 / self.divisor)
        return (sums.sum(0) if parts > 1 else sums[0]).view(outputs, *weight.shape[2:], -1).movedim(-1, 1)

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_x = self.dense.backward(x, weight, grad, True, False)[0] if want_x else None
        return grad_x, self._weight_gradient(x, weight, grad) if want_weight else None


def choose(x: Tensor, weight: Tensor, geometry: Any, divisor: int, dense: Any) -> Any:
    """`ByEvents` for spikes x [N, C, H, W], or the `dense` method if that is faster at their density."""
    window = Window.of(x.shape[2:], weight.shape[2:], *geometry[:3])
    few = x.shape[0] * max(0, window.out_height) * max(0, window.out_width) < _FEWEST_PIXELS
    if few or x.shape[1] < LANES or (x.shape[1] % LANES and not HAS_AVX512):
        return dense
    cost = address_events.event_cost(density_of(as_rows(x).numpy(force=True).ravel()), block_width(weight.shape[0]))
    # Making bytes and laying out weights are extra, and a short sum does not hide the writing of its result.
    cost += 0.08 + 40 * weight.shape[0] / weight.numel()
    return ByEvents(window, divisor, dense) if cost < (winograd.cost(x) if dense is winograd else 1) else dense
