"""Weighted sums for a tile of output pixels, into scratch space [pixels, width of a block of outputs]."""

from itertools import chain
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from deepspike.kernels.cpu.address_events import add_events
from deepspike.kernels.cpu.launch import inlined, serial
from deepspike.kernels.cpu.simd import (
    FLOATS,
    HAS_AVX512,
    HAS_VNNI,
    LANES,
    WORDS,
    address,
    call,
    call_llvm,
    intrinsic,
    load,
    read,
    repeated,
    splat,
    store,
)

Array = np.ndarray

# For each number of vectors of outputs, how many pixels' sums fit in the registers beside them.
_PIXELS = {1: 8, 2: 8, 3: 8, 4: 6, 5: 4, 6: 4} if HAS_AVX512 else {1: 6}
_WIDEST = max(_PIXELS)
_ABREAST = 8 if HAS_AVX512 else 3
_NEAR_FLOATS = 24576  # of weights, that one pass over a tile reads
SLACK = 8
"""The scratch rows and offsets that must exist past a tile's last pixel."""


def _dot_bytes(builder: Any, total: Any, counts: Any, weights: Any) -> Any:
    """Emit, in each 32-bit lane, `total` + the dot product of four unsigned `counts` and four signed `weights`."""
    if HAS_VNNI:
        return call(builder, "x86.avx512.vpdpbusd.512", WORDS, total, counts, weights)
    for byte in range(4):
        count = builder.and_(builder.lshr(counts, WORDS(8 * byte)), WORDS(255))
        weight = builder.ashr(builder.shl(weights, WORDS(24 - 8 * byte)), WORDS(24))
        total = builder.add(total, builder.mul(count, weight))
    return total


@intrinsic
def _multiply(_: Any, sums: Any, source: Any, offsets: Any, rows: Any, place: Any, window: Any, whole: Any) -> Any:
    """Fill `sums` for a few pixels and vectors, and return how many pixels.

    Source and weights are read in words of four bytes: one float or, if `whole`, four integers.
    Floats may come in pieces: unless they start at row 0 of the weights, they add to what `sums` holds.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def at(argument: int, index: Any, kind: Any) -> Any:
            pointer = address(context, builder, signature.args[argument], arguments[argument], index)
            return builder.bitcast(pointer, kind.as_pointer())

        pixel, column, vectors, width, origin, first_row, row_pitch = cgutils.unpack_tuple(builder, arguments[4])
        tall, run, pitch = cgutils.unpack_tuple(builder, arguments[5])
        n, done = pixel.type, cgutils.alloca_once(builder, pixel.type)

        def emit(count: int, pixels: int, kind: Any) -> None:
            offsets = [builder.load(at(2, builder.add(pixel, n(p)), n)) for p in range(pixels)]
            starts = [at(1, builder.add(origin, offset), kind.element) for offset in offsets]
            totals = [[cgutils.alloca_once_value(builder, kind(None)) for _ in range(count)] for _ in starts]
            corners = [builder.add(builder.mul(builder.add(pixel, n(p)), width), column) for p in range(pixels)]
            targets = [[at(0, builder.add(x, n(v * LANES)), FLOATS) for v in range(count)] for x in corners]
            pairs = list(zip(chain(*totals), chain(*targets), strict=True))
            with builder.if_then(builder.icmp_signed(">", first_row, n(0))):
                for slot, target in pairs * (kind == FLOATS):
                    builder.store(builder.load(target, align=1), slot)
            with cgutils.for_range(builder, tall) as line, cgutils.for_range(builder, run) as word:
                row = builder.mul(
                    builder.add(builder.add(builder.mul(line.index, row_pitch), word.index), first_row), width
                )
                row, step = builder.add(row, column), builder.add(builder.mul(line.index, pitch), word.index)
                weights = [builder.load(at(3, builder.add(row, n(v * LANES)), kind), align=1) for v in range(count)]
                for start, slots in zip(starts, totals, strict=True):
                    value = repeated(builder, builder.load(builder.gep(start, [step]), align=1))
                    for slot, weight in zip(slots, weights, strict=True):
                        if kind == WORDS:
                            builder.store(_dot_bytes(builder, builder.load(slot), value, weight), slot)
                        else:
                            builder.store(call_llvm(builder, "fmuladd", value, weight, builder.load(slot)), slot)
            for slot, target in pairs:
                total = builder.sitofp(builder.load(slot), FLOATS) if kind == WORDS else builder.load(slot)
                builder.store(total, target, align=1)
            builder.store(n(pixels), done)

        for count, pixels in _PIXELS.items():
            chosen = builder.icmp_signed("==", vectors, n(count))
            with builder.if_then(chosen), builder.if_else(arguments[6]) as branches:
                for branch, kind in zip(branches, (WORDS, FLOATS), strict=True):
                    with branch:
                        emit(count, pixels, kind)
        return builder.load(done)

    n = types.intp
    return n(sums, source, offsets, rows, types.UniTuple(n, 7), types.UniTuple(n, 3), types.boolean), generate


@serial
def dense(sums: Array, source: Array, offsets: Array, rows: Array, tile: tuple, window: tuple, whole: bool) -> None:
    """`tile` is the pixels, what to add to their offsets, the first row of weights, and the rows to a line.

    `window` is how many lines, the words to take from each, and the words in a line of the source.
    """
    width = rows.shape[1]
    stride = width if width <= _WIDEST * LANES else min(4, _WIDEST) * LANES
    for column in range(0, width, stride):
        pixel, vectors = 0, min(stride, width - column) // LANES
        while pixel < tile[0]:
            pixel += _multiply(sums, source, offsets, rows, (pixel, column, vectors, width, *tile[1:]), window, whole)


@inlined
def dense_by_chunks(sums: Array, source: Array, offsets: Array, rows: Array, chunks: Array, tile: tuple) -> None:
    """Float sums in the order of a `Reach`'s chunks. Those above one another go at once if they are small.

    `tile` is the pixels, what to add to their offsets, the kernel's height, and the floats in a line of the source.
    """
    pixels, origin, tall, pitch = tile
    lines = tall if tall * chunks[0, 2] * rows.shape[1] <= _NEAR_FLOATS else 1
    for index in range(0, len(chunks), lines):
        place = pixels, origin + chunks[index, 0], chunks[index, 1], len(rows) // tall
        dense(sums, source, offsets, rows, place, (lines, chunks[index, 2], pitch), np.bool_(False))


@inlined
def stacked_events(
    sums: Array, source: Array, places: Array, rows: Array, chunks: Array, room: tuple, tile: tuple
) -> None:
    """The sums of a kernel three lines tall, at stride 1, for the source's pixels numbered `places`.

    Every pixel from the first of them to two lines past the last sends its events to three lines of `spread`.
    `tile` is where that first pixel starts in the source, how many there are, and how many make a line.
    """
    (spread, offsets), (origin, count, line), width = room, tile, rows.shape[1]
    for j in range(0, (count + 2 * line) * width, LANES):
        store(spread, j, LANES, splat(0))
    for index in range(0, len(chunks), 3):
        place = count, origin + chunks[index, 0], chunks[index, 1], chunks[index, 2], width
        add_events(spread[2 * line * width :], source, offsets, rows, place, (-line, len(rows) // 3), None)
    for pixel in range(len(places)):
        for j in range(0, width, LANES):
            store(sums, pixel * width + j, LANES, load(spread, (places[pixel] + 2 * line) * width + j, LANES))


@intrinsic
def _slide(_: Any, sums: Any, source: Any, rows: Any, place: Any, window: Any) -> Any:
    """Depthwise sums of one vector for `_ABREAST` adjacent pixels, which share each load of the source."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def vector(argument: int, index: Any) -> Any:
            kind = ir.VectorType(context.get_data_type(signature.args[argument].dtype), LANES)
            return address(context, builder, signature.args[argument], arguments[argument], index), kind

        def further(start: Any, count: Any, step: Any) -> Any:
            return builder.add(start, builder.mul(step.type(count) if isinstance(count, int) else count, step))

        target, origin, column, width = cgutils.unpack_tuple(builder, arguments[3])
        tall, wide, channels, pitch = cgutils.unpack_tuple(builder, arguments[4])
        totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(_ABREAST)]
        with cgutils.for_range(builder, tall) as line:
            start = further(origin, line.index, pitch)
            inputs = [read(builder, *vector(1, further(start, p, channels))) for p in range(_ABREAST - 1)]
            held = [cgutils.alloca_once_value(builder, value) for value in inputs]
            with cgutils.for_range(builder, wide) as tap:
                newest = further(further(start, _ABREAST - 1, channels), tap.index, channels)
                inputs = [*map(builder.load, held), read(builder, *vector(1, newest))]
                weight = read(builder, *vector(2, further(column, further(tap.index, line.index, wide), width)))
                for total, value in zip(totals, inputs, strict=True):
                    builder.store(call_llvm(builder, "fmuladd", value, weight, builder.load(total)), total)
                for slot, value in zip(held, inputs[1:], strict=True):
                    builder.store(value, slot)
        for p, total in enumerate(totals):
            builder.store(builder.load(total), vector(0, further(target, p, width))[0], align=1)

    return types.void(sums, source, rows, types.UniTuple(types.intp, 4), types.UniTuple(types.intp, 4)), generate


@inlined
def depthwise(sums: Array, source: Array, offsets: Array, rows: Array, tile: tuple, window: tuple) -> None:
    """`window` is the kernel's height and width, the source's channels, and the elements in one of its lines.

    This reads up to `SLACK` pixels and a vector past the source's end. Sums that come of those are overwritten.
    """
    pixels, origin, used = tile
    width, channels, pixel = rows.shape[1], window[2], 0
    while pixel < pixels:
        start, run = offsets[pixel], 1
        for column in range(0, used, LANES):
            _slide(sums, source, rows, (pixel * width + column, origin + start + column, column, width), window)
        while run < _ABREAST and offsets[pixel + run] == start + run * channels:
            run += 1
        pixel += run
