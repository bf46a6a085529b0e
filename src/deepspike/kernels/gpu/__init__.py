"""Triton kernels for float32, bfloat16 and float16, on CUDA and ROCm.

`kernels.ops` and `kernels.training` call either back end by these names, and describe the arguments.
"""

from deepspike.kernels.gpu.fire import expand, fire_backward, fire_forward, recharge
from deepspike.kernels.gpu.moments import add_affine, measure
from deepspike.kernels.gpu.pooling import pool_backward, pool_forward
from deepspike.kernels.gpu.tables import differentiate, normalise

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
