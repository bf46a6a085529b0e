"""Convolution that keeps its input spikes in compact form, and takes the fastest method for the layer and device."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.kernels import compact
from deepspike.kernels.compact import Compact
from deepspike.kernels.memory import empty


class Library(NamedTuple):
    """PyTorch's convolution (oneDNN or cuDNN). Like the other methods, it takes and gives [N, C, H, W]."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.conv2d(x, weight, bias, *self)

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        geometry = self.stride, self.padding, self.dilation, False, (0, 0), self.groups
        wanted = want_x, want_weight, False
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, wanted)[:2]


class Pointwise:
    """A 1×1 convolution as PyTorch's matrix products, which can be a quarter faster."""

    @staticmethod
    def _rows(x: Tensor) -> Tensor:
        return x.movedim(1, -1).reshape(-1, x.shape[1])

    @classmethod
    def _times(cls, x: Tensor, matrix: Tensor) -> Tensor:
        out = empty(x, (x.shape[0], *x.shape[2:], matrix.shape[1]))
        torch.mm(cls._rows(x), matrix, out=out.view(-1, matrix.shape[1]))
        return out.movedim(-1, 1)

    @classmethod
    def forward(cls, x: Tensor, weight: Tensor) -> Tensor:
        return cls._times(x, weight.flatten(1).to(x.dtype).T)

    @classmethod
    def backward(
        cls, x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_weight = (cls._rows(grad).T @ cls._rows(x)).view(weight.shape) if want_weight else None
        return cls._times(grad, weight.flatten(1).to(x.dtype)) if want_x else None, grad_weight


@cache
def cpu_gains_from_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Elsewhere it is emulated, slower than float32."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_emulated(x: Tensor) -> bool:
    """Whether products of `x` are faster in float32 than in its own type."""
    return x.is_cpu and x.dtype == torch.bfloat16 and not cpu_gains_from_bfloat16()


def fastest_method(x: Tensor, weight: Tensor, library: Library, dtype: torch.dtype, training: bool) -> Any:
    """The best way to run this convolution in `dtype`: anything with `Library`'s two methods."""
    if not x.is_cpu or dtype not in (torch.float32, torch.bfloat16):
        return library
    from deepspike.kernels.cpu import depthwise, simd, winograd

    side = weight.shape[2]
    if weight.shape[3] != side or side % 2 == 0 or library[:3] != ((1, 1), (side // 2,) * 2, (1, 1)):
        return library
    # In float32 the products are MKL's, which gain on wide layers, and on Intel's CPUs only.
    suits_mkl = simd.HAS_AVX512 and not simd.IS_AMD and min(weight.shape[:2]) >= 96
    if side == 1 and library.groups == 1 and (dtype == torch.bfloat16 or suits_mkl):
        return Pointwise
    if library.groups == len(weight) == x.shape[1] and depthwise.suits(weight):
        return depthwise
    # Winograd's sums round a few times more than direct ones, so evaluation stays direct.
    return winograd if training and side == 3 and library.groups == 1 and winograd.suits(x, weight, dtype) else library


def _by_events(x: Tensor, weight: Tensor, spikes: Compact, library: Library, dense: Any) -> Any:
    """The event-driven method if x is spikes, and few enough for it to beat `dense`."""
    if not (spikes.most and x.is_cpu and x.dtype == weight.dtype == torch.float32 and library.groups == 1):
        return dense
    from deepspike.kernels.cpu import event_convolution

    return event_convolution.choose(x, weight, library, spikes.divisor, dense)


def _operand(weight: Tensor, method: Any, rounded: torch.dtype, dtype: torch.dtype) -> Tensor:
    """The weight as `method` takes it. The others round it themselves, if at all."""
    return weight.to(rounded).to(dtype) if isinstance(method, Library) or rounded != dtype else weight


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, spikes: Compact, library: Library, training: bool) -> Tensor:
        ctx.dtype = torch.float32 if is_emulated(x) else x.dtype
        ctx.method = _by_events(x, weight, spikes, library, fastest_method(x, weight, library, ctx.dtype, training))
        ctx.rebuild = spikes.rebuild
        # The weight is cast again in backward, which costs less than holding a second copy of it.
        ctx.save_for_backward(weight, *spikes.tensors)
        with torch.autocast(x.device.type, enabled=False):
            out = ctx.method.forward(x.to(ctx.dtype), _operand(weight, ctx.method, x.dtype, ctx.dtype))
        return out.to(x.dtype).detach()  # as a view, it could not be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *kept = ctx.saved_tensors
        x = ctx.rebuild(*kept, ctx.dtype).flatten(0, 1).movedim(-1, 1)
        cast = _operand(weight, ctx.method, grad.dtype, ctx.dtype)
        grad = grad.to(ctx.dtype, memory_format=torch.channels_last)
        with torch.autocast(grad.device.type, enabled=False):
            grad_x, grad_weight = ctx.method.backward(x, cast, grad, *ctx.needs_input_grad[:2])
        if grad_weight is not None and grad_weight.stride() != weight.stride():
            grad_weight = torch.empty_like(weight).copy_(grad_weight)  # or DDP warns of the mismatch
        return grad_x, grad_weight, None, None, None


def convolve(x: Tensor, weight: Tensor, library: Library, training: bool) -> Tensor:
    """Convolve x [T, B, C, H, W], following autocast. Training allows methods that round differently."""
    spikes = compact.find(x)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    out = _Convolution.apply(x.flatten(0, 1), weight, spikes or compact.as_it_is(x), library, training)
    return out.unflatten(0, x.shape[:2])
