"""Scoring and using a trained model, whatever its task."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from deepspike import storage
from deepspike.data.folders import every_image
from deepspike.data.images import scan
from deepspike.data.loading import Batch, Loader
from deepspike.errors import InputError
from deepspike.models import Model
from deepspike.training.devices import best_device
from deepspike.training.run_folder import RunFolder
from deepspike.training.tasks import Task, make_task, task_of
from deepspike.training.tasks.base import Scores


class Evaluation(NamedTuple):
    model: Model
    task: Task
    split: str
    batches: Loader


def _is_flat(path: Path) -> bool:
    folders, images = scan(path) if path.is_dir() else ([], [])
    return bool(images) and not folders


def open_evaluation(folder: str | Path, data: str, split: str = "auto", *, needs_labels: bool = True) -> Evaluation:
    """The model saved in `folder`, on the best device, with the batches of `data` to score it on.

    The split "auto" is test, else val; of data without those, everything that the run did not train on.
    Unless it `needs_labels`, a classifier also takes a folder with nothing but images, as the split "unlabelled".
    """
    model = storage.load(Path(folder)).to(best_device())
    task = task_of(model, data)
    if not needs_labels and task.name == "classification" and _is_flat(Path(data).expanduser()):
        return Evaluation(model, task, "unlabelled", task.batches(every_image(Path(data).expanduser()), model))
    splits = task.open(data)
    name = next(name for name in ("test", "val", "all", "train") if name in splits) if split == "auto" else split
    if name not in splits and not (name == "all" and len(splits) == 1):
        raise InputError(f"{data} has no {name} split. Give --split one of: {', '.join(splits)}.")
    chosen = splits[name] if name in splits else next(iter(splits.values()))
    if split == "auto" and name in ("all", "train"):
        seen = RunFolder(folder).has_trained_on(chosen)
        if seen.all():
            raise InputError(f"The model was trained on all {task.noun} in {data}. To score those, add --split all.")
        if seen.any():
            chosen, name = chosen.subset(~seen), "not trained on"
    return Evaluation(model, task, name, task.batches(task.match(chosen, model), model))


def evaluate(model: nn.Module, batches: Iterable[Batch]) -> Scores:
    """The scores over all ranks: of a classifier, `samples`, `top1` and `top5` as fractions, and `loss`."""
    return make_task(getattr(model, "task", "classification")).evaluate(model, batches)


def predict(model: Model, files: Sequence[str | Path], out: Path | None = None) -> list[dict[str, Any]]:
    """A prediction for each file: of a classifier, its `file`, `label`, `index` and `probability`.

    Tasks with pictures to show write them into the folder `out`.
    """
    if not isinstance(model, Model):
        raise InputError("predict needs a model from create_model or load. Call your own on Preprocessing.load(file).")
    return task_of(model, files[0] if files else None).predict(model, files, out)
