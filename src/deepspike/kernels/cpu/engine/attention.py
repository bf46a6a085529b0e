"""KᵀV for each image and head. It then serves as the weights of a pointwise layer on Q."""

import math

import numpy as np
import torch
from numba import prange

from deepspike.kernels.cpu.engine.sums import SLACK, dense
from deepspike.kernels.cpu.launch import aligned_floats, run, serial, threaded
from deepspike.kernels.cpu.simd import LANES, load, store
from deepspike.kernels.memory import empty_array

Array = np.ndarray


@serial
def _multiply_part(key: Array, value: Array, out: Array, part: int, parts: int) -> None:
    (images, tokens, channels), (tasks, narrow, width) = value.shape, out.shape
    heads = tasks // images
    wide, zero = channels // heads, np.intp(0)
    keys, values = aligned_floats(narrow * tokens), aligned_floats(tokens * width).reshape(tokens, width)
    sums, offsets = aligned_floats((narrow + SLACK) * width), np.zeros(narrow + SLACK, np.intp)
    for i in range(narrow):
        offsets[i] = i * tokens
    for task in range(tasks * part // parts, tasks * (part + 1) // parts):
        image, head = task // heads, task % heads
        for token in range(tokens):
            for j in range(0, wide, LANES):
                at = (image * tokens + token) * channels + head * wide + j
                store(values, token * width + j, LANES, load(value, at, wide - j))
            for i in range(narrow):
                keys[np.uintp(i * tokens + token)] = key[image, token, np.uintp(head * narrow + i)]
        dense(sums, keys, offsets, values, (narrow, zero, zero, tokens), (np.intp(1), tokens, zero), np.bool_(False))
        for j in range(0, narrow * width, LANES):
            store(out, task * narrow * width + j, LANES, load(sums, j, LANES))


@threaded
def _multiply(key: Array, value: Array, out: Array, parts: int) -> None:
    for part in prange(parts):
        _multiply_part(key, value, out, np.intp(part), parts)


def memories(key: Array, value: Array, heads: int) -> Array:
    """From contiguous bytes [images, tokens, C], floats [images·heads, K's head width, V's padded to whole vectors]."""
    width = LANES * math.ceil(value.shape[2] / heads / LANES)
    out = empty_array((len(value) * heads, key.shape[2] // heads, width), np.float32)
    run(_multiply, key, value, out, torch.get_num_threads())
    return out
