"""`deepspike eval` and `deepspike predict`."""

from json import dumps
from pathlib import Path
from typing import Annotated, Literal

import tyro

import deepspike as ds
from deepspike.cli.common import Json, Switch, score_line, show
from deepspike.errors import InputError, printable, some_of
from deepspike.files import write_text

SavedModel = Annotated[Path, tyro.conf.arg(metavar="DIR", help="A saved model, such as a run folder.")]
Reference = Annotated[Switch, tyro.conf.arg(help="Run in plain PyTorch, without the kernels.")]


def evaluate(
    model: SavedModel,
    /,
    data: str,
    split: Literal["auto", "train", "val", "test", "all"] = "auto",
    engine: Literal["trained", "deployed", "int8", "sync", "async"] = "trained",
    reference: Reference = False,
    json: Json = False,
) -> None:
    """Score a saved model on labelled data. Classes are matched by name.

    Args:
        data: Data in any layout that train reads for the model's task, or 'digits'.
        split: auto is test, else val. Of data without those it is every sample that the run did not
            train on. all is everything in such data.
        engine: What runs the model: its layers as trained, the fast engine in float32 (deployed) or int8,
            or the spike simulator, sync or async.
    """
    from deepspike.runtime import Simulated, with_engine

    network, task, name, batches = ds.training.open_evaluation(model, data, split)
    with ds.reference(reference):
        running = with_engine(network, engine)
        scores = {"split": name, "engine": engine} | task.evaluate(running, batches)
    lines = [score_line(task, scores)]
    if isinstance(running, Simulated):
        scores["real_valued"] = running.run.real_valued
        lines.append(
            f"Layers that read real values, not spikes: {printable(some_of(running.run.real_valued)) or 'none'}"
        )
    show(scores, lines, json)


def predict(
    model: SavedModel,
    files: list[Path],
    /,
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR", help_behavior_hint="")] = None,
    stream: Switch = False,
    reference: Reference = False,
    json: Json = False,
) -> None:
    """Run a saved model on images or event recordings.

    Args:
        files: Files, or folders of them.
        out: A folder for predictions.json, and for pictures of boxes, masks or reconstructions.
        stream: Give a recording's prediction after each of its frames.
    """
    from deepspike.training.devices import best_device
    from deepspike.training.tasks import task_of

    network = ds.load(model).to(best_device())
    task = task_of(network, files[0] if files else None)
    found = [file for path in files for file in (task.files(path) if path.is_dir() else [path])]
    if not found:
        raise InputError(f"There are no {task.noun} to read. Give files, or folders that hold some.")
    if out is not None:
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file. Give --out a folder.")
        if any(file.resolve().parent == out.resolve() for file in found):
            raise InputError(f"{out} holds the {task.noun} themselves, which could be replaced. Give another --out.")
        out.mkdir(parents=True, exist_ok=True)
    predictions = []
    with ds.reference(reference):
        for prediction in task.stream(network, found) if stream else task.predict(network, found, out):
            predictions.append(prediction)
            if not json:
                print(task.line(prediction), flush=stream)
    result = dumps({"samples": len(found), "predictions": predictions})
    if out is not None:
        write_text(out / "predictions.json", result + "\n")
    if json:
        print(result)
