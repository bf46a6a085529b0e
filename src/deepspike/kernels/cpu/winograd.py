"""3×3 convolution by Winograd's method: 1/4 of the multiplications in float32, and 4/9 in bfloat16.

For each tile of the output, Y = Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·x·B)]·A. Summed over input channels, each place in the
brackets is a matrix product of two planes. The input's gradient is the same convolution with the kernel turned
round, and the weight's is Gᵀ·[(A·∂Y·Aᵀ) ⊙ (Bᵀ·x·B)]·G, summed over tiles.

Each thread takes a block of tiles through every step inside its own cache. A product's right side is cut into
strips, [strips, planes, depth × width]. Every plane has a spare vector, to keep them out of each other's cache sets.
"""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import aligned_floats, as_rows, inlined, launch, serial, threaded
from deepspike.kernels.cpu.products import ROW_MULTIPLE, multiply, strips
from deepspike.kernels.cpu.simd import HAS_AVX512, HAS_BFLOAT16, LANES, load, prefetch, store
from deepspike.kernels.cpu.winograd_tiles import (
    add_to_weight,
    collect_output,
    spread_input,
    spread_output,
    spread_weight,
    transpose,
)
from deepspike.kernels.memory import empty

Array = np.ndarray

_BLOCK = 24  # tiles; a multiple of ROW_MULTIPLE


@inlined
def _first_tile(images: Array, number: int, side: int) -> tuple[int, int, int]:
    rows, columns = (images.shape[1] + side - 1) // side, (images.shape[2] + side - 1) // side
    return number // (rows * columns), number // columns % rows * side, number % columns * side


@inlined
def _next_tile(images: Array, corner: tuple[int, int, int], side: int) -> tuple[int, int, int]:
    image, top, left = corner
    if left + side < images.shape[2]:
        return image, top, left + side
    return (image, top + side, 0) if top + side < images.shape[1] else (image + 1, 0, 0)


@inlined
def _with_halo(corner: tuple[int, int, int]) -> tuple[int, int, int]:
    return corner[0], corner[1] - 1, corner[2] - 1


@inlined
def _fetch(images: Array, corner: tuple[int, int, int], side: int) -> None:
    """Start to load a tile that will be needed soon."""
    _, height, width, channels = images.shape
    for y in range(corner[1], corner[1] + side):
        start = ((corner[0] * height + y) * width + corner[2]) * channels
        for at in range(start, start + side * channels, 64 // images.itemsize):
            prefetch(images, at)


@serial
def _spread_filters(weight: Array, filters: Array, width: int, turned: bool, first: int, paired: int) -> None:
    """Planes of 16 output channels of weight [K, 3, 3, C]; if `turned`, of 16 input channels, back to front."""
    outputs, _, _, inputs = weight.shape
    depth, columns = (outputs, inputs) if turned else (inputs, outputs)
    taps = aligned_floats((depth + LANES) * 9 * LANES).reshape(-1, 3, 3, LANES)
    if first < columns and turned:
        for row in range(9 * depth):
            prefetch(weight, (row + 18) * inputs + first)
            taps_at = (row // 9 * 9 + 8 - row % 9) * LANES
            store(taps, taps_at, LANES, load(weight, row * inputs + first, inputs - first))
    elif first < columns:
        for tap in range(9):
            for c in range(0, depth, LANES):
                at, to = (first * 9 + tap) * inputs + c, (c * 9 + tap) * LANES
                transpose(weight, at, 9 * inputs, outputs - first, inputs - c, taps, to, 9 * LANES)
    strip = filters[first // width]
    for row in range(depth):
        at = (row >> paired) * width + first % width
        spread_weight(taps, taps, (row, 0, 0), 0, LANES, strip, at, strip.shape[1], filters, row)


@threaded
def _prepare(weight: Array, filters: Array, width: int, turned: bool, paired: int) -> None:
    for task in prange(len(filters) * width // LANES):
        _spread_filters(weight, filters, width, turned, np.intp(task) * LANES, paired)


@serial
def _convolve_tiles(x: Array, filters: Array, out: Array, room: tuple, sizes: tuple, first: int, end: int) -> None:
    """`given` and `words` are the same memory, as single values and as what the products read."""
    given, words, made = room
    side, width, block, depth, pitch = sizes
    channels, outputs, planes, step = x.shape[3], out.shape[3], len(made), filters.shape[2]
    zeros, unused = np.zeros(channels, x.dtype), np.empty(outputs, x.dtype)
    per_word = given.shape[1] // words.shape[1]
    for start in range(first, end, block):
        count, corner = min(block, end - start), _first_tile(x, start, side)
        for row in range(count):
            at = row * pitch * per_word
            spread_input(x, zeros, _with_halo(corner), 0, channels, given, at, given.shape[1], filters, 0)
            corner = _next_tile(x, corner, side)
        for strip in range(len(filters)):
            for plane in range(planes):
                at, shape = (strip * planes + plane) * step, (count, depth, width)
                ahead = (at + step) % filters.size
                multiply(
                    words, plane * words.shape[1], (pitch, 1), filters, at, made, plane * made.shape[1], shape, ahead
                )
                # The products leave the memory idle, so the next block's pixels come in between them.
                for _ in range(plane * count // planes, (plane + 1) * count // planes if strip == 0 else 0):
                    _fetch(x, (corner[0], corner[1] + 1, corner[2]), side)
                    _fetch(out, corner, side)
                    corner = _next_tile(x, corner, side)
            corner, c = _first_tile(x, start, side), strip * width
            for row in range(count):
                collect_output(
                    out, unused, corner, c, min(c + width, outputs), made, row * width, made.shape[1], filters, 0
                )
                corner = _next_tile(x, corner, side)


@threaded
def _convolve(
    x: Array, filters: Array, out: Array, given: Array, words: Array, made: Array, sizes: tuple, tiles: int
) -> None:
    parts = len(made)
    for task in prange(parts):
        part = np.intp(task)
        room = given[part], words[part], made[part]
        _convolve_tiles(x, filters, out, room, sizes, tiles * part // parts, tiles * (part + 1) // parts)


@serial
def _correlate_tiles(x: Array, grad: Array, sums: Array, room: tuple, sizes: tuple, share: tuple) -> None:
    """Add to sums [K, 3, 3, C] what tiles `first` to `end` give for the output channels from `low` on."""
    given, grads, made = room
    side, width, grad_width, block, paired = sizes
    first, end, low = share
    channels, outputs, planes = x.shape[3], grad.shape[3], len(made)
    zeros, high = np.zeros(max(channels, outputs), x.dtype), min(outputs, low + len(grads) * grad_width)
    step, grad_step, unused = given.shape[2], grads.shape[2], made[0]
    for start in range(first, end, block):
        count, corner = min(block, end - start), _first_tile(x, start, side)
        for row in range(count):
            for c in range(0, channels, width):
                at = c // width * planes * step + (row >> paired) * width
                spread_input(x, zeros, _with_halo(corner), c, min(c + width, channels), given, at, step, given, row)
            for k in range(low, high, grad_width):
                at = (k - low) // grad_width * planes * grad_step + (row >> paired) * grad_width
                spread_output(grad, zeros, corner, k, min(k + grad_width, high), grads, at, grad_step, given, row)
            corner = _next_tile(x, corner, side)
        for c in range(0, channels, width):
            for k in range(low, high, grad_width):
                shape = min(grad_width, high - k), (count + paired) >> paired, width
                for plane in range(planes):
                    left, at = (
                        ((k - low) // grad_width * planes + plane) * grad_step,
                        (c // width * planes + plane) * step,
                    )
                    multiply(grads, left, (1, grad_width), given, at, made, plane * made.shape[1], shape, at + step)
                    for _ in range(
                        plane * count // planes, (plane + 1) * count // planes if c == 0 and k == low else 0
                    ):
                        _fetch(x, (corner[0], corner[1] + 1, corner[2]), side)
                        _fetch(grad, corner, side)
                        corner = _next_tile(x, corner, side)
                for row in range(shape[0]):
                    last = min(c + width, channels)
                    add_to_weight(sums, unused, (k + row, 0, 0), c, last, made, row * width, made.shape[1], given, 0)


@threaded
def _correlate(
    x: Array, grad: Array, sums: Array, given: Array, grads: Array, made: Array, sizes: tuple, tiles: int
) -> None:
    parts = len(sums)
    for task in prange(len(made)):
        group, part = divmod(np.intp(task), parts)
        share = tiles * part // parts, tiles * (part + 1) // parts, group * grads.shape[1] * sizes[2]
        _correlate_tiles(x, grad, sums[part], (given[task], grads[task], made[task]), sizes, share)


class _Layout:
    """The tiles and planes of images [N, H, W, C]."""

    def __init__(self, x: Tensor) -> None:
        self.like, self.paired = x, int(x.dtype == torch.bfloat16)
        self.side, self.word = (2, torch.uint32) if self.paired else (4, torch.float32)
        self.tiles = x.shape[0] * math.ceil(x.shape[1] / self.side) * math.ceil(x.shape[2] / self.side)

    def planes(self, counts: tuple[int, ...], words: int, dtype: torch.dtype | None = None) -> Tensor:
        vectors = math.ceil(words / LANES) + 1 | 1
        return empty(self.like, (*counts, (self.side + 2) ** 2, vectors * LANES), dtype or self.word)


def _apply(x: Tensor, weight: Tensor, turned: bool) -> Tensor:
    layout, channels, outputs = _Layout(x), x.shape[3], weight.shape[3 if turned else 0]
    (count, width), depth = strips(outputs), math.ceil(channels / (1 + layout.paired))
    filters = layout.planes((count,), depth * width)
    launch(_prepare, weight, filters, width, turned, layout.paired)
    parts = min(torch.get_num_threads(), math.ceil(layout.tiles / ROW_MULTIPLE))
    # Filters that outgrow the cache are read less often.
    block = _BLOCK * (1 if filters.nbytes < 2**19 else 2 if filters.nbytes < 2**22 else 4)
    pitch = LANES * (math.ceil(depth / LANES) | (depth > 128))
    words, made = layout.planes((parts,), block * pitch), layout.planes((parts,), block * width, torch.float32)
    out = empty(x, (*x.shape[:3], outputs))
    sizes = layout.side, width, block, depth, pitch
    launch(_convolve, x, filters, out, words.view(x.dtype), words, made, sizes, layout.tiles)
    return out.movedim(-1, 1)


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    layout, channels, outputs, threads = _Layout(x), x.shape[3], grad.shape[3], torch.get_num_threads()
    (count, width), (grad_count, grad_width) = strips(channels), strips(outputs)
    # Threads share out the tiles while each has enough to pay for sums of its own, and then the output channels.
    parts = max(1, min(threads, layout.tiles // channels))
    own = math.ceil(grad_count / (threads // parts))
    tasks, depth = parts * math.ceil(grad_count / own), 32 if channels + outputs <= 128 else 64
    given, grads = layout.planes((tasks, count), depth * width), layout.planes((tasks, own), depth * grad_width)
    made = layout.planes((tasks,), (grad_width + ROW_MULTIPLE) * width, torch.float32)
    sums = empty(x, (parts, outputs, 3, 3, channels), torch.float32).zero_()
    sizes = layout.side, width, grad_width, depth << layout.paired, layout.paired
    launch(_correlate, x, grad, sums, given, grads, made, sizes, layout.tiles)
    return (sums.sum(0) if parts > 1 else sums[0]).movedim(-1, 1)


def suits(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the layer is wide enough, and the batch large enough, to pay for the transforms."""
    widths, pixels = weight.shape[:2], x.shape[0] * x.shape[2] * x.shape[3]
    fits = all(width >= LANES and width % (2 if HAS_AVX512 else LANES) == 0 for width in widths)
    served = dtype == torch.float32 or HAS_BFLOAT16
    return fits and served and min(x.shape[2:]) >= 3 and pixels >= 512 and pixels * widths.numel() >= 2**22


def cost(x: Tensor) -> float:
    """The time in float32 over that of direct sums, as fitted on Intel's AVX-512. Part of it is fixed: the weights'."""
    pixels = x.shape[0] * x.shape[2] * x.shape[3]
    return (0.42 + 400 / pixels) * 16 * _Layout(x.movedim(1, -1)).tiles / pixels


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """x [N, C, H, W] and weight [K, C, 3, 3], with stride 1 and padding 1."""
    return _apply(as_rows(x), as_rows(weight).float(), False)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad = as_rows(grad)
    grad_weight = _weight_gradient(as_rows(x), grad) if want_weight else None
    return _apply(grad, as_rows(weight).float(), True) if want_x else None, grad_weight
