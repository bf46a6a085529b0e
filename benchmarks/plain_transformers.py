"""E-SpikeFormer and RTFormer as a careful user would write them in plain PyTorch, for training.

Time is folded into the batch, everything is channels-last, a still image's stem runs once, and neurons save
only their input. Parameters come in deepspike's order, so the tests can hold each model to the other.
"""

import math

import torch
from torch import Tensor, nn


class _Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, unit: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.unit = unit
        return x.clamp(0, 4).round_().mul_(unit)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return (grad * ctx.unit).masked_fill_((x < 0) | (x > 4), 0), None


class SFA(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Count.apply(x, 0.25)


def _conv(before: int, after: int, kernel: int = 1, stride: int = 1, groups: int = 1, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=bias)


def _pair(before: int, after: int, *geometry: int, **options: int) -> nn.Sequential:
    return nn.Sequential(_conv(before, after, *geometry, **options), nn.BatchNorm2d(after))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = 2 / math.sqrt(width / 8)
        self.projections = nn.ModuleList(nn.Sequential(_pair(width, n * width), SFA()) for n in (1, 1, 4))

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        q, k, v = (
            p(x).permute(0, 2, 3, 1).reshape(batch, height * width, 8, -1).transpose(1, 2) for p in self.projections
        )
        return (q @ (k.mT @ v) * self.scale).transpose(1, 2).reshape(batch, height, width, -1).permute(0, 3, 1, 2)


class ESpikeFormer(nn.Module):
    def __init__(self, widths: tuple[int, ...], depths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        layers, before = [], 3
        for stage, (c, depth) in enumerate(zip((widths[0] // 2, *widths), depths, strict=True)):
            entry = _pair(before, c, 3 if stage else 7, 1 if stage == 4 else 2, bias=True)
            layers += [SFA(), entry] if stage else [entry]
            for _ in range(depth):
                depthwise = _pair(2 * c, 2 * c, 7 if stage < 3 else 3, groups=2 * c)
                layers.append(Residual(SFA(), _pair(c, 2 * c), SFA(), depthwise, SFA(), _pair(2 * c, c)))
                if stage >= 3:
                    layers.append(Residual(SFA(), Attention(c), SFA(), _pair(4 * c, c)))
                kernel, bias = (3, False) if stage < 3 else (1, True)
                layers.append(
                    Residual(SFA(), _pair(c, 4 * c, kernel, bias=bias), SFA(), _pair(4 * c, c, kernel, bias=bias))
                )
            before = c
        self.body, self.head = nn.Sequential(*layers), nn.Linear(before, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(_Count.apply(self.body(images).mean((2, 3)), 1.0))


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x)
        return (x >= 0).to(dtype)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
        sigmoid = torch.sigmoid(4 * ctx.saved_tensors[0])
        return 4 * grad * sigmoid * (1 - sigmoid), None


def _steps(x: Tensor, steps: int) -> tuple[Tensor, ...]:
    """[T·B, C, H, W] as T of [B, H, W, C], in the float32 that potentials and statistics need."""
    return x.permute(0, 2, 3, 1).to(torch.promote_types(x.dtype, torch.float32)).chunk(steps)


class TSBN(nn.Module):
    """With a window of two."""

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(steps, width)), nn.Parameter(torch.zeros(steps, width))
        self.register_buffer("running", torch.ones(2, steps, width))

    def step(self, x: Tensor, history: list[tuple[Tensor, Tensor]]) -> Tensor:
        t = len(history)
        history.append(torch.var_mean(x, (0, 1, 2), correction=0))
        (v0, m0), (v1, m1) = history[max(t - 1, 0)], history[t]
        mean, variance = (m0 + m1) / 2, (v0 + v1) / 2 + ((m0 - m1) / 2).square()
        self.running[:, t].lerp_(torch.stack([mean, variance]).detach(), 0.1)
        scale = self.weight[t] * (variance + 1e-5).rsqrt()
        return torch.addcmul(self.bias[t] - mean * scale, x, scale)

    def forward(self, x: Tensor) -> Tensor:
        history: list[tuple[Tensor, Tensor]] = []
        return torch.cat([self.step(step, history).to(x.dtype) for step in _steps(x, len(self.weight))]).permute(
            0, 3, 1, 2
        )


class LIF(nn.Module):
    def __init__(self, steps: int, norm: TSBN | None = None, threshold: float = 1.0) -> None:
        super().__init__()
        self.steps, self.norm, self.threshold = steps, norm, threshold

    def forward(self, x: Tensor) -> Tensor:
        potential, spikes, history = 0.0, [], []
        for current in _steps(x, self.steps):
            charged = (potential + current) * 0.5
            over = (charged if self.norm is None else self.norm.step(charged, history)) - self.threshold
            spikes.append(_Spike.apply(over, x.dtype))
            potential = charged.masked_fill(over >= 0, 0)
        return torch.cat(spikes).permute(0, 3, 1, 2)


class Core(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.identity = nn.BatchNorm2d(width)
        self.branches = nn.ModuleList(_pair(width, width, kernel, groups=width) for kernel in (1, 3, 3, 3))

    def forward(self, x: Tensor) -> Tensor:
        return sum((branch(x) for branch in self.branches), self.identity(x))


class GatedAttention(nn.Module):
    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Sequential(_conv(width, width), LIF(steps, TSBN(width, steps))) for _ in range(3))
        self.gate = LIF(steps, threshold=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.q(x) * self.gate((self.k(x) * self.v(x)).sum((2, 3), keepdim=True))


class RTFormer(nn.Module):
    def __init__(self, depth: int, width: int, pools: tuple[int, ...], steps: int, classes: int) -> None:
        super().__init__()

        def fire(channels: int) -> LIF:
            return LIF(steps, TSBN(channels, steps))

        def branch(hidden: int, *body: nn.Module) -> Residual:
            return Residual(LIF(steps), *body, _conv(hidden, width), TSBN(width, steps))

        self.steps, self.stem, layers = steps, _conv(3, width // 8, 3), []
        for stage, pool in enumerate(pools):
            c = width >> (3 - stage)
            layers += [Core(c // 2), fire(c // 2), _conv(c // 2, c)] if stage else []
            layers += [fire(c) if stage < 3 else TSBN(c, steps), nn.MaxPool2d(3, 2, 1) if pool else nn.Identity()]
        layers.append(branch(width, Core(width), fire(width)))
        for _ in range(depth):
            layers += [
                branch(width, GatedAttention(width, steps)),
                branch(4 * width, _conv(width, 4 * width), fire(4 * width)),
            ]
        self.body, self.head = nn.Sequential(*layers, LIF(steps)), nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        spikes = self.body(torch.cat([self.stem(images)] * self.steps))
        return self.head(spikes.mean((2, 3))).unflatten(0, (self.steps, -1)).mean(0)
