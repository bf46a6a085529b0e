"""`deepspike eval` and `deepspike predict`."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

import deepspike as ds
from deepspike.cli.common import Json, Switch, score_line, show
from deepspike.errors import InputError, printable

SavedModel = Annotated[Path, tyro.conf.arg(metavar="DIR", help="A saved model, such as a run folder.")]
Reference = Annotated[Switch, tyro.conf.arg(help="Run in plain PyTorch, without the kernels.")]


def evaluate(
    model: SavedModel,
    /,
    data: str,
    split: Literal["auto", "train", "val", "test", "all"] = "auto",
    reference: Reference = False,
    json: Json = False,
) -> None:
    """Score a saved model on labelled data. Classes are matched by name.

    Args:
        data: Class folders, parquet files, CIFAR as distributed, or 'digits'.
        split: auto is test, else val. Of data without those it is every image that the run did not
            train on. all is everything in such data.
    """
    from deepspike.training import classification
    from deepspike.training.devices import best_device
    from deepspike.training.run_folder import RunFolder

    network = ds.load(model).to(best_device())
    preprocessing = classification.preprocessing_of(network)
    splits = ds.data.open_dataset(data).splits
    name: str = next(name for name in ("test", "val", "all", "train") if name in splits) if split == "auto" else split
    if name not in splits and not (name == "all" and len(splits) == 1):
        raise InputError(f"{data} has no {name} split. Give --split one of: {', '.join(splits)}.")
    chosen = splits[name] if name in splits else next(iter(splits.values()))
    if split == "auto" and name in ("all", "train"):
        seen = RunFolder(model).has_trained_on(chosen)
        if seen.all():
            raise InputError(f"The model was trained on every image in {data}. To score those, add --split all.")
        if seen.any():
            chosen, name = chosen.subset(~seen), "not trained on"
    chosen = chosen.relabel(classification.class_names(network))
    batches = ds.data.Batches(chosen, preprocessing, classification.evaluation_batch_size(network))
    with ds.reference(reference):
        scores = {"split": name} | classification.evaluate(network, batches.epoch(0))
    show(scores, [score_line(scores)], json)


def predict(model: SavedModel, files: list[Path], /, reference: Reference = False, json: Json = False) -> None:
    """Classify images with a saved model.

    Args:
        files: Image files, or folders of them.
    """
    from deepspike.training.devices import best_device

    network = ds.load(model).to(best_device())
    images = [image for path in files for image in (ds.data.list_images(path) if path.is_dir() else [path])]
    if not images:
        raise InputError("There are no images to classify. Give image files, or folders that hold some.")
    with ds.reference(reference):
        predictions = ds.training.predict(network, images)
    lines = [f"{printable(p['file'])}\t{printable(p['label'])}\t{p['probability']:.1%}" for p in predictions]
    show({"samples": len(predictions), "predictions": predictions}, lines, json)
