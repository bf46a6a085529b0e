"""Semantic segmentation: a class for every pixel."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from deepspike.data import Split
from deepspike.data.loading import Batch
from deepspike.data.masks import find_masks
from deepspike.data.scene_batches import MaskTargets
from deepspike.data.scenes import IGNORED, Size, store_of
from deepspike.errors import InputError, printable, some_of
from deepspike.kernels.reference import widen
from deepspike.models import Model
from deepspike.nn.ranks import sum_over_ranks
from deepspike.recipes import setting
from deepspike.training.tasks import pictures, starting
from deepspike.training.tasks.base import Metric, Scores, evaluating, require_finite
from deepspike.training.tasks.dense import Dense, scaling_of

_LOGITS_AT_ONCE = 2**26
_RARE_SHARE = 0.005
"""Added to each class's share of a batch, so that a few stray pixels do not outweigh the rest."""
_LEGEND_SHARE = 0.002
"""A class with less of the picture is left out of its legend."""


def best_classes(logits: Tensor, size: Size) -> Tensor:
    """The argmax [H, W] of logits [classes, h, w] resized to `size`, a few classes at a time to bound the memory."""
    step, best, winners = max(1, _LOGITS_AT_ONCE // (size[0] * size[1])), None, None
    for start in range(0, len(logits), step):
        resized = functional.interpolate(widen(logits[None, start : start + step]), size[::-1], mode="bilinear")
        values, indices = resized[0].movedim(0, -1).max(-1)
        if best is None or winners is None:
            best, winners = values, indices
        else:
            best, winners = best.maximum(values), torch.where(values > best, start + indices, winners)
    return winners  # type: ignore[return-value]


class Segmentation(Dense):
    @dataclasses.dataclass(frozen=True)
    class Options(Dense.Options):
        ignore_index: int = setting(255, "The value of unlabelled pixels in masks. -1: none.", -1, 2**16 - 1)
        dominant_share: float = setting(1.0, "Avoid windows in which one class has more than this.", most=1)
        balance: float = setting(0.0, "Weigh each class by its share of the batch to minus this power.", most=1)

    name = "segmentation"
    metric = Metric("miou", "mIoU")
    small_model = "espikeformer_seg_small"

    def open(self, source: str) -> Mapping[str, Split]:
        return find_masks(source)

    def targets(self, split: Split, model: Model) -> MaskTargets:
        lookup = store_of(split).lookup(starting.class_names(model), scaling_of(model).ignore_index)
        return MaskTargets(lookup, self.options.dominant_share)

    def starting_model(self, train: Split, source: Model | None) -> Model:
        ignore_index = self.options.ignore_index
        if source is not None and source.task == self.name and "ignore_index" not in self.recipe.task_options:
            ignore_index = scaling_of(source).ignore_index
        store = store_of(train)
        if len(store.found.keys() - {ignore_index}) < 2:
            raise InputError(
                f"The masks of {self.recipe.data} have fewer than two labels besides {ignore_index}, which marks "
                "unlabelled pixels. If that is a class too, add --task-options ignore_index=-1."
            )
        model = self.new_model(train, source, store.classes(ignore_index))
        model.preprocessing["ignore_index"] = ignore_index
        return model

    def loss(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        # Rows of classes are how the logits lie in memory; PyTorch would copy them to work on planes.
        rows = widen(network(inputs).movedim(1, -1).flatten(0, 2))
        labels = targets.flatten()
        counts = (labels - IGNORED).bincount(minlength=rows.shape[1] + 1)[1:].to(rows)
        weights = (counts / len(labels) + _RARE_SHARE) ** -self.options.balance
        smoothing = self.recipe.label_smoothing
        total = functional.cross_entropy(
            rows, labels, weights, ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing
        )
        return total / (weights * counts).sum().clamp(min=1e-6), {}

    def interpret(self, model: nn.Module, images: Tensor, sizes: Sequence[Size]) -> list[Tensor]:
        logits = model(images)
        require_finite(logits.sum())
        return [best_classes(each, size) for each, size in zip(logits, sizes, strict=True)]

    def evaluate(self, model: Any, batches: Iterable[Batch]) -> Scores:
        """At each mask's own size: `miou` over the classes that are present or predicted, `iou`, `pixel_accuracy`."""
        classes = starting.class_names(model)
        with evaluating(model) as like:
            counts, samples = torch.zeros(3, len(classes), dtype=torch.int64, device=like.device), 0
            for images, truths in batches:
                sizes = [(truth.shape[1], truth.shape[0]) for truth in truths]
                for guess, truth in zip(self.interpret(model, images.to(like), sizes), truths, strict=True):
                    truth = truth.to(like.device)
                    guess, truth = guess[truth != IGNORED], truth[truth != IGNORED]
                    counts += torch.stack(
                        [x.bincount(minlength=len(classes)) for x in (truth[guess == truth], guess, truth)]
                    )
                samples += len(images)
        right, guessed, labelled = sum_over_ranks(counts).tolist()
        if not any(labelled):
            raise InputError("There are no labelled pixels to evaluate. Give data with masks.")
        unions = np.add(guessed, labelled) - right
        iou = {name: hits / union for name, hits, union in zip(classes, right, unions.tolist(), strict=True) if union}
        return {
            "samples": int(sum_over_ranks(counts.new_tensor(samples))),
            "miou": sum(iou.values()) / len(iou),
            "pixel_accuracy": sum(right) / sum(labelled),
            "iou": iou,
        }

    def summary(self, scores: Scores) -> str:
        return f"mIoU {scores['miou']:.2%}, pixel accuracy {scores['pixel_accuracy']:.2%}"

    @staticmethod
    def _shares(found: Tensor) -> list[tuple[int, float]]:
        """Each class that occurs and its share of the pixels, largest first."""
        counts = found.flatten().bincount().tolist()
        return sorted(((i, count / found.numel()) for i, count in enumerate(counts) if count), key=lambda x: -x[1])

    def draw(self, image: Image.Image, found: Tensor, classes: list[str]) -> Image.Image:
        colours = pictures.colours(len(classes))
        blended = Image.blend(image, Image.fromarray(colours[found.cpu().numpy()]), 0.5)
        legend = [(classes[index], colours[index]) for index, share in self._shares(found) if share >= _LEGEND_SHARE]
        return pictures.with_legend(blended, legend)

    def describe(self, found: Tensor, classes: list[str], size: Size, stem: Path | None) -> dict[str, Any]:
        """`classes`, each with its `label`, `index` and `share` of the pixels; and the file of the indices, `mask`."""
        shares = [{"label": classes[index], "index": index, "share": share} for index, share in self._shares(found)]
        if stem is None:
            return {"classes": shares}
        mask = Image.fromarray(found.cpu().numpy().astype(np.uint8 if len(classes) <= 256 else np.uint16))
        if len(classes) <= 256:
            mask.putpalette(pictures.colours(len(classes)).tobytes())
        return {"mask": pictures.save(mask, Path(f"{stem}.mask.png")), "classes": shares}

    def line(self, prediction: dict[str, Any]) -> str:
        shares = [f"{each['label']} {each['share']:.0%}" for each in prediction["classes"]]
        return f"{printable(prediction['file'])}\t{printable(some_of(shares))}"
