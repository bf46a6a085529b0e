"""From a recipe to its data splits and its starting model."""

import dataclasses
from typing import Any

import torch

from deepspike import storage
from deepspike.data import IMAGENET, Augmentation, Preprocessing, Split, open_dataset
from deepspike.errors import InputError
from deepspike.models import Classifier, create_model, model_defaults
from deepspike.recipes import Recipe
from deepspike.training.classification import class_names

_DEFAULT_HOLDOUT = 0.1
_ORDER = "all", "train", "val", "test"


def open_splits(recipe: Recipe) -> tuple[dict[str, Split], bool]:
    """The "train" split and at least one of "val" and "test"; and whether "val" was cut from the first."""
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
    held_out = bool(recipe.holdout) or len(splits) == 1
    if held_out:
        splits["train"], splits["val"] = splits["train"].hold_out(recipe.holdout or _DEFAULT_HOLDOUT, recipe.seed)
    return splits, held_out


def augmentation_of(recipe: Recipe) -> Augmentation:
    return Augmentation(**{field.name: getattr(recipe, field.name) for field in dataclasses.fields(Augmentation)})


def _fit_preprocessing(recipe: Recipe, train: Split) -> Preprocessing:
    statistics = (IMAGENET.mean, IMAGENET.std) if recipe.pixel_statistics == "imagenet" else (None, None)
    size = recipe.image_size or None
    return Preprocessing.fit(train, size, recipe.crop_fraction, recipe.interpolation, *statistics)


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
    if source is not None and source.preprocessing is not None:
        preprocessing = Preprocessing.from_dict(source.preprocessing)
        preprocessing = dataclasses.replace(preprocessing, size=recipe.image_size or preprocessing.size)
    else:
        preprocessing = _fit_preprocessing(recipe, train)
    if source is not None and source.input.channels != preprocessing.channels:
        raise InputError(
            f"The model in {recipe.init} takes {source.input.channels} channels, but the images have "
            f"{preprocessing.channels}. Start from a model made for such images."
        )
    sizes: dict[str, Any] = {"num_classes": len(train.classes), "in_channels": preprocessing.channels}
    if recipe.time_steps:
        sizes["time_steps"] = recipe.time_steps
    torch.manual_seed(recipe.seed)
    model = create_model(name, **arguments | sizes)
    model.classes, model.preprocessing = train.classes, dataclasses.asdict(preprocessing)
    if source is not None:
        _copy_weights(source, model)
    return model
