"""3×3 convolution by Winograd's F(4×4, 3×3): a quarter of the multiplications, forward and backward.

For each 4×4 tile of the output, Y = Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·x·B)]·A. Summed over input channels, each of the 36
products is a matrix multiplication. Both gradients are the same steps, transposed.

A narrow layer is bound by moving its planes, so each thread takes a block of tiles through every step
inside its own cache. A wide layer is bound by its weights, so all threads take each step together.
"""

import math
import threading

import numpy as np
import torch
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import aligned_floats, launch, serial, threaded
from deepspike.kernels.cpu.simd import LANES, load, multiply_add, splat, store
from deepspike.kernels.cpu.winograd_tiles import INPUT, OUTPUT, PLANES, TILE, WEIGHT, move_tiles
from deepspike.kernels.memory import empty

Array = np.ndarray

_ROWS = 6  # six vectors of sums fill twelve of AVX2's sixteen registers
_BLOCK = 24
_WIDE_GROUP_TILES = 512


@serial
def _multiply(
    a: Array, a_steps: tuple[int, int], b: Array, b_steps: tuple[int, int], c: Array, shape: tuple, add: bool
) -> None:
    """C = A·B, or C += A·B, in each plane. `shape` is (rows, depth, columns); rows round up to six.

    Steps are in elements: A's between rows and along the depth, B's along the depth and between vectors.
    """
    rows, depth, columns = shape
    down = a_steps[0]
    for plane in range(PLANES):
        left = a[plane]
        for j in range(0, columns, LANES):
            for i in range(0, rows, _ROWS):
                s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
                at, source = i * down, plane * b.shape[1] + j // LANES * b_steps[1]
                for _ in range(depth):
                    vector = load(b, source, LANES)
                    s0 = multiply_add(left[np.uintp(at)], vector, s0)
                    s1 = multiply_add(left[np.uintp(at + down)], vector, s1)
                    s2 = multiply_add(left[np.uintp(at + 2 * down)], vector, s2)
                    s3 = multiply_add(left[np.uintp(at + 3 * down)], vector, s3)
                    s4 = multiply_add(left[np.uintp(at + 4 * down)], vector, s4)
                    s5 = multiply_add(left[np.uintp(at + 5 * down)], vector, s5)
                    at, source = at + a_steps[1], source + b_steps[0]
                target = plane * c.shape[1] + i * columns + j
                if add:
                    s0 = s0 + load(c, target, LANES)
                    s1 = s1 + load(c, target + columns, LANES)
                    s2 = s2 + load(c, target + 2 * columns, LANES)
                    s3 = s3 + load(c, target + 3 * columns, LANES)
                    s4 = s4 + load(c, target + 4 * columns, LANES)
                    s5 = s5 + load(c, target + 5 * columns, LANES)
                store(c, target, LANES, s0)
                store(c, target + columns, LANES, s1)
                store(c, target + 2 * columns, LANES, s2)
                store(c, target + 3 * columns, LANES, s3)
                store(c, target + 4 * columns, LANES, s4)
                store(c, target + 5 * columns, LANES, s5)


@serial
def _run_blocks(
    source: Array, filters: Array, target: Array, x: Array, grad_filters: Array, back: bool, first: int, end: int
) -> None:
    """Forward, `source` is x and `target` the output. `back`, they are the gradients of the output and of x.

    An empty `target` or `grad_filters` is not computed.
    """
    depth, width = source.shape[3], x.shape[3] if back else target.shape[3]
    # The spare vector keeps the planes out of each other's cache sets.
    given = aligned_floats(PLANES * (_BLOCK * depth + LANES)).reshape(PLANES, -1)
    made = aligned_floats(PLANES * (_BLOCK * width + LANES)).reshape(PLANES, -1)
    # Plain values, since Numba would compile a callee anew for each literal.
    zero, one, wide, small = np.intp(0), np.intp(1), np.intp(INPUT), np.intp(OUTPUT)
    lanes, no, yes = np.intp(LANES), np.bool_(False), np.bool_(True)
    for start in range(first, end, _BLOCK):
        stop = min(end, start + _BLOCK)
        move_tiles(source, given, small if back else wide, start, stop, zero, no)
        if grad_filters.size:
            move_tiles(x, made, wide, start, stop, zero, no)
            _multiply(given, (one, depth), made, (width, lanes), grad_filters, (depth, stop - start, width), yes)
        if target.size:
            _multiply(given, (depth, one), filters, (lanes, depth * LANES), made, (stop - start, depth, width), no)
            move_tiles(target, made, wide if back else small, start, stop, zero, yes)


@threaded
def _run_narrow(
    source: Array, filters: Array, target: Array, x: Array, grad_filters: Array, back: bool, tiles: int
) -> None:
    parts, images = len(grad_filters), len(source)
    for task in prange(parts):
        part = np.intp(task)
        first, end = images * part // parts * tiles, images * (part + 1) // parts * tiles
        _run_blocks(source, filters, target, x, grad_filters[part], back, first, end)


@threaded
def _move(images: Array, planes: Array, side: int, tiles: int, collect: bool, parts: int) -> None:
    for task in prange(parts):
        part = np.intp(task)
        first, end = len(images) * part // parts * tiles, len(images) * (part + 1) // parts * tiles
        move_tiles(images, planes, side, first, end, first, collect)


class _Workspace(threading.local):
    """Planes are large and short-lived, so each thread keeps its buffers instead of faulting in new ones."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}

    def get(self, name: str, like: Tensor, *shape: int) -> Tensor:
        if name not in self.buffers or len(self.buffers[name]) < math.prod(shape):
            with torch.inference_mode(False):
                self.buffers[name] = empty(like, (math.prod(shape),))
        return self.buffers[name][: math.prod(shape)].view(shape)

    def planes(self, name: str, images: Tensor) -> Tensor:
        """Room for the planes [36, tiles, C] of `images` [N, H, W, C]."""
        return self.get(name, images, PLANES, len(images) * _tiles(images), images.shape[3])


_workspace = _Workspace()


def _tiles(images: Tensor) -> int:
    return math.ceil(images.shape[1] / TILE) * math.ceil(images.shape[2] / TILE)


def _parts(images: Tensor) -> int:
    return min(len(images), torch.get_num_threads())


def _spread(images: Tensor, side: int, name: str) -> Tensor:
    planes = _workspace.planes(name, images)
    launch(_move, images, planes.flatten(1), side, _tiles(images), False, _parts(images))
    return planes


def _collect(planes: Tensor, side: int, images: Tensor) -> None:
    launch(_move, images, planes.flatten(1), side, _tiles(images), True, _parts(images))


def _is_narrow(x: Tensor, weight: Tensor) -> bool:
    """Whether each thread has enough tiles to pay for reading all the filters, and for its own gradient."""
    channels = math.sqrt(weight.shape[0] * weight.shape[3])
    return channels <= 192 and len(x) * _tiles(x) >= _parts(x) * channels / 2


def _packed_filters(weight: Tensor) -> Tensor:
    """Planes of weight [depth, 3, 3, width] in the order that `_multiply` reads: one vector's depth at a time."""
    strips = weight.unflatten(3, (-1, LANES)).movedim(3, 0).contiguous().flatten(0, 1)
    return _spread(strips, WEIGHT, "weight").flatten(1)


def _groups(x: Tensor) -> list[slice]:
    size = max(torch.get_num_threads(), math.ceil(_WIDE_GROUP_TILES / _tiles(x)))
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether the layer is wide enough, and the batch large enough, to pay for the transforms."""
    widths = weight.shape[:2]
    pixels = len(x) * x.shape[2] * x.shape[3]
    whole_vectors = all(width % LANES == 0 for width in widths)
    busy = 2 * len(x) > torch.get_num_threads()
    return whole_vectors and busy and min(x.shape[2:]) >= 3 and pixels >= 512 and pixels * widths.numel() >= 2**24


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """Float32 x [N, C, H, W] and weight [K, C, 3, 3], with stride 1 and padding 1."""
    x, weight = _rows(x), _rows(weight)
    out = empty(x, (*x.shape[:3], len(weight)))
    if _is_narrow(x, weight):
        filters = _packed_filters(weight.transpose(0, 3))
        launch(_run_narrow, x, filters, out, x, x.new_empty(_parts(x), 0, 0), False, _tiles(x))
    else:
        filters = _spread(weight, WEIGHT, "weight")
        for group in _groups(x):
            planes = _spread(x[group], INPUT, "input")
            products = torch.bmm(planes, filters.mT, out=_workspace.planes("output", out[group]))
            _collect(products, OUTPUT, out[group])
    return out.movedim(-1, 1)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    x, weight, grad = _rows(x), _rows(weight), _rows(grad)
    grad_x = empty(x, x.shape if want_x else (0, 0, 0, 0))
    if _is_narrow(x, weight):
        room = (len(weight) + _ROWS) * x.shape[3] if want_weight else 0
        sums = _workspace.get("weight gradient", x, _parts(x), PLANES, room).zero_()
        launch(_run_narrow, grad, _packed_filters(weight), grad_x, x, sums, True, _tiles(x))
        grad_filters = sums[0]
        for other in sums[1:]:
            grad_filters += other
    else:
        filters = _spread(weight, WEIGHT, "weight")
        grad_filters = _workspace.planes("weight gradient", weight)
        for group in _groups(x):
            grad_products = _spread(grad[group], OUTPUT, "output")
            if want_weight:
                planes = _spread(x[group], INPUT, "input")
                grad_filters.baddbmm_(grad_products.mT, planes, beta=1 if group.start else 0)
            if want_x:
                grad_planes = torch.bmm(grad_products, filters, out=_workspace.planes("input", x[group]))
                _collect(grad_planes, INPUT, grad_x[group])
    grad_weight = empty(weight, weight.shape)
    if want_weight:
        _collect(grad_filters, WEIGHT, grad_weight)
    return grad_x.movedim(-1, 1) if want_x else None, grad_weight.movedim(-1, 1) if want_weight else None
