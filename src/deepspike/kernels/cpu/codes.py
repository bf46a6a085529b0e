"""Rounding activations to the values that a train of spikes can stand for, in one pass."""

import numpy as np
from numba import prange
from torch import Tensor

from deepspike.kernels.cpu.launch import as_array, launch, repeat_channels, split, starts_of_part, threaded
from deepspike.kernels.cpu.simd import LANES, absolute, floor, load, store, where

Array = np.ndarray


@threaded
def _round_to_codes(x: Array, units: Array, offsets: Array, most: float, signed: bool, out: Array, parts: int) -> None:
    size, span = len(x), len(units)
    for part in prange(parts):
        for start in starts_of_part(np.intp(part), parts, size, span):
            for j in range(0, min(span, size - start), LANES):
                count, unit = size - start - j, load(units, j, LANES)
                value = load(x, start + j, count) / unit + load(offsets, j, LANES)
                code = floor(absolute(value) + 0.5)
                code = where(code > most, most, code)
                below = 0.0 - code
                code = where(value < 0.0, below, code) if signed else where(value < 0.0, 0.0, code)
                store(out, start + j, count, code * unit)


def round_to_codes(x: Tensor, units: Tensor, offsets: Tensor, most: float, signed: bool, out: Tensor) -> None:
    """out = unit · clip(round(x/unit + offset), 0 or −most, most), for contiguous x [..., C]. Ties round outwards."""
    span, parts = split(x.numel(), len(units))
    tables = repeat_channels(as_array(units), span), repeat_channels(as_array(offsets), span)
    launch(_round_to_codes, x.view(-1), *tables, float(most), signed, out.view(-1), parts)
