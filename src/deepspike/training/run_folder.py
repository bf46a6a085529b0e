"""A run folder: a saved model, with what it takes to follow the run and to resume it."""

import csv
import dataclasses
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from deepspike import storage
from deepspike.data import Split
from deepspike.errors import InputError
from deepspike.files import replacing, write_text
from deepspike.models.checkpoint import read_weights_only
from deepspike.recipes import Recipe, load_recipe, to_toml
from deepspike.training.tasks import Metric

RECIPE = "recipe.toml"
CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.csv"
CURVES = "curves.png"
EXAMPLES = "examples.png"
TRAINED_ON = "trained_on.json"
QUALITY = "conversion.json"
RUNS = Path("runs")
_FILES = CHECKPOINT, storage.WEIGHTS, storage.CONFIG, METRICS, CURVES, EXAMPLES, TRAINED_ON, RECIPE, QUALITY

History = list[dict[str, float]]


def _columns(history: History) -> list[str]:
    return list(dict.fromkeys(key for row in history for key in row))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give a folder.")

    def is_taken(self) -> bool:
        return any((self.path / name).exists() for name in _FILES)

    def require_free(self, cure: str) -> None:
        if self.is_taken():
            raise InputError(f"{self.path} already holds a run or a model. {cure}")

    def clear(self) -> None:
        """Remove a run's files and what was made from its model under the default names, and nothing else."""
        for name in *_FILES, "model.onnx", "step.onnx", "model.nir", "report.html":
            (self.path / name).unlink(missing_ok=True)

    def recipe(self) -> Recipe | None:
        return load_recipe(self.path / RECIPE) if (self.path / RECIPE).is_file() else None

    @classmethod
    def new(cls, name: str) -> "RunFolder":
        """Make the first of runs/NAME, runs/NAME-2, ... that does not exist."""
        RUNS.mkdir(exist_ok=True)
        number = 1
        while True:
            path = RUNS / ((Path(name).name or "run") + (f"-{number}" if number > 1 else ""))
            try:
                path.mkdir()
                return cls(path)
            except FileExistsError:
                number += 1

    @classmethod
    def latest(cls, name: str | None) -> "RunFolder | None":
        """The run under runs/ that began last, of any recipe or of the one named."""
        files = sorted(RUNS.glob(f"*/{RECIPE}"), key=lambda file: file.stat().st_mtime_ns, reverse=True)
        return next((cls(file.parent) for file in files if name in (None, load_recipe(file).name)), None)

    def lock(self, patience: float) -> AbstractContextManager:
        """Keep other runs out until the result is left as a context. The system unlocks if this process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.path / ".lock").acquire(patience)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Stop it, or give another --out.") from None

    def write_recipe(self, recipe: Recipe) -> None:
        """Paths are made absolute, so that they hold from any working directory."""
        paths = {key: getattr(recipe, key) for key in ("data", "init")}
        if Path(recipe.teacher).expanduser().is_dir():
            paths["teacher"] = recipe.teacher
        absolute = {key: str(Path(p).expanduser().resolve()) for key, p in paths.items() if p not in ("", "digits")}
        write_text(self.path / RECIPE, to_toml(recipe.replace(**absolute)))

    def trained_on(self) -> set[str]:
        """The keys of the training samples, if this run or the one that it began from made its own split."""
        if not (self.path / TRAINED_ON).is_file():
            return set()
        try:
            return set(json.loads((self.path / TRAINED_ON).read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{self.path / TRAINED_ON} is damaged. Restore it, or delete it.") from None

    def write_trained_on(self, keys: set[str]) -> None:
        if keys:
            write_text(self.path / TRAINED_ON, json.dumps(sorted(keys), indent=0))

    def has_trained_on(self, split: Split) -> np.ndarray:
        """A mask over `split`."""
        keys = self.trained_on()
        return np.array([key in keys for key in split.keys()]) if keys else np.zeros(len(split), bool)  # noqa: SIM118

    def read_checkpoint(self, recipe: Recipe) -> dict[str, Any] | None:
        """The last checkpoint, once it is known that `recipe` can go on from it; None if there is none yet."""
        path = self.path / CHECKPOINT
        if not path.exists():
            if (self.path / storage.WEIGHTS).exists():
                raise InputError(f"{self.path} has a model but no {CHECKPOINT}. To train it further, use --init.")
            return None
        checkpoint = read_weights_only(path)
        storage.require_format(checkpoint.get("format") if isinstance(checkpoint, dict) else None, path)
        stored = vars(Recipe()) | checkpoint["recipe"]
        for setting in dataclasses.fields(recipe):
            before, now = stored[setting.name], getattr(recipe, setting.name)
            if setting.metadata.get("fixed") and setting.name != "init" and before != now:
                raise InputError(
                    f"The run in {self.path} has {setting.name} = {before!r}, which cannot change to {now!r} "
                    "on resuming. Drop that setting, or start a new run."
                )
        if len(checkpoint["history"]) > recipe.epochs:
            raise InputError(f"The run in {self.path} has done {len(checkpoint['history'])} epochs. Ask for more.")
        return checkpoint

    def write_checkpoint(self, recipe: Recipe, state: dict[str, Any]) -> None:
        with replacing(self.path / CHECKPOINT) as scratch:
            torch.save({"format": storage.FORMAT, "recipe": dataclasses.asdict(recipe), **state}, scratch)

    def write_metrics(self, history: History) -> None:
        with replacing(self.path / METRICS) as scratch, scratch.open("w", newline="") as file:
            writer = csv.DictWriter(file, _columns(history))
            writer.writeheader()
            writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in history)

    def write_curves(self, history: History, metric: Metric) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        figure = Figure(figsize=(9, 3.4), layout="constrained")
        loss, score = figure.subplots(1, 2)
        for axes, name, title in (loss, "loss", "Loss"), (score, metric.key, metric.title):
            for split in ("train", "val", "test"):
                if points := [(row["epoch"], row[f"{split}_{name}"]) for row in history if f"{split}_{name}" in row]:
                    axes.plot(*zip(*points, strict=True), marker=".", label=split)
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()
        if metric.format.endswith("%"):
            score.yaxis.set_major_formatter(PercentFormatter(1))
        with replacing(self.path / CURVES) as scratch:
            figure.savefig(scratch, dpi=110)
