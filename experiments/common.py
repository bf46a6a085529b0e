"""What the experiments share: flags, short runs, tables of mean and spread, and plots."""

import argparse
import csv
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

import deepspike as ds

_SCRATCH = tempfile.TemporaryDirectory()


def arguments(description: str | None, *data: str, seeds: int = 3) -> argparse.Namespace:
    flags = argparse.ArgumentParser(description=description)
    for name in data:
        flags.add_argument(name, help="the folder of this data set")
    flags.add_argument("--seeds", type=int, default=seeds, help="how many")
    flags.add_argument("--scale", type=int, default=1, help="multiplies the epochs, or the images")
    flags.add_argument("--out", type=Path, default=Path("docs"), help="the folder for plots")
    return flags.parse_args()


class Trained(NamedTuple):
    folder: str
    scores: dict[str, Any]
    history: list[dict[str, str]]


def train(recipe: str, **settings: Any) -> Trained:
    """A run in a temporary folder, scored after its last epoch."""
    folder = tempfile.mkdtemp(dir=_SCRATCH.name)
    scores = ds.training.train(ds.recipes.load_recipe(recipe, **{"score_every": 1000} | settings), folder, quiet=True)
    with Path(folder, "metrics.csv").open() as file:
        return Trained(folder, scores, list(csv.DictReader(file)))


def images(
    data: str, split: str, preprocessing: ds.data.Preprocessing, count: int, seed: int = 0
) -> list[torch.Tensor]:
    """A random choice of a split's images, and their labels."""
    whole = ds.data.open_dataset(data).splits[split]
    chosen = torch.randperm(len(whole), generator=torch.Generator().manual_seed(seed))[:count]
    batches = ds.data.Batches(whole.subset(chosen.numpy()), preprocessing, 64, workers=0).epoch(0)
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def spread(values: Iterable[float], form: str = ".1f") -> str:
    """The mean ± the standard deviation over seeds."""
    values = list(values)
    return f"{statistics.mean(values):{form}}" + (f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else "")


def heading(*titles: object) -> None:
    print()
    row(*titles)
    row("---", *["--:"] * (len(titles) - 1))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def panels(*labels: tuple[str, str]) -> tuple[Figure, Sequence[Any]]:
    """A row of plots, from the labels of each one's x and y."""
    figure = Figure((1.6 + 4 * len(labels), 3.5), layout="constrained")
    all_axes = figure.subplots(1, len(labels), squeeze=False)[0]
    for axes, (x, y) in zip(all_axes, labels, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, all_axes


def band(axes: Any, x: Sequence[float], by_seed: Any, label: str, **style: Any) -> None:
    """The median over seeds, and their range."""
    values = torch.as_tensor(by_seed).double()
    (line,) = axes.plot(x, values.quantile(0.5, 0).tolist(), label=label, **style)
    axes.fill_between(x, values.amin(0).tolist(), values.amax(0).tolist(), color=line.get_color(), alpha=0.2, lw=0)


def save(figure: Figure, path: Path) -> None:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
