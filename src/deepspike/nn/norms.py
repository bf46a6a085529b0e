"""Norms of sequences [T, B, C, ...]. Each only works out a scale and a shift, so that a neuron can apply them."""

from functools import partial

import torch
from torch import Tensor, nn

from deepspike.errors import InputError
from deepspike.kernels import backend, fused, reference
from deepspike.kernels.dynamics import Dynamics
from deepspike.kernels.fused import Moments


class BatchNorm(nn.Module):
    """Batch norm whose statistics pool time, batch and space."""

    running_mean: Tensor
    running_var: Tensor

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
            count = x.numel() // self.channels
            if count < 2:
                raise InputError("A norm cannot train on one value per channel: use a larger batch, or eval().")
            mean, variance = moments(1)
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
