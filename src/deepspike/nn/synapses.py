"""Convolution and pooling of sequences [T, B, C, H, W]. Every step is treated alike."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepspike.errors import InputError, require_count
from deepspike.kernels import backend, convolution, pooling


def _require_sequence(x: Tensor, layer: nn.Module, channels: int | None = None) -> None:
    if x.ndim != 5 or channels not in (None, x.shape[2]):
        expected = f"[T, B, {channels or 'C'}, H, W]"
        raise InputError(f"{type(layer).__name__} takes {expected}, not {list(x.shape)}.")


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)[:, None, None]


class Conv2d(nn.Conv2d):
    """A convolution that by default has no bias and pads by half its kernel. The weight is channels-last."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | None = None,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> None:
        padding = kernel_size // 2 * dilation if padding is None else padding
        require_count(padding, "padding", least=0)
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.weight.data = self.weight.data.to(memory_format=torch.channels_last)

    def without_bias(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        """The convolution alone, by this layer's weight or another of its shape."""
        _require_sequence(x, self, self.in_channels)
        weight = self.weight if weight is None else weight
        padding: Any = self.padding
        library = convolution.Library(self.stride, padding, self.dilation, self.groups)
        if backend.serves(x) and backend.serves(weight) and not torch.compiler.is_compiling():
            return convolution.convolve(x, weight, library, self.training)
        return library.forward(x.flatten(0, 1), weight).unflatten(0, x.shape[:2])

    def forward(self, x: Tensor) -> Tensor:
        return add_bias(self.without_bias(x), self.bias)


class MaxPool2d(nn.Module):
    """Max-pooling over square windows. `ceil_mode` keeps the windows that overhang the far edges."""

    def __init__(
        self, kernel_size: int, stride: int | None = None, padding: int = 0, *, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        require_count(kernel_size, "kernel_size", most=16)  # a winner's place must fit a byte
        require_count(self.stride, "stride")
        require_count(padding, "padding", least=0, most=kernel_size // 2)

    def _windows(self, length: int) -> int:
        slack = length + 2 * self.padding - self.kernel_size
        if not self.ceil_mode:
            return slack // self.stride + 1
        return min((slack + self.stride - 1) // self.stride, (length + self.padding - 1) // self.stride) + 1

    def forward(self, x: Tensor) -> Tensor:
        _require_sequence(x, self)
        size = [self._windows(length) for length in x.shape[3:]]
        if size[0] < 1 or size[1] < 1:
            raise InputError(f"A {x.shape[3]}×{x.shape[4]} map is too small to pool: use larger images.")
        window = self.kernel_size, self.stride, self.padding
        if backend.serves(x):
            return pooling.max_pool(x, *window, size)
        out = functional.max_pool2d(x.flatten(0, 1), *window, ceil_mode=self.ceil_mode)
        return out.unflatten(0, x.shape[:2])

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}, ceil_mode={self.ceil_mode}"


def is_stepwise(layer: nn.Module) -> bool:
    """Whether `layer` is known to treat every time step alike and apart from the others."""
    if type(layer) is nn.Sequential:
        return all(is_stepwise(part) for part in layer)
    return type(layer) in (Conv2d, MaxPool2d, nn.Identity)
