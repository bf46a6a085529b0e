"""Convolution that keeps its input spikes as bytes, and takes the fastest method for the layer and device."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.kernels import compact
from deepspike.kernels.backend import kernels_for
from deepspike.kernels.compact import Compact


class Library(NamedTuple):
    """PyTorch's convolution (oneDNN or cuDNN). Like the other methods, it takes and gives [N, C, H, W]."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.conv2d(x, weight, None, *self)

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        geometry = self.stride, self.padding, self.dilation, False, (0, 0), self.groups
        wanted = want_x, want_weight, False
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, wanted)[:2]


@cache
def cpu_gains_from_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Elsewhere it is emulated, slower than float32."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, spikes: Compact | None, library: Library, training: bool
    ) -> Tensor:
        ctx.dtype = torch.float32 if x.is_cpu and not cpu_gains_from_bfloat16() else x.dtype
        ctx.method = library
        if x.is_cpu:
            ctx.method = kernels_for(x).convolution_method(x, weight, library, ctx.dtype, training)
        kept, ctx.divisor = (x.movedim(1, -1), 1) if spikes is None else (spikes[0].flatten(0, 1), spikes[1])
        # The weight is cast again in backward, which costs less than holding a second copy of it.
        ctx.save_for_backward(kept, weight)
        with torch.autocast(x.device.type, enabled=False):
            return ctx.method.forward(x.to(ctx.dtype), weight.to(x.dtype).to(ctx.dtype)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight = ctx.saved_tensors
        x = compact.restore(kept, ctx.divisor, ctx.dtype).to(ctx.dtype).movedim(-1, 1)
        weight = weight.to(grad.dtype).to(ctx.dtype)
        grad = grad.to(ctx.dtype, memory_format=torch.channels_last)
        with torch.autocast(x.device.type, enabled=False):
            return *ctx.method.backward(x, weight, grad, *ctx.needs_input_grad[:2]), None, None, None


def convolve(x: Tensor, weight: Tensor, library: Library, training: bool) -> Tensor:
    """Convolve x [T, B, C, H, W], following autocast. Training allows methods that round differently."""
    spikes = compact.find(x)
    images = x.flatten(0, 1)
    if torch.is_autocast_enabled(x.device.type):
        images = images.to(torch.get_autocast_dtype(x.device.type))
    elif x.dtype != weight.dtype:
        images = images.to(weight.dtype)
    return _Convolution.apply(images, weight, spikes, library, training).unflatten(0, x.shape[:2])
