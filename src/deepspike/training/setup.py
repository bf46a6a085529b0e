"""From a recipe to its data splits, and the model that it starts from."""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from deepspike import storage
from deepspike.data import Split
from deepspike.errors import InputError
from deepspike.models import Model
from deepspike.models.masked import MaskedAutoencoder
from deepspike.recipes import Recipe
from deepspike.training.run_folder import RunFolder
from deepspike.training.tasks import Task

_DEFAULT_HOLDOUT = 0.1
_ORDER = "all", "train", "val", "test"


def open_splits(recipe: Recipe, task: Task) -> dict[str, Split]:
    """The data's own splits. Data without any is all "train"."""
    if not recipe.data:
        raise InputError(f"The {recipe.name} recipe needs data: add --data PATH.")
    found = task.open(recipe.data)
    splits = {"train" if name == "all" else name: found[name] for name in _ORDER if name in found}
    if "train" not in splits:
        raise InputError(f"{recipe.data} has no train split, only {', '.join(splits)}. Add one.")
    if recipe.holdout and "val" in splits:
        raise InputError(f"{recipe.data} has a val split of its own, so drop holdout.")
    return splits


def load_source(recipe: Recipe) -> Model | None:
    """The model that `init` names. To any task but its own, a pre-trained one comes as a classifier with no classes."""
    source = storage.load(Path(recipe.init)) if recipe.init else None
    if not isinstance(source, MaskedAutoencoder) or source.origin is None or recipe.task == source.task:
        return source
    arguments = source.origin[1]
    sizes = {"in_channels": source.input.channels, "time_steps": source.input.time_steps}
    classifier = storage.create(arguments["encoder"], (arguments["encoder_options"] or {}) | sizes)
    source.fill(classifier)
    classifier.classes, classifier.preprocessing = [], source.preprocessing
    return classifier


def fingerprint(split: Split) -> int:
    """Changes with the classes, the labels, the order, or any of some 256 images."""
    sample = split.subset(range(0, len(split), max(1, len(split) // 256)))
    return zlib.crc32(repr((split.classes, sample.keys())).encode() + split.labels.tobytes())


def _among_or_copies(whole: Split, part: Split) -> np.ndarray:
    """Which samples equal one of `part`. A key covers only the middle of a file, so a match is then read in full."""
    keys, found = np.array(whole.keys()), np.isin(whole.rows, part.rows)
    suspects = np.flatnonzero(np.isin(keys, keys[found]) & ~found)
    checksum: Any = cache(lambda path: zlib.crc32(path.read_bytes()) if path.exists() else 0)

    def identity(index: np.integer) -> tuple[str, int]:
        return keys[index], checksum(whole.fetch(index)[0])

    originals = set(map(identity, np.flatnonzero(found & np.isin(keys, keys[suspects]))))
    found[suspects] = [identity(index) in originals for index in suspects]
    return found


def rows_to_hold_out(recipe: Recipe, splits: dict[str, Split]) -> list[int]:
    """The rows of "train" to validate on, if any: never those that the `init` model has trained on.

    Copies of a file go with it, or they would flatter the score; unless that leaves too little to train on.
    """
    if not recipe.holdout and len(splits) > 1:
        return []
    train = splits["train"]
    seen = RunFolder(recipe.init).has_trained_on(train) if recipe.init else None
    held = train.hold_out(recipe.holdout or _DEFAULT_HOLDOUT, recipe.seed, seen)[1]
    with_copies = _among_or_copies(train, held)
    leaves_enough = with_copies.mean() <= 0.5 and set(train.labels[~with_copies]) == set(train.labels)
    return (train.subset(with_copies) if leaves_enough else held).rows.tolist()
