"""`deepspike train`."""

import ctypes
import dataclasses
import itertools
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from deepspike.cli.common import Json, Switch, flag, parse_options, score_line, show
from deepspike.errors import InputError
from deepspike.recipes import Recipe, load_recipe


def _override(setting: dataclasses.Field) -> tuple[str, Any, None]:
    kind: Any = list[str] if setting.type is dict else setting.type
    return setting.name, flag(kind | None, setting.metadata["meaning"]), None


if TYPE_CHECKING:
    Settings = Any
else:
    Settings = dataclasses.make_dataclass(
        "Settings", [_override(setting) for setting in dataclasses.fields(Recipe) if setting.metadata], frozen=True
    )
    Settings.__doc__ = "Each overrides the recipe; `deepspike recipes NAME` shows a recipe's own values."
_NO_OVERRIDES = Settings()


def keep_freed_memory() -> None:
    """Have glibc reuse one step's activations for the next, instead of unmapping them and faulting them in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _default_folder(name: str, resume: bool) -> Path:
    """The first of runs/NAME, runs/NAME-2, ... that is free; to resume, the one before it."""
    paths = (Path("runs", Path(name).name + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    latest = None
    for path in paths:
        if not path.exists():
            break
        latest = path
    return latest if resume and latest else path


def _with_overrides(recipe: Recipe, overrides: dict[str, Any], resuming: bool) -> Recipe:
    from deepspike.models import model_defaults

    if overrides.get("init", recipe.init) and not resuming:
        if overrides.keys() & {"model", "model_options"}:
            raise InputError("The model given by --init brings its architecture: drop --model and --model-options.")
    elif "model" in overrides:
        # The recipe's options were for its own model, so keep those that the new one also takes.
        known = model_defaults(overrides["model"])
        kept = {key: value for key, value in recipe.model_options.items() if key in known}
        recipe = dataclasses.replace(recipe, model_options=kept)
    return recipe.replace(**overrides)


def train(
    recipe: Annotated[str | None, tyro.conf.arg(metavar="RECIPE", help_behavior_hint="")] = None,
    /,
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR", help_behavior_hint="")] = None,
    resume: Switch = False,
    overwrite: Switch = False,
    json: Json = False,
    settings: tyro.conf.OmitArgPrefixes[Settings] = _NO_OVERRIDES,
) -> None:
    """Train a network. With no arguments, it learns the built-in digits.

    Args:
        recipe: A name from `deepspike recipes`, or a TOML file. By default digits; images with --data;
            finetune with --init.
        out: The run folder. By default a new one under runs/.
        resume: Go on from the run's last checkpoint, with the run's own settings.
        overwrite: Replace the run or model in --out.
    """
    overrides = {key: value for key, value in vars(settings).items() if value is not None}
    if "model_options" in overrides:
        overrides["model_options"] = parse_options(overrides["model_options"])
    own_data = settings.data not in (None, "digits")
    chosen = load_recipe(recipe or ("finetune" if settings.init else "images" if own_data else "digits"))
    chosen.replace(**overrides)  # a bad value should not wait for PyTorch to load

    from deepspike import training
    from deepspike.training.run_folder import RunFolder

    folder = RunFolder(out or _default_folder(chosen.name, resume))
    stored = folder.recipe() if resume else None
    if stored is not None and recipe and stored.name != chosen.name:
        raise InputError(f"The run in {folder.path} follows {stored.name}, not {chosen.name}. Drop the recipe.")
    if resume and stored is None and not (recipe or overrides):
        raise InputError(f"There is no run to resume in {folder.path}. Check --out, or drop --resume.")
    chosen = _with_overrides(stored or chosen, overrides, stored is not None)
    keep_freed_memory()
    try:
        result = training.train(chosen, folder.path, resume=resume, overwrite=overwrite)
    finally:
        training.leave_ranks()
    if os.environ.get("RANK", "0") == "0":
        show(result, [f"{score_line(result)}; saved in {result['out']}"], json)
