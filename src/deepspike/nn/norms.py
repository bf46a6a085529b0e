"""Norms of sequences [T, B, C, ...]. Each only works out a scale and a shift, so that a neuron can apply them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from deepspike.errors import InputError
from deepspike.kernels import backend, fused, reference
from deepspike.kernels.dynamics import Dynamics
from deepspike.kernels.fused import Moments


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grad)


def _over_ranks(mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The moments and count of all ranks' values together, in one exchange. Ranks may hold unequal batches."""
    wide = mean.double()  # the variance below is a difference of large squares
    sums = _SumOverRanks.apply(count * torch.stack([torch.ones_like(wide), wide, variance + wide * wide]))
    joint_mean, joint_square = sums[1:] / sums[0]
    joint_variance = (joint_square - joint_mean * joint_mean).clamp_min(0)
    return joint_mean.to(mean.dtype), joint_variance.to(mean.dtype), sums[0].detach()


class BatchNorm(nn.Module):
    """Batch norm whose statistics pool time, batch and space."""

    running_mean: Tensor
    running_var: Tensor
    synchronised = False

    def __init__(self, channels: int, *, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.channels, self.eps, self.momentum = channels, eps, momentum
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def scale_and_shift(self, x: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
        """The [1, C] tables that normalise x. In training this also updates the running statistics."""
        if x.ndim < 3 or x.shape[2] != self.channels:
            raise InputError(f"This norm takes [T, B, {self.channels}, ...], not {list(x.shape)}.")
        if self.training:
            count: Any = x.numel() // self.channels
            mean, variance = moments(1)
            if self.synchronised and distributed.is_initialized():
                mean, variance, count = _over_ranks(mean, variance, count)
            elif count < 2:
                raise InputError(
                    "A norm cannot train on one value per channel: use a larger batch, or eval()."
                )
            with torch.no_grad():
                unbiased = variance * (count / (count - 1))
                for running, batch in (self.running_mean, mean), (self.running_var, unbiased):
                    running.lerp_(batch[0].to(running.dtype), self.momentum)
        else:
            mean, variance = self.running_mean[None], reference.widen(self.running_var[None])
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale

    def forward(self, x: Tensor) -> Tensor:
        if backend.serves(x):
            return fused.fire(x, Dynamics(), norm=self.scale_and_shift)
        return reference.affine(x, *self.scale_and_shift(x, partial(reference.moments, x))).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.channels}, eps={self.eps}"


def _norms(model: nn.Module) -> list[BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, BatchNorm)]


def synchronise_norms(model: nn.Module, enabled: bool = True) -> None:
    """Make the norms of `model` pool their training statistics over the ranks of the default process group."""
    for norm in _norms(model):
        norm.synchronised = enabled


@contextmanager
def norm_momentum(model: nn.Module, momentum: float) -> Iterator[None]:
    """Give every norm of `model` this momentum until the block ends."""
    before = {norm: norm.momentum for norm in _norms(model)}
    try:
        for norm in before:
            norm.momentum = momentum
        yield
    finally:
        for norm, value in before.items():
            norm.momentum = value
