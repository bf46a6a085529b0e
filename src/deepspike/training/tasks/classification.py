"""Classifying images."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepspike.data import Batches, Split, open_dataset
from deepspike.data.loading import Batch, Loader
from deepspike.errors import InputError, printable
from deepspike.models import Model, model_defaults, model_task
from deepspike.nn.ranks import sum_over_ranks
from deepspike.recipes import Recipe
from deepspike.training.distillation import Teacher, distillation_loss
from deepspike.training.tasks import starting
from deepspike.training.tasks.base import Metric, Scores, Task, evaluating, require_finite


def tet_loss(
    steps: Tensor, targets: Tensor, weight: float = 0.0, level: float = 1.0, label_smoothing: float = 0.0
) -> Tensor:
    """Temporal efficient training (Deng et al., 2022), on the logits [T, B, classes] of `forward_steps`.

    (1 − `weight`) × the mean of each step's cross-entropy + `weight` × the logits' mean squared distance from `level`.
    """
    each = [functional.cross_entropy(step, targets, label_smoothing=label_smoothing) for step in steps]
    return (1 - weight) * torch.stack(each).mean() + weight * (steps - level).square().mean()


class _StepLogits(nn.Module):
    """The logits [T, B, classes] to hold to the labels, and those to hold to a teacher.

    They differ only in a model with a distillation head. T is 1 for a model that gives only its final logits.
    """

    def __init__(self, model: Any, distils: bool) -> None:
        super().__init__()
        self.model, self.by_head = model, distils and hasattr(model, "forward_heads")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.by_head:
            heads = self.model.forward_heads(x)
            return heads[0], heads[-1]
        steps = self.model.forward_steps(x) if hasattr(self.model, "forward_steps") else self.model(x)[None]
        return steps, steps


@cache
def _description(label: str) -> dict[str, str]:
    """The words for an ImageNet synset, such as n02123045."""
    if re.fullmatch(r"n\d{8}", label):
        from timm.data import ImageNetInfo

        with suppress(KeyError):
            return {"description": ImageNetInfo().label_name_to_description(label)}
    return {}


def evaluation_batch_size(model: Model, pixels: int) -> int:
    """As many samples of `pixels` each as make about a million pixel-steps on a CPU, or sixteen times that on a GPU."""
    budget = 2**20 if next(model.parameters()).is_cpu else 2**24
    return max(1, min(256, budget // (model.input.time_steps * pixels)))


class Classification(Task):
    name = "classification"
    metric = Metric("top1", "Top-1 accuracy")
    distils = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.augmentation = starting.augmentation_of(recipe)
        self.mix: Any = None
        self.teacher: Teacher | None = None

    def open(self, source: str) -> dict[str, Split]:
        return open_dataset(source).splits

    def match(self, split: Split, model: Model) -> Split:
        return split.relabel(starting.class_names(model))

    def evaluation_size(self, model: Model) -> int:
        return evaluation_batch_size(model, starting.preprocessing_of(model).size ** 2)

    def batches(self, split: Split, model: Model, training_size: int | None = None, **loading: Any) -> Loader:
        size, augmentation = training_size or self.evaluation_size(model), self.augmentation if training_size else None
        return Batches(split, starting.preprocessing_of(model), size, augmentation=augmentation, **loading)

    def fit_preprocessing(self, train: Split, source: Model | None) -> tuple[dict[str, Any], int]:
        """The new model's `preprocessing`, and the number of channels that it gives."""
        preprocessing = starting.fit_preprocessing(self.recipe, train, source)
        return dataclasses.asdict(preprocessing), preprocessing.channels

    def starting_model(self, train: Split, source: Model | None) -> Model:
        """A new model for the data, or the `init` model with a head for the data's classes."""
        recipe = self.recipe
        if len(train.classes) < 2:
            raise InputError(f"{recipe.data} has one class. Give a folder with a sub-folder for each of two or more.")
        if source is None or source.origin is None:
            name, arguments = recipe.model, recipe.model_options
            arguments = model_defaults(name) | arguments  # a wrong name should not wait for the images to be measured
            if (task := model_task(name)) != "classification":
                raise InputError(f"{name} is no classifier. Choose one, or add --task {task}.")
        elif source.task in ("classification", "events"):
            name, arguments = source.origin
        else:
            raise InputError(f"The model in {recipe.init} is for {source.task}. Start from a classifier.")
        gains_head = bool(recipe.teacher) and arguments.get("distillation_head") is False
        if gains_head:
            arguments = arguments | {"distillation_head": True}
        preprocessing, channels = self.fit_preprocessing(train, source)
        model = starting.new_model(recipe, name, arguments, train.classes, channels)
        model.preprocessing = preprocessing
        if source is not None:
            starting.copy_weights(source, model)
            if gains_head:  # the model answers with the mean of its heads, which a random one would spoil
                model.distillation_head.load_state_dict(model.head.state_dict())
        return model

    def network(self, model: Model) -> nn.Module:
        if self.recipe.mixup or self.recipe.cutmix:
            from timm.data import Mixup

            self.mix = Mixup(self.recipe.mixup, self.recipe.cutmix, label_smoothing=0, num_classes=model.class_count)
        if self.recipe.teacher:
            self.teacher = Teacher(self.recipe.teacher, model)
        return _StepLogits(model, self.teacher is not None)

    def loss(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        labels = targets
        if self.mix is not None and len(inputs) > 1:
            even = len(inputs) // 2 * 2  # samples mix in pairs
            inputs, targets = self.mix(inputs[:even], labels[:even])
            labels = targets.argmax(1)
        steps, distilled = (logits.float() for logits in network(inputs))
        logits, recipe = steps.mean(0), self.recipe
        if recipe.loss == "tet":
            loss = tet_loss(steps, targets, recipe.tet_lambda, label_smoothing=recipe.label_smoothing)
        else:
            loss = functional.cross_entropy(logits, targets, label_smoothing=recipe.label_smoothing)
        if self.teacher is not None:
            taught = distillation_loss(distilled.mean(0), self.teacher(inputs), recipe.distillation, recipe.temperature)
            loss = loss.lerp(taught, recipe.teacher_weight)
            logits = logits + distilled.mean(0)  # the model answers with both heads
        return loss, {"top1": (logits.argmax(1) == labels).float().mean()}

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> Scores:
        """`samples`, `top1` and `top5` as fractions, and `loss`."""
        with evaluating(model) as like:
            counts, loss = torch.zeros(3, dtype=torch.int64, device=like.device), torch.zeros((), device=like.device)
            for inputs, labels in batches:
                logits, labels = model(inputs.to(like)).float(), labels.to(like.device)
                top1 = logits.argmax(1) == labels
                top5 = top1 | (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1)
                counts += torch.stack([torch.ones_like(top1), top1, top5]).sum(1)
                loss += functional.cross_entropy(logits, labels, reduction="sum")
        (samples, first, five), loss = sum_over_ranks(counts).tolist(), sum_over_ranks(loss)
        if not samples:
            raise InputError(f"There are no samples to evaluate. Give data with labelled {self.noun}.")
        require_finite(loss)
        return {"samples": samples, "top1": first / samples, "top5": five / samples, "loss": loss.item() / samples}

    def summary(self, scores: Scores) -> str:
        return f"top-1 {scores['top1']:.2%}, top-5 {scores['top5']:.2%}"

    def read(self, model: Model, files: Sequence[str | Path]) -> Tensor:
        """`files` as one batch."""
        preprocessing = starting.preprocessing_of(model)
        return torch.stack([preprocessing.load(file) for file in files])

    def verdicts(self, model: Model, files: Sequence[str | Path], logits: Tensor) -> list[dict[str, Any]]:
        """The `file`, `label`, `index` and `probability` for each row of `logits` [B, classes]."""
        require_finite(logits)
        classes, best = starting.class_names(model), logits.float().softmax(1).max(1)
        return [
            {"file": str(file), "label": classes[index], "index": index, "probability": probability}
            | _description(classes[index])
            for file, probability, index in zip(files, best.values.tolist(), best.indices.tolist(), strict=True)
        ]

    def predict(self, model: Model, files: Sequence[str | Path], out: Path | None = None) -> list[dict[str, Any]]:
        size, predictions = self.evaluation_size(model), []
        with evaluating(model) as like:
            for batch in (files[start : start + size] for start in range(0, len(files), size)):
                predictions += self.verdicts(model, batch, model(self.read(model, batch).to(like)))
        return predictions

    def line(self, prediction: dict[str, Any]) -> str:
        words = f"\t{prediction['description']}" if "description" in prediction else ""
        return (
            f"{printable(prediction['file'])}\t{printable(prediction['label'])}\t{prediction['probability']:.1%}{words}"
        )
