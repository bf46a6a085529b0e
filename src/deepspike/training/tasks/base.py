"""What the loop and the commands ask of a task."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from deepspike.data import Split, list_images
from deepspike.data.loading import Batch, Loader
from deepspike.errors import InputError, require_known
from deepspike.models import Model
from deepspike.recipes import Recipe, check_settings

Scores = dict[str, Any]


class Metric(NamedTuple):
    """The score that a run shows and plots beside the loss."""

    key: str
    title: str
    format: str = ".2%"


class Task(ABC):
    """Data, a model, a loss, metrics, and a way to show a prediction.

    To score or use a saved model, a task is made from the default recipe, so whatever those need to know of the
    training belongs in the model's `preprocessing`.
    """

    @dataclasses.dataclass(frozen=True)
    class Options:
        """The keys of a recipe's `task_options`, each declared with `recipes.setting`."""

    name: ClassVar[str]
    metric: ClassVar[Metric]
    noun: ClassVar[str] = "images"
    sample_noun: ClassVar[str] = ""
    """What `evaluate` counts, if not the `noun` that a split counts."""
    distils: ClassVar[bool] = False

    def __init__(self, recipe: Recipe) -> None:
        known = [field.name for field in dataclasses.fields(self.Options)]
        if recipe.task_options and not known:
            raise InputError(f"The {self.name} task has no options, so drop task_options.")
        for key in recipe.task_options:
            require_known(key, known, f"{self.name} option")
        if recipe.teacher and not self.distils:
            raise InputError(f"The {self.name} task cannot learn from a teacher. Drop it.")
        self.recipe = recipe
        self.options: Any = self.Options(**recipe.task_options)
        check_settings(self.options)

    # Data

    @abstractmethod
    def open(self, source: str) -> Mapping[str, Split]:
        """The splits at `source`, keyed "train", "val" and "test", or only "all"."""

    def match(self, split: Split, model: Model) -> Split:
        """`split`, with the classes numbered as a saved model numbers them."""
        return split

    @abstractmethod
    def batches(self, split: Split, model: Model, training_size: int | None = None, **loading: Any) -> Loader:
        """Augmented batches of `training_size` samples on this rank; or without it, batches to evaluate.

        `loading` holds the keywords of `Loader`.
        """

    # Training

    @abstractmethod
    def starting_model(self, train: Split, source: Model | None) -> Model:
        """A new model with its `classes` and `preprocessing` set. `source` is the model that `init` names."""

    def describe_input(self, model: Model) -> str:
        """What follows the noun in the line that a run starts with."""
        preprocessing = model.preprocessing or {}
        return f" at {preprocessing['size']}²" if "crop_fraction" in preprocessing else ""  # only crops are square

    def network(self, model: Model) -> nn.Module:
        """The module to wrap for devices and compilers, and then to give to `loss`. Called once, on the device."""
        return model

    @abstractmethod
    def loss(self, network: nn.Module, inputs: Any, targets: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss of a batch that is on the device, and any other means to log as train_KEY."""

    # Results

    @abstractmethod
    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> Scores:
        """`samples`, the metric, and anything else, over all ranks together. `model` may be an engine's stand-in."""

    def summary(self, scores: Scores) -> str:
        return f"{self.metric.title} {scores[self.metric.key]:{self.metric.format}}"

    def write_examples(self, model: Model, batches: Loader, path: Path) -> None:  # noqa: B027
        """Draw some held-out predictions into the run folder's picture at `path`, if the task has any to show."""

    def files(self, folder: Path) -> list[Path]:
        """What `predict` reads of a folder."""
        return list_images(folder)

    @abstractmethod
    def predict(self, model: Model, files: Sequence[str | Path], out: Path | None = None) -> list[dict[str, Any]]:
        """JSON-ready predictions, each with its `file`. A task with pictures to show writes them into `out`."""

    def stream(self, model: Model, files: Sequence[str | Path]) -> Iterable[dict[str, Any]]:
        """Predictions as they firm up, frame after frame."""
        raise InputError(f"--stream is for models of event recordings, and this one is for {self.noun}. Drop it.")

    @abstractmethod
    def line(self, prediction: dict[str, Any]) -> str:
        """One prediction, for the terminal."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[Tensor]:
    """Evaluation mode without gradients. Gives an empty tensor of the model's device and dtype, for `x.to(...)`."""
    tensors = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield next(tensors, torch.empty(0)).new_empty(0)
    finally:
        model.train(training)


def require_finite(output: Tensor) -> None:
    if not output.isfinite().all():
        raise InputError("The model's output is not finite, so its weights have diverged or are damaged.")
