"""Event-driven sums: each input that is not zero adds one row of weights.

Inputs are bytes. One comparison turns a chunk of up to 64 into a word of bits, and a loop goes from one set bit to
the next with the pixel's sums in registers. One chunk goes by all the pixels in turn, which keeps its rows in
the first-level cache. Each sum takes its terms in the dense kernel's order. The fast engine, the asynchronous
simulator and training share this loop.
"""

import math
from functools import lru_cache
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from torch import Tensor
from torch.nn import functional

from deepspike.kernels.cpu.launch import inlined, launch, small, threaded
from deepspike.kernels.cpu.simd import HAS_AVX512, LANES, call, fetch, intrinsic, repeated
from deepspike.kernels.memory import empty

Array = np.ndarray

CHUNK: Final = 64
"""The most inputs that are compared at once. A source must have at least this many bytes."""
BYTES = ir.VectorType(ir.IntType(8), CHUNK)
CACHED_WEIGHT_BYTES = 640 << 10
"""How much of a layer's weights stays in the second-level cache."""
_LISTED = 256  # pixels
_WIDTHS = (16, 32, 48, 64, 80, 96, *[128] * HAS_AVX512)
STACKED_WIDTHS = _WIDTHS[:2]
"""Blocks so narrow that three lines' sums fit the registers, so that an event is found once for all three."""
_BLOCK_COST = 24  # going over the inputs once more costs as much as this many outputs
_SAMPLED = 512
_SIMULATED_TILE = 128


def block_width(outputs: int, widest: int = 128) -> int:
    """How many outputs to sum at once."""
    widths = [width for width in _WIDTHS if width <= widest]
    return min(widths, key=lambda width: math.ceil(outputs / width) * (width + _BLOCK_COST))


def event_cost(density: float, width: int) -> float:
    """The time of event-driven sums over that of dense ones, as fitted on Intel's AVX-512."""
    vectors = width / LANES
    return (12 + 2.5 * vectors + 58 * density * max(vectors, vectors / 2 + 2.5)) / (36 * vectors)


@small
def density_of(spikes: Array) -> float:
    """The share of a flat array that is not zero, from a sample."""
    step = max(1, len(spikes) // _SAMPLED)
    while math.gcd(step, len(spikes)) > 1:  # or the sample would keep to a few channels or columns
        step += 1
    sample = spikes[::step]
    return np.count_nonzero(sample) / len(sample)


class Table(NamedTuple):
    """A convolution's weights, as the rows that events add: [blocks of outputs, height·width·C, block width]."""

    rows: Array
    outputs: int
    kernel: tuple[int, ...]

    @classmethod
    def of(cls, weight: Tensor) -> "Table":
        """From weight [K, C, height, width]."""
        outputs = len(weight)
        outgrows = not weight.is_floating_point() and 128 * weight[0].nbytes > CACHED_WEIGHT_BYTES
        width = block_width(outputs, 96 if outgrows else 128)
        rows = functional.pad(weight.movedim(1, -1).flatten(1), (0, 0, 0, -outputs % width))
        rows = rows.unflatten(0, (math.ceil(outputs / width), width)).mT
        return cls(empty(rows, rows.shape).copy_(rows).numpy(force=True), outputs, tuple(weight.shape[2:]))


class Window(NamedTuple):
    tall: int
    wide: int
    row_stride: int
    column_stride: int
    top: int
    left: int
    row_dilation: int
    column_dilation: int
    out_height: int
    out_width: int

    @classmethod
    def of(cls, size: Any, kernel: Any, stride: Any, padding: Any, dilation: Any = (1, 1)) -> "Window":
        """Each argument is a pair: for the height, and for the width."""
        axes = zip(size, kernel, stride, padding, dilation, strict=True)
        out = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        return cls(*kernel, *stride, *padding, *dilation, *out)


class Reach(NamedTuple):
    """Where a layer's sums find their inputs, in flat images with their padding."""

    corners: Array
    """Where each output pixel's window starts in one image, and last where the next image does."""
    chunks: Array
    """[n, 3]: each chunk's place in a window, its first row of weights, and its length. The line varies fastest."""

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, window: Window, shape: tuple[int, ...], pool: tuple[int, ...] | None = None) -> "Reach":
        """For padded images of `shape` [H, W, C]. With a `pool` (side, rows, columns), each square's pixels adjoin."""
        (height, width, channels), w = shape, window
        side, rows, columns = pool or (1, w.out_height, w.out_width)
        # A square that overhangs the edge takes the last pixel again.
        y = np.arange(rows * side).clip(max=w.out_height - 1).reshape(-1, 1, side, 1) * w.row_stride
        x = np.arange(columns * side).clip(max=w.out_width - 1).reshape(1, -1, 1, side) * w.column_stride
        taps = w.wide if w.column_dilation == 1 else 1
        run = taps * channels
        length = LANES * math.ceil(run / math.ceil(run / CHUNK) / LANES) if run else 1
        chunks = [
            (place + start, (i * w.wide + j) * channels + start, min(length, run - start))
            for j in range(0, w.wide, taps)
            for start in range(0, run, length)
            for i in range(w.tall)
            for place in [(i * w.row_dilation * width + j * w.column_dilation) * channels]
        ]
        return cls(np.append(y * width + x, height * width) * channels, np.array(chunks, np.intp).reshape(-1, 3))


@inlined
def locate(offsets: Array, corners: Array, first: int, pixels: int) -> None:
    """Fill `offsets` for output pixels from `first` on, which run on across images. Any spare ones repeat the last."""
    image, index = divmod(first, len(corners) - 1)
    for pixel in range(len(offsets)):
        offsets[pixel] = image * corners[-1] + corners[index]
        if pixel + 1 < pixels:
            image, index = (image + 1, 0) if index + 2 == len(corners) else (image, index + 1)


@intrinsic
def add_events(_: Any, sums: Any, source: Any, offsets: Any, rows: Any, place: Any, stack: Any, ahead: Any) -> Any:
    """Add the events of one chunk into `sums` [pixels, width], and return how many there were.

    `place` is the pixels, what to add to their offsets, the chunk's first row and its length, and the width.
    A `stack` that is not None says how far apart the sums and the rows are for each of a kernel's three lines.
    Unless it is None, `ahead` is an array, a start, a step and a count: each of that many pixels fetches a row of it.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, source, offsets, rows = (
            context.make_array(kind)(context, builder, array)
            for kind, array in zip(signature.args[:4], arguments, strict=False)
        )
        pixels, origin, first_row, length, width = cgutils.unpack_tuple(builder, arguments[4])
        n, number = pixels.type, context.get_data_type(signature.args[0].dtype)
        vector, events = ir.VectorType(number, LANES), cgutils.alloca_once_value(builder, n(0))
        words, owners = (cgutils.alloca_once(builder, n, _LISTED + 1) for _ in range(2))

        def least(a: Any, b: Any) -> Any:
            return builder.select(builder.icmp_signed("<", a, b), a, b)

        def item(array: Any, index: Any) -> Any:
            return builder.load(builder.gep(array, [index]))

        def vectors(array: Any, row: Any, size: int) -> list[Any]:
            start = builder.gep(array.data, [builder.mul(row, n(size))])
            return [builder.bitcast(builder.gep(start, [n(j)]), vector.as_pointer()) for j in range(0, size, LANES)]

        def stacked(array: Any, row: Any, which: int, size: int) -> list[Any]:
            if stack == types.none:
                return vectors(array, row, size)
            gap = builder.extract_value(arguments[5], which)
            return [x for i in range(3) for x in vectors(array, builder.add(row, builder.mul(gap, n(i))), size)]

        def list_words(first: Any) -> Any:
            """Without a branch, note the pixels from `first` on that have events. Gives how many do."""
            listed, wanted = (
                cgutils.alloca_once_value(builder, n(0)),
                builder.lshr(n(-1), builder.sub(n(CHUNK), length)),
            )
            with cgutils.for_range(builder, least(pixels, builder.add(first, n(_LISTED))), first) as loop:
                at, slot = builder.add(origin, item(offsets.data, loop.index)), builder.load(listed)
                start = least(at, builder.sub(source.nitems, n(CHUNK)))
                values = builder.load(builder.bitcast(builder.gep(source.data, [start]), BYTES.as_pointer()), align=1)
                bits = builder.bitcast(builder.icmp_unsigned("!=", values, BYTES(None)), n)
                bits = builder.and_(builder.lshr(bits, builder.sub(at, start)), wanted)
                builder.store(bits, builder.gep(words, [slot]))
                builder.store(loop.index, builder.gep(owners, [slot]))
                builder.store(builder.add(slot, builder.zext(builder.icmp_unsigned("!=", bits, n(0)), n)), listed)
                builder.store(builder.add(builder.load(events), builder.ctpop(bits)), events)
            return builder.load(listed)

        def add_pixel(pixel: Any, bits: Any, size: int) -> None:
            counts = builder.gep(source.data, [builder.add(origin, item(offsets.data, pixel))])
            targets, left = stacked(sums, pixel, 0, size), cgutils.alloca_once_value(builder, bits)
            totals = [cgutils.alloca_once_value(builder, builder.load(target, align=1)) for target in targets]
            loop, done = builder.append_basic_block(), builder.append_basic_block()
            builder.branch(loop)
            builder.position_at_end(loop)
            bits = builder.load(left)
            index = builder.cttz(bits, cgutils.true_bit)
            count = repeated(builder, builder.uitofp(item(counts, index), number))
            for total, weight in zip(totals, stacked(rows, builder.add(first_row, index), 1, size), strict=True):
                terms = count, builder.load(weight, align=1), builder.load(total)
                builder.store(call(builder, f"fmuladd.v{LANES}{number.intrinsic_name}", vector, *terms), total)
            bits = builder.and_(bits, builder.sub(bits, n(1)))
            builder.store(bits, left)
            builder.cbranch(builder.icmp_unsigned("!=", bits, n(0)), loop, done)
            builder.position_at_end(done)
            for total, target in zip(totals, targets, strict=True):
                builder.store(builder.load(total), target, align=1)

        def fetch_row(pixel: Any, size: int) -> None:
            array, start, step, count = cgutils.unpack_tuple(builder, arguments[6])
            with builder.if_then(builder.icmp_signed("<", pixel, count)):
                data = context.make_array(signature.args[6][0])(context, builder, array).data
                for j in range(0, size, LANES):
                    fetch(builder, builder.gep(data, [builder.add(builder.add(start, n(j)), builder.mul(pixel, step))]))

        def add_listed(listed: Any, size: int) -> None:
            # The end of a pixel's loop is often mispredicted, so the next word is loaded before it.
            upcoming = cgutils.alloca_once_value(builder, builder.load(words))
            with cgutils.for_range(builder, listed) as loop:
                bits, pixel = builder.load(upcoming), item(owners, loop.index)
                builder.store(item(words, builder.add(loop.index, n(1))), upcoming)
                if ahead != types.none:
                    fetch_row(pixel, size)
                add_pixel(pixel, bits, size)

        with cgutils.for_range_slice(builder, n(0), pixels, n(_LISTED)) as (first, _):
            listed = list_words(first)
            for size in _WIDTHS if stack == types.none else STACKED_WIDTHS:
                with builder.if_then(builder.icmp_signed("==", width, n(size))):
                    add_listed(listed, size)
        return builder.load(events)

    return types.intp(sums, source, offsets, rows, types.UniTuple(types.intp, 5), stack, ahead), generate


@inlined
def add_windows(sums: Array, source: Array, offsets: Array, rows: Array, chunks: Array, tile: tuple) -> int:
    """`add_events` for whole windows. `tile` is the pixels, and what to add to their offsets."""
    events, width = 0, rows.shape[1]
    for index in range(len(chunks)):
        origin, row, length = chunks[index]
        ahead = rows, chunks[(index + 1) % len(chunks), 1] * width, width, length if width > 4 * LANES else 0
        events += add_events(sums, source, offsets, rows, (tile[0], tile[1] + origin, row, length, width), None, ahead)
    return events


@threaded
def _propagate(source: Array, offsets: Array, rows: Array, chunks: Array, sums: Array, events: Array) -> None:
    for task in prange(events.size):
        block, index = divmod(np.intp(task), events.shape[1])
        first = index * _SIMULATED_TILE
        tile = min(_SIMULATED_TILE, len(offsets) - first), 0
        events[block, index] += add_windows(sums[block, first:], source, offsets[first:], rows[block], chunks, tile)


def propagate(counts: Tensor, table: Table, window: Window, gate: Tensor | None = None) -> tuple[Tensor, int]:
    """The convolution [N, H, W, K] of counts [N, H, W, C], a count k being k events; and the additions made.

    Output pixels where the booleans `gate` [N, H, W] are false receive nothing.
    """
    (blocks, _, width), shape = table.rows.shape, (len(counts), window.out_height, window.out_width)
    counts = functional.pad(counts, (0, 0, window.left, window.left, window.top, window.top))
    corners, chunks = Reach.of(window, tuple(counts.shape[1:]))
    opened: Any = slice(None) if gate is None else gate.flatten().numpy()
    offsets = (np.arange(len(counts))[:, None] * corners[-1] + corners[:-1]).ravel()[opened]
    reached = np.zeros((blocks, len(offsets), width), table.rows.dtype)
    events, spikes = np.zeros((blocks, -(-len(offsets) // _SIMULATED_TILE)), np.int64), counts.flatten()
    source = torch.zeros(len(spikes) + CHUNK, dtype=torch.bool)
    for sent in range(int(spikes.max())):
        torch.gt(spikes, sent, out=source[:-CHUNK])
        launch(_propagate, source.view(torch.uint8), offsets, table.rows, chunks, reached, events)
    sums = np.zeros((math.prod(shape), blocks, width), reached.dtype)
    sums[opened] = reached.swapaxes(0, 1)
    return torch.from_numpy(sums).view(*shape, -1)[..., : table.outputs], int(events[0].sum()) * table.outputs
