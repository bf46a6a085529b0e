"""Parts for a task's starting model: a new one, and the weights and preprocessing of a saved one."""

import dataclasses
from typing import Any

import torch

from deepspike import storage
from deepspike.data import IMAGENET, Augmentation, Preprocessing, Split
from deepspike.data.folders import naming_other_faults
from deepspike.errors import InputError
from deepspike.models import Model
from deepspike.recipes import Recipe


def class_names(model: Model) -> list[str]:
    return [str(index) for index in range(model.class_count)] if model.classes is None else model.classes


def require_channels(model: Model, given: int) -> None:
    if given != model.input.channels:
        raise InputError(
            f"The model takes {model.input.channels} channels, but its preprocessing gives {given}. "
            "Correct 'preprocessing' in its config.json."
        )


def preprocessing_of(model: Model) -> Preprocessing:
    if model.preprocessing is None:
        raise InputError(
            "This model does not say how to prepare an image. Set model.preprocessing before saving it, "
            "or add 'preprocessing' to its config.json."
        )
    preprocessing = Preprocessing.from_dict(model.preprocessing)
    require_channels(model, preprocessing.channels)
    return preprocessing


def augmentation_of(recipe: Recipe) -> Augmentation:
    return Augmentation(**{field.name: getattr(recipe, field.name) for field in dataclasses.fields(Augmentation)})


def fit_preprocessing(recipe: Recipe, train: Split, source: Model | None) -> Preprocessing:
    statistics = (IMAGENET.mean, IMAGENET.std) if recipe.pixel_statistics == "imagenet" else (None, None)
    with naming_other_faults(train):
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


def new_model(recipe: Recipe, name: str, arguments: dict[str, Any], classes: list[str] | None, channels: int) -> Any:
    """Model `name`, sized for the data and the recipe's T, with weights drawn from the recipe's seed."""
    sizes = {"in_channels": channels} | ({} if classes is None else {"num_classes": len(classes)})
    if recipe.time_steps:
        sizes["time_steps"] = recipe.time_steps
    torch.manual_seed(recipe.seed)
    model = storage.create(name, arguments | sizes)
    model.classes = classes
    return model


def copy_weights(source: Model, model: Model) -> None:
    """Everything but the heads; and of a head with a row for each class, the rows of classes that both models have."""
    weights, old, new = source.state_dict(), class_names(source), class_names(model)
    # Mere numbers say nothing about which class is which.
    rows = {name: row for row, name in enumerate(old)} if source.classes is not None or len(old) == len(new) else {}
    shared = [(row, rows[name]) for row, name in enumerate(new) if name in rows]
    heads = tuple(f"{name}." for name, layer in model.named_modules() if layer in model.heads())
    for key, fresh in model.state_dict().items():
        fits = key in weights and fresh.shape == weights[key].shape
        if fits and (old == new or not key.startswith(heads)):
            continue
        if not key.startswith(heads):
            raise InputError(
                f"The model to start from does not fit at {key}. Keep its sizes, and its T = {source.input.time_steps}."
            )
        if key in weights and fresh.shape[:1] == (len(new),):
            fresh[[row for row, _ in shared]] = weights[key][[row for _, row in shared]].to(fresh)
        weights[key] = fresh
    model.load_state_dict(weights)
