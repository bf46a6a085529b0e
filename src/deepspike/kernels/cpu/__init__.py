"""Numba kernels for float32 and bfloat16. `kernels.ops` describes their arguments."""

from typing import Any

import torch
from torch import Tensor

from deepspike.kernels.convolution import Library
from deepspike.kernels.cpu import winograd
from deepspike.kernels.cpu.fire import fire_backward, fire_forward
from deepspike.kernels.cpu.moments import add_affine, moments_forward
from deepspike.kernels.cpu.pooling import pool_backward, pool_forward

__all__ = [
    "add_affine",
    "convolution_method",
    "fire_backward",
    "fire_forward",
    "moments_forward",
    "pool_backward",
    "pool_forward",
]


def convolution_method(
    x: Tensor, weight: Tensor, library: Library, dtype: torch.dtype, training: bool
) -> Any:
    """The fastest way to run this convolution in `dtype`: anything with `Library`'s two methods."""
    same_3x3 = weight.shape[2:] == (3, 3) and library == Library((1, 1), (1, 1), (1, 1), 1)
    # Winograd's sums round a few times more than direct ones, so evaluation stays direct.
    if training and dtype == torch.float32 and same_3x3 and winograd.suits(x, weight):
        return winograd
    return library
