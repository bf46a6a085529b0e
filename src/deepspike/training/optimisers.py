"""Optimisers and learning-rate schedules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from deepspike.nn import Norm
from deepspike.recipes import Recipe


def _quintic_factor(gram: Tensor) -> Tensor:
    factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal().add_(3.4445)
    return factor


def orthogonalise(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values moved to about 1, by five quintic Newton-Schulz steps.

    The steps run on the small Gram matrix, so a wide matrix is read twice and not ten times.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    total = factor = _quintic_factor(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _quintic_factor(gram)
        total = factor @ total
    return total @ matrix


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum (Jordan et al., 2024) for groups marked `muon`, and AdamW for the others.

    The versions in PyTorch and timm iterate in bfloat16, which most CPUs emulate slowly.
    """

    MOMENTUM = 0.9

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in (group for group in groups if group.get("muon")):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                state["momentum"].lerp_(weight.grad, 1 - self.MOMENTUM)
                nesterov = weight.grad.lerp(state["momentum"], self.MOMENTUM).movedim(1, -1)
                update = orthogonalise(nesterov.flatten(1))
                rate = group["lr"] * max(1, update.shape[0] / update.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(nesterov.shape).movedim(-1, 1), alpha=rate)
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups


def make_optimiser(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Convolution kernels, other matrices, and the vectors that take no weight decay, as three groups."""
    # A norm's γ and β are vectors even where they have a row for each step.
    of_norms = {p for layer in model.modules() if isinstance(layer, Norm) for p in layer.parameters()}
    kernels, matrices, vectors = [], [], []
    for parameter in (p for p in model.parameters() if p.requires_grad):
        if parameter.ndim < 2 or parameter in of_norms:
            vectors.append(parameter)
        elif parameter.ndim > 2 and parameter.shape[1] > 1:
            kernels.append(parameter)
        else:  # a depthwise kernel is a stack of separate filters, with nothing to make orthogonal
            matrices.append(parameter)
    groups = [
        {"params": kernels, "decays": True, "muon": True},
        {"params": matrices, "decays": True},
        {"params": vectors, "decays": False},
    ]
    if recipe.optimizer == "lamb":
        from timm.optim import Lamb

        return Lamb(groups, trust_clip=True, max_grad_norm=None)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    return Muon(groups, betas=(0.9, 0.99)) if recipe.optimizer == "muon" else torch.optim.AdamW(groups)


def learning_rate(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """The rate of optimiser step `step`, counted from 0 over the whole run."""
    epoch = step // steps_per_epoch if recipe.rate_by_epoch else step / steps_per_epoch
    warmup = min(recipe.warmup_epochs, recipe.epochs / 3)
    if epoch < warmup:
        return recipe.lr * min(1, (step + 1) / (warmup * steps_per_epoch))
    if recipe.schedule == "step":
        return recipe.lr * 0.1 ** int(3 * epoch / recipe.epochs)
    done = (epoch - warmup) / (recipe.epochs - warmup)
    left = 1 - done if recipe.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    floor = min(recipe.min_lr, recipe.lr)
    return floor + (recipe.lr - floor) * left


def set_rates(optimiser: torch.optim.Optimizer, rate: float, weight_decay: float) -> None:
    for group in optimiser.param_groups:
        group.update(lr=rate, weight_decay=weight_decay if group["decays"] else 0.0)
