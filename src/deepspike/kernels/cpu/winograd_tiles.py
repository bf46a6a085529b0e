"""Winograd's transforms: patches of channels-last images to 36 planes, and the adjoint way back."""

from typing import Any

import numpy as np
from numba import types
from numpy.polynomial.polynomial import polyfromroots

from deepspike.kernels.cpu.launch import serial
from deepspike.kernels.cpu.simd import FLOATS, LANES, address, call_llvm, intrinsic, load, splat, store

Array = np.ndarray

TILE = 4
PLANES = 36
# The side of the patch that a tile takes from each kind of tensor.
INPUT, OUTPUT, WEIGHT = 6, 4, 3


def _toom_cook() -> dict[int, Array]:
    """Bᵀ, A and G by patch side, each [6, side]. These points round less than the usual 0, ±1, ±2."""
    points = np.array([0, 0.625, -0.625, 1.5, -1.5])
    others = [np.delete(points, i) for i in range(len(points))]
    spacing = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])

    def powers(side: int, divisors: Array) -> Array:
        return np.vstack([np.vander(points, side, increasing=True) / divisors[:, None], np.eye(side)[-1]])

    return {
        INPUT: np.array([np.append(polyfromroots(rest), 0) for rest in others] + [polyfromroots(points)]),
        OUTPUT: powers(OUTPUT, np.ones(len(points))),
        WEIGHT: powers(WEIGHT, spacing),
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
def move_tiles(images: Array, planes: Array, side: int, first: int, end: int, row: int, collect: bool) -> None:
    """Spread tiles `first` to `end` of images [N, H, W, C] over planes [36, ≥ rows·C] from `row` on.

    With `collect`, go the other way. An image's tiles must then come in order, from one thread.
    """
    _, height, width, channels = images.shape
    rows, columns = (height + TILE - 1) // TILE, (width + TILE - 1) // TILE
    halo = 1 if side == INPUT else 0
    patch = np.empty(PLANES * LANES, np.float32)
    for tile in range(first, end):
        image = tile // (rows * columns)
        top, left = tile // columns % rows * TILE - halo, tile % columns * TILE - halo
        first_i, end_i = max(0, -top), min(side, height - top)
        first_j, end_j = max(0, -left), min(side, width - left)
        if not collect and (end_i - first_i < side or end_j - first_j < side):
            for place in range(0, PLANES * LANES, LANES):
                store(patch, place, LANES, splat(0))
        for c in range(0, channels, LANES):
            at = (row + tile - first) * channels + c
            corner = ((image * height + top) * width + left) * channels + c
            if collect:
                _from_planes(side, planes, at, planes.shape[1], patch, 0, LANES)
            for i in range(first_i, end_i):
                # Input patches overlap: add to what the tiles above and to the left have written.
                written = 0 if not halo else side if i < 2 and top > 0 else 2 if left > 0 else 0
                for j in range(first_j, end_j):
                    pixel, place = corner + (i * width + j) * channels, (i * side + j) * LANES
                    if collect:
                        before = load(images, pixel, LANES) if j < written else splat(0)
                        store(images, pixel, LANES, before + load(patch, place, LANES))
                    else:
                        store(patch, place, LANES, load(images, pixel, LANES))
            if not collect:
                _to_planes(side, patch, 0, LANES, planes, at, planes.shape[1])
