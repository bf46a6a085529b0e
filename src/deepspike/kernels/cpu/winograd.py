"""3×3 convolution by Winograd's F(4×4, 3×3): a quarter of the multiplications, forward and backward.

For each 4×4 tile of the output, Y = Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·x·B)]·A. Summed over input channels, each of the 36
products is a matrix multiplication, which PyTorch does. The kernels here only move images to those 36
planes (`_spread`) and back (`_collect`). Each is the other's adjoint, so they also give both gradients.
"""

import math
import threading
from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.extending import intrinsic
from numpy.polynomial.polynomial import polyfromroots
from torch import Tensor

from deepspike.kernels.cpu.launch import launch, serial, threaded
from deepspike.kernels.cpu.simd import FLOATS, LANES, address, call_llvm, load, splat, store
from deepspike.kernels.memory import empty

Array = np.ndarray

_TILE = 4
_PLANES = 36
# The side of the patch that a tile takes from each kind of tensor.
_INPUT, _OUTPUT, _WEIGHT = 6, 4, 3
# Images go through in groups whose planes fit the last-level cache, but with enough tiles to pay for
# reading the weights.
_GROUP_BYTES = 6 << 20
_MIN_GROUP_TILES = 256


def _toom_cook() -> dict[int, Array]:
    """Bᵀ, A and G by patch side, each [6, side]. These points round less than the usual 0, ±1, ±2."""
    points = np.array([0, 0.625, -0.625, 1.5, -1.5])
    others = [np.delete(points, i) for i in range(len(points))]
    spacing = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])

    def powers(side: int, divisors: Array) -> Array:
        return np.vstack([np.vander(points, side, increasing=True) / divisors[:, None], np.eye(side)[-1]])

    return {
        _INPUT: np.array([np.append(polyfromroots(rest), 0) for rest in others] + [polyfromroots(points)]),
        _OUTPUT: powers(_OUTPUT, np.ones(len(points))),
        _WEIGHT: powers(_WEIGHT, spacing),
    }


def _transform(matrices: dict[int, Array]) -> Any:
    """A Numba function that writes M·P·Mᵀ, for a square P of vectors, as straight code without M's zeros."""

    def product(builder: Any, matrix: Array, lines: list[list[Any]]) -> list[list[Any]]:
        def dot(factors: Array, line: list[Any]) -> Any:
            terms = [(factor, value) for factor, value in zip(factors, line, strict=True) if factor]
            (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
            total = builder.fmul(value, FLOATS(float(factor)))
            for factor, value in rest:
                total = call_llvm(builder, "fmuladd", value, FLOATS(float(factor)), total)
            return total

        return [list(line) for line in zip(*([dot(row, line) for row in matrix] for line in lines), strict=True)]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def slot(argument: int, place: int) -> Any:
            array, start, stride = values[argument : argument + 3]
            index = builder.add(start, builder.mul(stride, stride.type(place)))
            return address(context, builder, signature.args[argument], array, index)

        for side, matrix in matrices.items():
            with builder.if_then(builder.icmp_signed("==", values[0], values[0].type(side))):
                n = matrix.shape[1]
                square = [[builder.load(slot(1, i * n + j), align=4) for j in range(n)] for i in range(n)]
                result = product(builder, matrix, product(builder, matrix, square))
                for place, value in enumerate(value for line in result for value in line):
                    builder.store(value, slot(4, place), align=4)

    @intrinsic
    def transform(_: Any, side: Any, source: Any, at: Any, step: Any, target: Any, to: Any, gap: Any) -> Any:
        n = types.intp
        return types.void(n, source, n, n, target, n, n), generate

    return transform


_MATRICES = _toom_cook()
_to_planes = _transform(_MATRICES)
_from_planes = _transform({side: matrix.T for side, matrix in _MATRICES.items()})


@serial
def _move_image(images: Array, planes: Array, side: int, image: int, lanes: range, collect: bool) -> None:
    """Move the channels starting at `lanes` of one image [H, W, C] to its rows of planes, or back."""
    _, height, width, channels = images.shape
    rows, columns = (height + _TILE - 1) // _TILE, (width + _TILE - 1) // _TILE
    plane = planes.shape[1] * channels
    halo = 1 if side == _INPUT else 0
    patch = np.empty(_PLANES * LANES, np.float32)
    for tile in range(rows * columns):
        top, left = tile // columns * _TILE - halo, tile % columns * _TILE - halo
        first_i, end_i = max(0, -top), min(side, height - top)
        first_j, end_j = max(0, -left), min(side, width - left)
        if not collect and (end_i - first_i < side or end_j - first_j < side):
            patch[:] = 0
        for c in lanes:
            row = (image * rows * columns + tile) * channels + c
            corner = ((image * height + top) * width + left) * channels + c
            if collect:
                _from_planes(side, planes, row, plane, patch, 0, LANES)
            for i in range(first_i, end_i):
                for j in range(first_j, end_j):
                    pixel, place = corner + (i * width + j) * channels, (i * side + j) * LANES
                    if collect:
                        # Input patches overlap: add to what the tiles above and to the left have written.
                        written = halo and ((i < 2 and top > 0) or (j < 2 and left > 0))
                        before = load(images, pixel, LANES) if written else splat(0)
                        store(images, pixel, LANES, before + load(patch, place, LANES))
                    else:
                        store(patch, place, LANES, load(images, pixel, LANES))
            if not collect:
                _to_planes(side, patch, 0, LANES, planes, row, plane)


@threaded
def _move(images: Array, planes: Array, side: int, shares: int, collect: bool) -> None:
    vectors = images.shape[3] // LANES
    for task in prange(len(images) * shares):
        image, share = divmod(np.intp(task), shares)
        lanes = range(vectors * share // shares * LANES, vectors * (share + 1) // shares * LANES, LANES)
        _move_image(images, planes, side, image, lanes, collect)


class _Workspace(threading.local):
    """Planes are large and short-lived, so each thread keeps its buffers instead of faulting in new ones."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}

    def planes(self, name: str, images: Tensor) -> Tensor:
        """Room for the planes [36, tiles, C] of `images` [N, H, W, C]."""
        shape = (_PLANES, len(images) * _tiles(images), images.shape[3])
        if name not in self.buffers or len(self.buffers[name]) < math.prod(shape):
            with torch.inference_mode(False):
                self.buffers[name] = empty(images, (math.prod(shape),))
        return self.buffers[name][: math.prod(shape)].view(shape)


_workspace = _Workspace()


def _tiles(images: Tensor) -> int:
    return math.ceil(images.shape[1] / _TILE) * math.ceil(images.shape[2] / _TILE)


def _shares(images: Tensor) -> int:
    """Into how many runs of channels to cut each image, so that the threads get equal work."""
    threads = torch.get_num_threads()
    return 1 if len(images) >= 4 * threads else threads // math.gcd(threads, len(images))


def _spread(images: Tensor, side: int, name: str) -> Tensor:
    planes = _workspace.planes(name, images)
    launch(_move, images, planes, side, _shares(images), False)
    return planes


def _collect(planes: Tensor, side: int, images: Tensor) -> None:
    launch(_move, images, planes, side, _shares(images), True)


def _groups(x: Tensor, out_channels: int) -> list[slice]:
    tiles = max(_MIN_GROUP_TILES, _GROUP_BYTES // (4 * _PLANES * (x.shape[3] + out_channels)))
    count = math.ceil(len(x) * _tiles(x) / tiles)
    size = math.ceil(len(x) / count)
    size += size % 2
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether the layer is wide enough, and the batch large enough, to pay for the transforms."""
    widths = weight.shape[:2]
    pixels = len(x) * x.shape[2] * x.shape[3]
    wide = all(width % LANES == 0 and width >= 32 for width in widths)
    return wide and min(x.shape[2:]) >= 3 and pixels >= 512 and pixels * math.prod(widths) >= 2**24


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """Float32 x [N, C, H, W] and weight [K, C, 3, 3], with stride 1 and padding 1."""
    x = _rows(x)
    out = empty(x, (*x.shape[:3], len(weight)))
    filters = _spread(_rows(weight), _WEIGHT, "weight")
    for group in _groups(x, len(weight)):
        planes = _spread(x[group], _INPUT, "input")
        products = torch.bmm(planes, filters.mT, out=_workspace.planes("output", out[group]))
        _collect(products, _OUTPUT, out[group])
    return out.movedim(-1, 1)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    x, weight, grad = _rows(x), _rows(weight), _rows(grad)
    grad_x, grad_weight = empty(x, x.shape), empty(weight, weight.shape)
    filters = _spread(weight, _WEIGHT, "weight")
    grad_filters = _workspace.planes("weight gradient", weight)
    for group in _groups(x, len(weight)):
        grad_products = _spread(grad[group], _OUTPUT, "output")
        if want_weight:
            planes = _spread(x[group], _INPUT, "input")
            grad_filters.baddbmm_(grad_products.mT, planes, beta=1 if group.start else 0)
        if want_x:
            grad_planes = torch.bmm(grad_products, filters, out=_workspace.planes("input", x[group]))
            _collect(grad_planes, _INPUT, grad_x[group])
    if want_weight:
        _collect(grad_filters, _WEIGHT, grad_weight)
    return grad_x.movedim(-1, 1) if want_x else None, grad_weight.movedim(-1, 1) if want_weight else None
