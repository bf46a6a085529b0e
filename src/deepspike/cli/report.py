"""`deepspike report`."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

import deepspike as ds
from deepspike.cli.common import Json, score_line, show
from deepspike.cli.use import SavedModel
from deepspike.errors import InputError, printable, some_of
from deepspike.files import write_text

if TYPE_CHECKING:
    from deepspike.data import Loader
    from deepspike.training.tasks import Task


def _score(network: Any, task: "Task", batches: "Loader") -> tuple[dict[str, Any], Counter[tuple[int, int]]]:
    """The task's scores and, of a classifier, the samples for each pair of true and predicted class."""
    outputs: list[Any] = []
    pairs: Counter[tuple[int, int]] = Counter()

    def noting_predictions() -> Iterator[Any]:
        for inputs, targets in batches:
            yield inputs, targets
            if task.metric.key == "top1":
                pairs.update(zip(targets.tolist(), outputs[-1].argmax(1).tolist(), strict=True))
            outputs.clear()

    with network.register_forward_hook(lambda *call: outputs.append(call[-1])):
        return task.evaluate(network, noting_predictions()), pairs


def report(
    model: SavedModel,
    /,
    data: str,
    split: Literal["auto", "train", "val", "test", "all"] = "auto",
    out: Annotated[Path | None, tyro.conf.arg(metavar="FILE", help_behavior_hint="")] = None,
    mac_pj: float = 4.6,
    accumulate_pj: float = 0.9,
    json: Json = False,
) -> None:
    """Score and profile a saved model, and write one self-contained HTML page.

    Args:
        data: As for eval. A classifier is also profiled, but not scored, on a folder with nothing but images.
        split: As for eval.
        out: The page to write. By default, report.html in DIR.
        mac_pj: The energy of a multiply-accumulate, in picojoules.
        accumulate_pj: The energy of an accumulate.
    """
    from deepspike.analysis.report import report_page

    out = out or model / "report.html"
    network, task, name, batches = ds.training.open_evaluation(model, data, split, needs_labels=False)
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir():
        raise InputError(f"--out must be a file ending in .html, in a folder that exists, not {out}.")
    print("Profiling and scoring.", file=sys.stderr)
    cost = ds.profile(network, batches, mac_pj=mac_pj, accumulate_pj=accumulate_pj)
    if name == "unlabelled":
        scores, pairs, score = {"split": name}, None, f"Not scored: the {cost.samples:,} images have no labels"
    else:
        scores, pairs = _score(network, task, batches)
        scores = {"split": name} | scores
        score = score_line(task, scores)
    write_text(out, report_page(network, cost, next(iter(batches))[0][:1], f"{model} on {data}", score, pairs))
    flagged = {flag: [x.name for x in cost.neurons if x.flag == flag] for flag in ("silent", "saturated")}
    warnings = [f"{flag.capitalize()} layers: {printable(some_of(names))}" for flag, names in flagged.items() if names]
    lines = [score, *cost.summary(), *warnings, f"Wrote {printable(str(out))}"]
    show(cost.to_dict() | scores | {"report": str(out)}, lines, json)
