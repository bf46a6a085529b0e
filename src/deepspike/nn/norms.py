"""Norms of sequences [T, B, C, ...]. Each only works out a scale and a shift, so a neuron can apply them.

All are cases of `Norm`. They differ in which steps share statistics, and in what is learnt for each step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from deepspike.errors import InputError, require_count, require_known
from deepspike.kernels import backend, fused, reference
from deepspike.kernels.dynamics import Dynamics, Statistics
from deepspike.kernels.fused import Moments
from deepspike.nn.ranks import sum_over_ranks


def _over_ranks(mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The moments and count of all ranks' values together, in one exchange. Batches may be unequal."""
    wide = mean.double()  # the variance below is a difference of large squares
    sums = sum_over_ranks(count * torch.stack([torch.ones_like(wide), wide, variance + wide * wide]))
    joint_mean, joint_square = sums[1:] / sums[0]
    joint_variance = (joint_square - joint_mean * joint_mean).clamp_min(0)
    return joint_mean.to(mean.dtype), joint_variance.to(mean.dtype), sums[0].detach()


def _over_window(mean: Tensor, variance: Tensor, count: Any, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """From each step's moments [T, C], those of the `window` steps that end with it."""
    inside = mean.new_ones(len(mean), len(mean)).tril().triu(1 - window)[:, :, None]
    steps = inside.sum(1)
    joint_mean = (inside * mean).sum(1) / steps
    joint_variance = (inside * (variance + (mean - joint_mean[:, None]).square())).sum(1) / steps
    return joint_mean, joint_variance, count * steps


class Affine(nn.Module):
    """A scale and a shift for each channel, and perhaps each step, which a `Unit` can fuse with its neuron."""

    on_potential = False
    """Whether a `Unit` applies this to its neuron's potential, and not to the current."""

    def scale_and_shift(self, x: Tensor, moments: Moments, track: bool = True) -> tuple[Tensor, Tensor]:
        """The [1 or T, C] tables for x. In training, `track` updates any running statistics."""
        raise NotImplementedError

    def statistics(self, x: Tensor) -> Statistics | None:
        """The form that equals `scale_and_shift` on x, if a kernel can work that out itself."""
        return None

    def forward(self, x: Tensor) -> Tensor:
        if backend.serves(x):
            return fused.fire(x, Dynamics(), norm=self)[0]
        return reference.affine(x, *self.scale_and_shift(x, partial(reference.moments, x))).to(x.dtype)

    def stepper(self, steps: int) -> Callable[[Tensor], Tensor]:
        """A function that normalises one step [B, C, ...] after another, in plain PyTorch."""
        measured: list[Tensor] = []

        def normalise(step: Tensor) -> Tensor:
            measured.append(torch.stack(reference.moments(step[None], 1)))
            so_far = step.expand(len(measured), *step.shape)
            tables = self.scale_and_shift(so_far, lambda _: torch.cat(measured, 1).unbind(), len(measured) == steps)  # type: ignore[arg-type, return-value]
            return reference.affine(step[None], tables[0][-1], tables[1][-1])[0]

        return normalise


class Norm(Affine):
    """γ·(x − mean)/√(variance + ε) + β for each channel.

    Statistics are over batch and space, and over all steps or, with `window`, over each step and those just
    before it. With `time_steps`, γ, β and the running statistics have a row for each step. `scale` is where
    γ starts. With `layer_scale`, the output is times a learnt factor per channel, which starts there.
    """

    running_mean: Tensor
    running_var: Tensor
    synchronised = False

    def __init__(
        self,
        channels: int,
        *,
        window: int | None = None,
        time_steps: int | None = None,
        on_potential: bool = False,
        scale: float = 1.0,
        bias: bool = True,
        layer_scale: float | None = None,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__()
        for name, value in ("channels", channels), ("window", window), ("time_steps", time_steps):
            require_count(1 if value is None else value, name)
        if on_potential and window is None:
            raise InputError("A norm on the potential cannot see later steps, so it needs a window.")
        self.channels, self.window, self.time_steps = channels, window, time_steps
        self.on_potential, self.eps, self.momentum = on_potential, eps, momentum
        shape = (channels,) if time_steps is None else (time_steps, channels)
        self.weight = nn.Parameter(torch.full(shape, float(scale)))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None
        self.layer_scale = None if layer_scale is None else nn.Parameter(torch.full((channels,), layer_scale))
        self.register_buffer("running_mean", torch.zeros(shape))
        self.register_buffer("running_var", torch.ones(shape))

    def _rows(self, table: Tensor, steps: int) -> Tensor:
        return table[None] if self.time_steps is None else table[:steps]

    def _batch_statistics(self, x: Tensor, moments: Moments, track: bool) -> tuple[Tensor, Tensor]:
        groups = 1 if self.window is None else len(x)
        mean, variance = moments(groups)
        count: Any = x.numel() // (groups * self.channels)
        if self.synchronised and distributed.is_initialized():
            mean, variance, count = _over_ranks(mean, variance, count)
        elif count < 2:
            raise InputError("A norm cannot train on one value per channel: use a larger batch, or eval().")
        if self.window not in (None, 1):
            mean, variance, count = _over_window(mean, variance, count, self.window)
        if track:
            with torch.no_grad():
                unbiased = variance * (count / (count - 1))
                for running, batch in (self.running_mean, mean), (self.running_var, unbiased):
                    rows = self._rows(running, len(x))
                    batch = batch if len(batch) == len(rows) else batch.mean(0, keepdim=True)
                    rows.lerp_(batch.to(rows.dtype), self.momentum)
        return mean, variance

    def scale_and_shift(self, x: Tensor, moments: Moments, track: bool = True) -> tuple[Tensor, Tensor]:
        if x.ndim < 3 or x.shape[2] != self.channels:
            raise InputError(f"This norm takes [T, B, {self.channels}, ...], not {list(x.shape)}.")
        steps = len(x)
        require_rows(self, self.time_steps, steps)
        if self.training:
            mean, variance = self._batch_statistics(x, moments, track)
        else:
            mean, variance = (reference.widen(self._rows(r, steps)) for r in (self.running_mean, self.running_var))
        scale = self._rows(self.weight, steps) * (variance + self.eps).rsqrt()
        shift = -mean * scale if self.bias is None else self._rows(self.bias, steps) - mean * scale
        return (scale, shift) if self.layer_scale is None else (self.layer_scale * scale, self.layer_scale * shift)

    def statistics(self, x: Tensor) -> Statistics | None:
        # A user's subclass may have changed any of the arithmetic.
        if not self.training or self.synchronised or type(self) not in (Norm, BatchNorm, TdBN, BNTT, MPBN, TSBN):
            return None
        tensors = self.weight, self.bias, self.layer_scale, None, self.running_mean, self.running_var
        fits = x.ndim > 2 and x.shape[2] == self.channels and x.shape[0] <= (self.time_steps or x.shape[0])
        if not fits or x.numel() < 2 * x.shape[0] * self.channels:
            return None  # `scale_and_shift` names the mistake, if it is one
        if not all(
            t is None or (t.dtype == torch.float32 and t.device == x.device and t.is_contiguous()) for t in tensors
        ):
            return None
        return Statistics(*tensors, self.window, float(self.eps), float(self.momentum))

    def extra_repr(self) -> str:
        options = {name: getattr(self, name) for name in ("window", "time_steps", "on_potential", "eps")}
        return ", ".join([str(self.channels), *(f"{name}={value}" for name, value in options.items() if value)])


def require_rows(layer: nn.Module, rows: int | None, steps: int) -> None:
    if rows is not None and steps > rows:
        raise InputError(
            f"This {type(layer).__name__} has tables for {rows} steps, but the input has {steps}. "
            f"Give fewer frames, or build the model with time_steps={steps}."
        )


class BatchNorm(Norm):
    """Batch norm whose statistics pool time, batch and space."""

    def __init__(self, channels: int, **options: Any) -> None:
        super().__init__(channels, window=None, time_steps=None, on_potential=False, **options)


class TdBN(BatchNorm):
    """Threshold-dependent batch norm (Zheng et al., 2021): γ starts at `alpha` times the threshold."""

    def __init__(self, channels: int, *, threshold: float = 1.0, alpha: float = 1.0, **options: Any) -> None:
        super().__init__(channels, scale=alpha * threshold, **options)


class TEBN(BatchNorm):
    """Temporal effective batch norm (Duan et al., 2022): batch norm times a learnt scalar for each step."""

    def __init__(self, channels: int, time_steps: int, **options: Any) -> None:
        super().__init__(channels, **options)
        self.gain = nn.Parameter(torch.ones(time_steps))

    def scale_and_shift(self, x: Tensor, moments: Moments, track: bool = True) -> tuple[Tensor, Tensor]:
        require_rows(self, len(self.gain), len(x))
        scale, shift = super().scale_and_shift(x, moments, track)
        gain = self.gain[: len(x), None]
        return gain * scale, gain * shift


class BNTT(Norm):
    """Batch norm through time (Kim and Panda, 2021): each step has its own statistics and γ, and no β."""

    def __init__(self, channels: int, time_steps: int, **options: Any) -> None:
        super().__init__(channels, window=1, time_steps=time_steps, bias=False, **options)


class MPBN(Norm):
    """Membrane potential batch norm (Guo et al., 2023): on the potential, a step at a time, tables shared."""

    def __init__(self, channels: int, **options: Any) -> None:
        super().__init__(channels, window=1, on_potential=True, **options)


class TSBN(Norm):
    """RTFormer's temporal sliding batch norm: statistics over a causal window, and tables for each step."""

    def __init__(
        self, channels: int, time_steps: int, *, window: int = 2, placement: str = "membrane", **options: Any
    ) -> None:
        require_known(placement, ("membrane", "input"), "placement")
        on_potential = placement == "membrane"
        super().__init__(channels, window=window, time_steps=time_steps, on_potential=on_potential, **options)


def _norms(model: nn.Module) -> list[Norm]:
    return [layer for layer in model.modules() if isinstance(layer, Norm)]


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
