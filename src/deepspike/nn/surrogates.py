"""Surrogate gradients: what backward uses in place of the derivative of the firing step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from deepspike.errors import InputError
from deepspike.kernels import dynamics, reference


class Surrogate:
    """A step function with a stand-in derivative. To add one, subclass this and write `derivative`."""

    def derivative(self, x: Tensor) -> Tensor:
        """∂spike/∂x, where x is the potential minus the threshold."""
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        """1 where x ≥ 0, 0 below, and NaN where x is not finite."""
        return reference.with_slope((x >= 0).to(x.dtype), x, self.derivative)


@dataclass(frozen=True)
class _Bump(Surrogate):
    """A derivative of unit area around the threshold, which a larger `alpha` makes taller and narrower."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.alpha < math.inf:
            raise InputError(f"A surrogate's alpha must be above 0, not {self.alpha}.")


@dataclass(frozen=True)
class ATan(_Bump):
    """(α/2) / (1 + (π·α·x/2)²)."""

    alpha: float = 2.0

    def derivative(self, x: Tensor) -> Tensor:
        return (self.alpha / 2) / (1 + (math.pi / 2 * self.alpha * x).square())


@dataclass(frozen=True)
class Sigmoid(_Bump):
    """α·σ(αx)·(1 − σ(αx))."""

    alpha: float = 4.0

    def derivative(self, x: Tensor) -> Tensor:
        tail = torch.sigmoid(-self.alpha * x.abs())
        return self.alpha * tail * (1 - tail)


class Rectangular(_Bump):
    """α where |x| < 1/(2α), else 0."""

    def derivative(self, x: Tensor) -> Tensor:
        return self.alpha * (x.abs() < 0.5 / self.alpha).to(x.dtype)


class Triangular(_Bump):
    """α·max(0, 1 − α·|x|)."""

    def derivative(self, x: Tensor) -> Tensor:
        return self.alpha * (1 - self.alpha * x.abs()).clamp_min(0)


SURROGATES: dict[str, type[_Bump]] = {
    "atan": ATan,
    "sigmoid": Sigmoid,
    "rectangular": Rectangular,
    "triangular": Triangular,
}

# Looked up by exact type: a subclass may have changed the derivative.
IN_KERNELS: dict[type, int] = {
    ATan: dynamics.ATAN,
    Sigmoid: dynamics.SIGMOID,
    Rectangular: dynamics.RECTANGULAR,
    Triangular: dynamics.TRIANGULAR,
}
