"""The classification task: its loss, its metrics, and its predictions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepspike.data import Preprocessing
from deepspike.errors import InputError
from deepspike.models import Classifier
from deepspike.nn.ranks import sum_over_ranks
from deepspike.recipes import Recipe


def tet_loss(
    steps: Tensor, targets: Tensor, weight: float = 0.0, level: float = 1.0, label_smoothing: float = 0.0
) -> Tensor:
    """Temporal efficient training (Deng et al., 2022), on the logits [T, B, classes] of `forward_steps`.

    (1 − `weight`) × the mean of each step's cross-entropy + `weight` × the logits' mean squared distance from `level`.
    """
    each = [functional.cross_entropy(step, targets, label_smoothing=label_smoothing) for step in steps]
    return (1 - weight) * torch.stack(each).mean() + weight * (steps - level).square().mean()


class _StepLogits(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.forward_steps(x)


class Classification:
    """What the training loop needs to know of the task."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        self.recipe, self.mix = recipe, None
        if recipe.mixup or recipe.cutmix:
            from timm.data import Mixup

            self.mix = Mixup(recipe.mixup, recipe.cutmix, label_smoothing=0, num_classes=classes)

    def network(self, model: Classifier) -> nn.Module:
        """The module to wrap for devices and compilers, and then to give to `loss`."""
        return _StepLogits(model)

    def loss(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss of a batch, and the share of it that the model gets right."""
        targets = labels
        if self.mix is not None and len(images) > 1:
            even = len(images) // 2 * 2  # images mix in pairs
            images, targets = self.mix(images[:even], labels[:even])
            labels = targets.argmax(1)
        steps, recipe = network(images).float(), self.recipe
        logits = steps.mean(0)
        if recipe.loss == "tet":
            loss = tet_loss(steps, targets, recipe.tet_lambda, label_smoothing=recipe.label_smoothing)
        else:
            loss = functional.cross_entropy(logits, targets, label_smoothing=recipe.label_smoothing)
        return loss, (logits.argmax(1) == labels).float().mean()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(training)


def _require_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise InputError("The model's output is not finite, so its weights have diverged or are damaged.")


def evaluate(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Any]:
    """`samples`, `top1` and `top5` as fractions, and `loss`, over the batches of all ranks together."""
    parameter = next(model.parameters())
    counts = torch.zeros(3, dtype=torch.int64, device=parameter.device)
    loss = torch.zeros((), device=parameter.device)
    with _evaluating(model):
        for images, labels in batches:
            logits, labels = model(images.to(parameter)).float(), labels.to(parameter.device)
            top1 = logits.argmax(1) == labels
            top5 = top1 | (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1)
            counts += torch.stack([torch.ones_like(top1), top1, top5]).sum(1)
            loss += functional.cross_entropy(logits, labels, reduction="sum")
    (samples, first, five), loss = sum_over_ranks(counts).tolist(), sum_over_ranks(loss)
    if not samples:
        raise InputError("There are no samples to evaluate. Give data with labelled images.")
    _require_finite(loss)
    return {"samples": samples, "top1": first / samples, "top5": five / samples, "loss": loss.item() / samples}


def preprocessing_of(model: Classifier) -> Preprocessing:
    if model.preprocessing is None:
        raise InputError(
            "This model does not say how to prepare an image. Set model.preprocessing before saving it, "
            "or add 'preprocessing' to its config.json."
        )
    preprocessing = Preprocessing.from_dict(model.preprocessing)
    if preprocessing.channels != model.input.channels:
        raise InputError(
            f"The model takes {model.input.channels} channels, but its preprocessing gives "
            f"{preprocessing.channels}. Correct 'preprocessing' in its config.json."
        )
    return preprocessing


def class_names(model: Classifier) -> list[str]:
    return model.classes or [str(index) for index in range(model.head.out_features)]


def evaluation_batch_size(model: Classifier) -> int:
    """As many images as make about a million pixel-steps on a CPU, or sixteen times that on a GPU."""
    pixels = model.input.time_steps * preprocessing_of(model).size ** 2
    return max(1, min(256, (2**20 if model.head.weight.is_cpu else 2**24) // pixels))


def predict(model: Classifier, files: Sequence[str | Path]) -> list[dict[str, Any]]:
    """The `file`, `label`, `index` and `probability` of each image."""
    preprocessing, classes, size = preprocessing_of(model), class_names(model), evaluation_batch_size(model)
    predictions = []
    with _evaluating(model):
        for batch in (files[start : start + size] for start in range(0, len(files), size)):
            logits = model(torch.stack([preprocessing.load(file) for file in batch]).to(model.head.weight))
            _require_finite(logits)
            best = logits.float().softmax(1).max(1)
            for file, probability, index in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
                predictions.append(
                    {"file": str(file), "label": classes[index], "index": index, "probability": probability}
                )
    return predictions
