"""Numba kernels for float32 and bfloat16.

`kernels.ops` and `kernels.training` call either back end by these names, and describe the arguments.
"""

from deepspike.kernels.cpu.counts import expand
from deepspike.kernels.cpu.fire import fire_backward, fire_forward, recharge
from deepspike.kernels.cpu.moments import add_affine, measure
from deepspike.kernels.cpu.pooling import pool_backward, pool_forward
from deepspike.kernels.cpu.tables import differentiate, normalise

__all__ = [
    "add_affine",
    "differentiate",
    "expand",
    "fire_backward",
    "fire_forward",
    "measure",
    "normalise",
    "pool_backward",
    "pool_forward",
    "recharge",
]
