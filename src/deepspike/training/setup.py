"""From a recipe to its data splits and its starting model."""

import dataclasses
import zlib
from typing import Any

import torch

from deepspike import storage
from deepspike.data import IMAGENET, Augmentation, Preprocessing, Split, open_dataset
from deepspike.errors import InputError
from deepspike.models import Classifier, create_model, model_defaults
from deepspike.recipes import Recipe
from deepspike.training.classification import class_names, preprocessing_of
from deepspike.training.run_folder import RunFolder

_DEFAULT_HOLDOUT = 0.1
_ORDER = "all", "train", "val", "test"


def open_splits(recipe: Recipe) -> dict[str, Split]:
    """The data's own splits. Data without any is all "train"."""
    if not recipe.data:
        raise InputError(f"The {recipe.name} recipe needs data: add --data PATH.")
    dataset = open_dataset(recipe.data)
    splits = {"train" if name == "all" else name: dataset.splits[name] for name in _ORDER if name in dataset.splits}
    if "train" not in splits:
        raise InputError(f"{recipe.data} has no train split, only {', '.join(splits)}. Add one.")
    if len(dataset.classes) < 2:
        raise InputError(f"{recipe.data} has one class. Give a folder with a sub-folder for each of two or more.")
    if recipe.holdout and "val" in splits:
        raise InputError(f"{recipe.data} has a val split of its own, so drop holdout.")
    return splits


def fingerprint(split: Split) -> int:
    """Changes with the classes, the labels, the order, or any of some 256 images."""
    sample = split.subset(range(0, len(split), max(1, len(split) // 256)))
    return zlib.crc32(repr((split.classes, sample.keys())).encode() + split.labels.tobytes())


def rows_to_hold_out(recipe: Recipe, splits: dict[str, Split]) -> list[int]:
    """The rows of "train" to validate on, if any: never those that the `init` model has trained on."""
    if not recipe.holdout and len(splits) > 1:
        return []
    seen = RunFolder(recipe.init).has_trained_on(splits["train"]) if recipe.init else None
    return splits["train"].hold_out(recipe.holdout or _DEFAULT_HOLDOUT, recipe.seed, seen)[1].rows.tolist()


def augmentation_of(recipe: Recipe) -> Augmentation:
    return Augmentation(**{field.name: getattr(recipe, field.name) for field in dataclasses.fields(Augmentation)})


def _fit_preprocessing(recipe: Recipe, train: Split, source: Classifier | None) -> Preprocessing:
    statistics = (IMAGENET.mean, IMAGENET.std) if recipe.pixel_statistics == "imagenet" else (None, None)
    fitted = Preprocessing.fit(
        train, recipe.image_size or None, recipe.crop_fraction, recipe.interpolation, *statistics
    )
    if source is None:
        return fitted
    # A colour model can read grey images, but a grey one would lose the colour.
    if source.input.channels not in (fitted.channels, 3):
        raise InputError(
            f"The model in {recipe.init} takes {source.input.channels} channels, but the images have "
            f"{fitted.channels}. Start from a model made for such images."
        )
    if source.preprocessing is None:
        repeats = source.input.channels // fitted.channels
        return dataclasses.replace(
            fitted, channels=source.input.channels, mean=fitted.mean * repeats, std=fitted.std * repeats
        )
    own = preprocessing_of(source)
    return dataclasses.replace(own, size=recipe.image_size or own.size)


def _copy_weights(source: Classifier, model: Classifier) -> None:
    """Everything but the head, and the head's rows for the classes that both models have."""
    weights = source.state_dict()
    rows = {name: row for row, name in enumerate(class_names(source))}
    if source.classes is None and len(rows) != model.head.out_features:
        rows = {}  # mere numbers say nothing about which class is which
    shared = [(row, rows[name]) for row, name in enumerate(class_names(model)) if name in rows]
    heads = model.heads()
    for name, layer in model.named_children():
        for key, fresh in layer.state_dict(prefix=f"{name}.").items():
            if layer in heads:
                fresh[[new for new, _ in shared]] = weights[key][[old for _, old in shared]].to(fresh)
                weights[key] = fresh
            elif fresh.shape != weights[key].shape:
                raise InputError(f"The model to start from has tables for T = {source.input.time_steps}: keep that T.")
    model.load_state_dict(weights)


def starting_model(recipe: Recipe, train: Split) -> Classifier:
    """A new model for the data, or the `init` model with a head for the data's classes."""
    source = storage.load(recipe.init) if recipe.init else None
    name, arguments = recipe.model, recipe.model_options
    if source is not None and source.origin is not None:
        name, arguments = source.origin
    model_defaults(name)  # a wrong name should not wait for the images to be measured
    preprocessing = _fit_preprocessing(recipe, train, source)
    sizes: dict[str, Any] = {"num_classes": len(train.classes), "in_channels": preprocessing.channels}
    if recipe.time_steps:
        sizes["time_steps"] = recipe.time_steps
    torch.manual_seed(recipe.seed)
    model = create_model(name, **arguments | sizes)
    model.classes, model.preprocessing = train.classes, dataclasses.asdict(preprocessing)
    if source is not None:
        _copy_weights(source, model)
    return model
