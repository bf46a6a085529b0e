"""Masked image modelling: pre-training on images without labels."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from deepspike.data import Batches, Split, open_dataset
from deepspike.data.loading import Batch, Loader
from deepspike.errors import InputError, printable
from deepspike.models import Model
from deepspike.models.masked import reconstruction_loss, standardise
from deepspike.nn.ranks import sum_over_ranks
from deepspike.recipes import Recipe, setting
from deepspike.training.tasks import pictures, starting
from deepspike.training.tasks.base import Metric, Scores, Task, evaluating, require_finite
from deepspike.training.tasks.classification import evaluation_batch_size

_EXAMPLES = 8
_SHOWN_SIDE = 128
"""Smaller images are enlarged to about this many pixels."""


def effective_rank(covariance: Tensor) -> float:
    """Of the features with this `covariance`: e to the entropy of their singular values (Roy and Vetterli, 2007)."""
    singular = torch.linalg.eigvalsh(covariance.cpu().double()).clamp_min(0).sqrt()
    return torch.special.entr(singular / singular.sum()).sum().exp().item() if singular.any() else 0.0


def _fixed_masks(model: Any, images: Tensor, seeds: Iterable[int]) -> Tensor:
    """Each image's mask follows from its seed, so a score depends on neither the batch size nor the ranks."""
    return torch.cat([model.draw_visible(images[:1], torch.Generator().manual_seed(seed)) for seed in seeds])


def _panels(model: Any, images: Tensor, visible: Tensor, guess: Tensor) -> np.ndarray:
    """uint8 [B, 3, H, W, C]: what the model saw, that with its guesses filled in, and the image.

    It guesses standardised patches, so each is shown with the true patch's mean and deviation.
    """
    patches, shown = model.patches(images), visible.flatten(1)[..., None]
    _, mean, deviation = standardise(patches)
    panels = torch.stack([patches * shown, torch.where(shown, patches, guess * deviation + mean), patches], 1)
    tiles = panels.unflatten(3, (model.patch, model.patch, -1)).unflatten(2, visible.shape[1:])
    pixels = tiles.transpose(3, 4).flatten(4, 5).flatten(2, 3).cpu().numpy()
    preprocessing = starting.preprocessing_of(model)
    return np.rint(255 * (pixels * preprocessing.std + preprocessing.mean)).clip(0, 255).astype(np.uint8)


def _write_grid(panels: np.ndarray, path: Path) -> None:
    """uint8 [rows, columns, H, W, C] as one picture."""
    zoom = max(1, _SHOWN_SIDE // panels.shape[2])
    framed = np.pad(
        panels.repeat(zoom, 2).repeat(zoom, 3), [(0, 0), (0, 0), (2, 2), (2, 2), (0, 0)], constant_values=255
    )
    picture = np.vstack([np.hstack(row) for row in framed])
    pictures.save(Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0]), path)


class Masked(Task):
    """The recipe's `model` and `model_options` name the encoder."""

    @dataclasses.dataclass(frozen=True)
    class Options:
        mask_ratio: float = setting(0.5, "Share of the patches to hide.", 0.01, 0.99)
        gate: Literal["patch", "spike", "none"] = setting("patch", "What keeps a convolution off hidden positions.")
        decoder_width: int = setting(256, "Width of the decoder.")
        decoder_depth: int = setting(4, "Its Transformer blocks.")
        decoder_heads: int = setting(4, "Their attention heads.")

    name = "masked"
    metric = Metric("rank", "Effective rank of the features", ".1f")

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.augmentation = starting.augmentation_of(recipe)

    def open(self, source: str) -> dict[str, Split]:
        return open_dataset(source, labelled=False).splits

    def batches(self, split: Split, model: Model, training_size: int | None = None, **loading: Any) -> Loader:
        """In place of labels, the targets are the samples' rows, which seed their masks in evaluation."""
        preprocessing = starting.preprocessing_of(model)
        size = training_size or evaluation_batch_size(model, preprocessing.size**2)
        augmentation = self.augmentation if training_size else None
        numbered = dataclasses.replace(split, labels=split.rows)
        return Batches(numbered, preprocessing, size, augmentation=augmentation, **loading)

    def starting_model(self, train: Split, source: Model | None) -> Model:
        recipe = self.recipe
        arguments = {"encoder": recipe.model, "encoder_options": recipe.model_options} | vars(self.options)
        if source is not None:
            if source.task != self.name or source.origin is None:
                raise InputError(f"Pre-training can go on only from a pre-trained model, which {recipe.init} is not.")
            arguments = source.origin[1] | recipe.task_options
        preprocessing = starting.fit_preprocessing(recipe, train, source)
        model = starting.new_model(recipe, "masked_autoencoder", arguments, None, preprocessing.channels)
        if not recipe.image_size:
            preprocessing = dataclasses.replace(
                preprocessing, size=max(2, preprocessing.size // model.patch) * model.patch
            )
        elif recipe.image_size % model.patch:
            raise InputError(f"image_size must be a multiple of the encoder's patches, which are {model.patch} pixels.")
        model.preprocessing = dataclasses.asdict(preprocessing)
        if source is not None:
            starting.copy_weights(source, model)
        return model

    def network(self, model: Model) -> nn.Module:
        self.model: Any = model
        return model

    def loss(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        visible = self.model.draw_visible(inputs)
        return reconstruction_loss(network(inputs, visible).float(), self.model.patches(inputs), visible).mean(), {}

    def evaluate(self, model: Any, batches: Iterable[Batch]) -> Scores:
        """`samples`, `loss`, and the effective `rank` of the visible patches' features, out of their `width`."""
        model = getattr(model, "model", model)  # the simulator wraps it
        with evaluating(model) as like:
            width = model.width
            # With a 1 appended to each feature vector, one product holds their count, their sum and their squares.
            moments, totals = like.new_zeros(width + 1, width + 1), like.new_zeros(2)
            for images, rows in batches:
                images = images.to(like)
                visible = _fixed_masks(model, images, rows.tolist())
                features = model.encode(images, visible)
                losses = reconstruction_loss(model.decoder(features, visible), model.patches(images), visible)
                totals += torch.stack([torch.ones_like(losses), losses]).sum(1)
                vectors = nn.functional.pad(features.movedim(1, -1)[visible], (0, 1), value=1)
                moments += vectors.T @ vectors
        totals, moments = sum_over_ranks(totals), sum_over_ranks(moments).cpu().double()
        require_finite(totals)
        samples, loss = totals.tolist()
        if not samples:
            raise InputError("There are no samples to evaluate. Give data with images.")
        moments /= moments[-1, -1].item()
        rank = effective_rank(moments[:-1, :-1] - moments[-1, :-1].outer(moments[-1, :-1]))
        return {"samples": round(samples), "loss": loss / samples, "rank": rank, "width": width}

    def summary(self, scores: Scores) -> str:
        return f"loss {scores['loss']:.4f}, effective rank {scores['rank']:.1f} of {scores['width']}"

    def _reconstruct(self, model: Any, images: Tensor, seeds: Iterable[int]) -> tuple[np.ndarray, list[float]]:
        with evaluating(model) as like:
            images = images.to(like)
            visible = _fixed_masks(model, images, seeds)
            guess = model(images, visible)
            require_finite(guess)
            losses = reconstruction_loss(guess, model.patches(images), visible)
            return _panels(model, images, visible, guess), losses.tolist()

    def write_examples(self, model: Model, batches: Any, path: Path) -> None:
        split, preprocessing = batches.split, starting.preprocessing_of(model)
        chosen = np.unique(np.linspace(0, len(split) - 1, _EXAMPLES).astype(int))
        images = preprocessing.normalise(np.stack([preprocessing.centre(*split.fetch(index)) for index in chosen]))
        _write_grid(self._reconstruct(model, images, split.rows[chosen].tolist())[0].swapaxes(0, 1), path)

    def predict(self, model: Model, files: Sequence[str | Path], out: Path | None = None) -> list[dict[str, Any]]:
        """The `file` and `loss` of each image, and with `out` the `picture` of its reconstruction."""
        preprocessing, predictions = starting.preprocessing_of(model), []
        for number, file in enumerate(files):
            panels, (loss,) = self._reconstruct(model, preprocessing.load(file)[None], [0])
            predictions.append({"file": str(file), "loss": loss})
            if out is not None:
                picture = out / f"{number}-{Path(file).stem}.png"  # files in different folders may share a name
                _write_grid(panels, picture)
                predictions[-1]["picture"] = str(picture)
        return predictions

    def line(self, prediction: dict[str, Any]) -> str:
        picture = f"\t{printable(prediction['picture'])}" if "picture" in prediction else ""
        return f"{printable(prediction['file'])}\tloss {prediction['loss']:.3f}{picture}"
