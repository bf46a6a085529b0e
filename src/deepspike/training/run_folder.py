"""A run folder: a saved model, with what it takes to follow the run and to resume it."""

import csv
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from deepspike import storage
from deepspike.data import Split
from deepspike.errors import InputError
from deepspike.files import replacing, write_text
from deepspike.models.checkpoint import read_weights_only
from deepspike.recipes import Recipe, load_recipe, to_toml

RECIPE = "recipe.toml"
CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.csv"
CURVES = "curves.png"
HELD_OUT = "held_out.json"
_FILES = CHECKPOINT, storage.WEIGHTS, storage.CONFIG, METRICS, CURVES, HELD_OUT, RECIPE

History = list[dict[str, float]]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give a folder.")

    def is_taken(self) -> bool:
        return any((self.path / name).exists() for name in _FILES)

    def require_free(self, cure: str) -> None:
        if self.is_taken():
            raise InputError(f"{self.path} already holds a run or a model. {cure}")

    def clear(self) -> None:
        """Remove a run's files, and nothing else."""
        for name in _FILES:
            (self.path / name).unlink(missing_ok=True)

    def recipe(self) -> Recipe | None:
        return load_recipe(self.path / RECIPE) if (self.path / RECIPE).is_file() else None

    def begin(self, recipe: Recipe, held_out: Split | None) -> None:
        """Record the settings, with paths that hold from any working directory, and the split that we made."""
        paths = {key: getattr(recipe, key) for key in ("data", "init")}
        absolute = {key: str(Path(p).expanduser().resolve()) for key, p in paths.items() if p not in ("", "digits")}
        self.path.mkdir(parents=True, exist_ok=True)
        write_text(self.path / RECIPE, to_toml(recipe.replace(**absolute)))
        if held_out is not None:
            write_text(self.path / HELD_OUT, json.dumps(held_out.keys(), indent=0))

    def unseen_part(self, split: Split) -> Split:
        """The samples that this run held out, if `split` is what it was cut from; otherwise all of `split`."""
        if not (self.path / HELD_OUT).is_file():
            return split
        try:
            held = set(json.loads((self.path / HELD_OUT).read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{self.path / HELD_OUT} is damaged. Restore it, or use --split all.") from None
        found = [index for index, key in enumerate(split.keys()) if key in held]
        return split.subset(found) if 2 * len(found) > len(held) else split

    def read_checkpoint(self, recipe: Recipe) -> dict[str, Any] | None:
        """The last checkpoint, once it is known that `recipe` can go on from it; None if there is none yet."""
        path = self.path / CHECKPOINT
        if not path.exists():
            if (self.path / storage.WEIGHTS).exists():
                raise InputError(f"{self.path} has a model but no {CHECKPOINT}. To train it further, use --init.")
            return None
        checkpoint = read_weights_only(path)
        storage.require_format(checkpoint.get("format") if isinstance(checkpoint, dict) else None, path)
        for setting in dataclasses.fields(recipe):
            before, now = (checkpoint["recipe"].get(setting.name, setting.default), getattr(recipe, setting.name))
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
            writer = csv.DictWriter(file, list(history[0]))
            writer.writeheader()
            writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in history)

    def write_curves(self, history: History) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        figure = Figure(figsize=(9, 3.4), layout="constrained")
        loss, accuracy = figure.subplots(1, 2)
        for axes, metric, title in (loss, "_loss", "Loss"), (accuracy, "_top1", "Top-1 accuracy"):
            for key in (key for key in history[0] if key.endswith(metric)):
                points = [row["epoch"] for row in history], [row[key] for row in history]
                axes.plot(*points, marker=".", label=key.removesuffix(metric))
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            axes.legend()
        accuracy.yaxis.set_major_formatter(PercentFormatter(1))
        with replacing(self.path / CURVES) as scratch:
            figure.savefig(scratch, dpi=110)
