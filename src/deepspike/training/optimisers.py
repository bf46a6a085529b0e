"""Optimisers and learning-rate schedules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from deepspike.kernels.convolution import cpu_gains_from_bfloat16
from deepspike.nn import AttentionProduct, Block, Norm
from deepspike.recipes import Recipe


def _quintic_factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(0, 1, 2).add_(3.4445)
    return factor


def orthogonalise(matrices: Tensor) -> Tensor:
    """`matrices` [N, rows, columns] with their singular values moved to about 1, by five quintic Newton-Schulz steps.

    In float32 the steps run on the small Gram matrix, so a wide matrix is read twice and not ten times.
    That is unstable in bfloat16, where each step starts from the matrix again.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if matrices.dtype == torch.bfloat16:
        for _ in range(5):
            matrices = _quintic_factor(matrices @ matrices.mT) @ matrices
        return matrices
    gram = matrices @ matrices.mT
    total = factor = _quintic_factor(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _quintic_factor(gram)
        total = factor @ total
    return total @ matrices


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum (Jordan et al., 2024) for groups marked `muon`, and AdamW for the others.

    The versions in PyTorch and timm always iterate in bfloat16, which most CPUs emulate slowly.
    """

    MOMENTUM = 0.9

    def _move(self, weights: list[Tensor], rate: float, decay: float) -> None:
        """Update weights of one shape together, which on a GPU saves most of the launches."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        grads: Any = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, grads, 1 - self.MOMENTUM)
        nesterov = torch.stack([each.movedim(1, -1) for each in torch._foreach_lerp(grads, momenta, self.MOMENTUM)])
        narrow = nesterov.is_cpu and weights[0].numel() >= 2**16 and cpu_gains_from_bfloat16()
        updates = orthogonalise(nesterov.flatten(2).to(torch.bfloat16 if narrow else nesterov.dtype))
        step = rate * max(1, updates.shape[1] / updates.shape[2]) ** 0.5
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_sub_(weights, updates.reshape(nesterov.shape).movedim(-1, 2).unbind(), alpha=step)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in (group for group in groups if group.get("muon")):
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                by_shape.setdefault(weight.shape, []).append(weight)
            for weights in by_shape.values():
                self._move(weights, group["lr"], group["weight_decay"])
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups


def depths(model: nn.Module) -> dict[nn.Parameter, int]:
    """How many blocks lie between each parameter and the output, its own included. The stem counts as one more.

    A Transformer's blocks are those with attention. A network without any blocks is counted by its weight layers.
    """
    layers = list(model.modules())
    blocks: list[Any] = [layer for layer in layers if isinstance(layer, Block)]
    attentive = [block for block in blocks if any(isinstance(part, AttentionProduct) for part in block.modules())]
    blocks = attentive or blocks or [layer for layer in layers if isinstance(layer, nn.Conv2d | nn.Linear)][:-1]
    firsts = {next(block.parameters()) for block in blocks}
    last = list(blocks[-1].parameters())[-1] if blocks else None
    found, depth = {}, len(blocks) + bool(blocks)
    for parameter in model.parameters():
        depth -= parameter in firsts
        found[parameter] = depth
        depth -= parameter is last
    return found


def _rate_shares(model: nn.Module, recipe: Recipe) -> dict[nn.Parameter, float]:
    backbone = set(getattr(model, "backbone", nn.Identity()).parameters())
    return {
        parameter: recipe.layer_decay**depth * (recipe.backbone_rate if parameter in backbone else 1)
        for parameter, depth in depths(model).items()
        if parameter.requires_grad
    }


def make_optimiser(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Three groups for each rate: convolution kernels, other matrices, and vectors, which do not decay."""
    # A norm's γ and β are vectors even where they have a row for each step.
    of_norms = {p for layer in model.modules() if isinstance(layer, Norm) for p in layer.parameters()}
    by_share: dict[float, tuple[list, list, list]] = {}
    for parameter, share in _rate_shares(model, recipe).items():
        kernels, matrices, vectors = by_share.setdefault(share, ([], [], []))
        if parameter.ndim < 2 or parameter in of_norms:
            vectors.append(parameter)
        elif parameter.ndim > 2 and parameter.shape[1] > 1:
            kernels.append(parameter)
        else:  # a depthwise kernel is a stack of separate filters, with nothing to make orthogonal
            matrices.append(parameter)
    groups: list[dict[str, Any]] = []
    for share, (kernels, matrices, vectors) in by_share.items():
        groups += [
            {"params": kernels, "share": share, "decays": True, "muon": True},
            {"params": matrices, "share": share * recipe.vector_rate, "decays": True},
            {"params": vectors, "share": share * recipe.vector_rate, "decays": False},
        ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    adam: dict[str, Any] = {"betas": (0.9, recipe.beta2 or (0.99 if recipe.optimizer == "muon" else 0.999))}
    if recipe.epsilon:
        adam["eps"] = recipe.epsilon
    if recipe.optimizer == "lamb":
        from timm.optim import Lamb

        return Lamb(groups, trust_clip=True, max_grad_norm=None, **adam)
    return Muon(groups, **adam) if recipe.optimizer == "muon" else torch.optim.AdamW(groups, **adam)


def learning_rate(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """The rate of optimiser step `step`, counted from 0 over the whole run."""
    epoch = step // steps_per_epoch if recipe.rate_by_epoch else step / steps_per_epoch
    warmup = min(recipe.warmup_epochs, recipe.epochs / 3)
    if epoch < warmup:
        return recipe.lr * min(1, (step + 1) / (warmup * steps_per_epoch))
    if recipe.schedule == "step":
        return recipe.lr * 0.1 ** int(3 * epoch / recipe.epochs)
    if recipe.schedule == "late_step":
        return recipe.lr * 0.1 ** sum(12 * epoch >= twelfths * recipe.epochs for twelfths in (8, 11))
    done = (epoch - warmup) / (recipe.epochs - warmup)
    left = 1 - done if recipe.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    floor = min(recipe.min_lr, recipe.lr)
    return floor + (recipe.lr - floor) * left


def set_rates(optimiser: torch.optim.Optimizer, rate: float, weight_decay: float) -> None:
    for group in optimiser.param_groups:
        group.update(lr=rate * group.get("share", 1), weight_decay=weight_decay if group["decays"] else 0.0)
