"""`deepspike models`, `deepspike recipes` and `deepspike import`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import tyro

import deepspike as ds
from deepspike.cli.common import Json, Switch, parse_options, show
from deepspike.errors import InputError
from deepspike.recipes import list_recipes, load_recipe, to_toml


def models(json: Json = False) -> None:
    """List the models, with their sizes and their arguments' defaults."""
    import torch

    from deepspike.models import model_defaults

    rows, lines = [], []
    for name in ds.list_models():
        with torch.device("meta"):
            size = sum(parameter.numel() for parameter in ds.create_model(name).parameters())
        rows.append({"name": name, "parameters": size, "arguments": model_defaults(name)})
        defaults = " ".join(f"{key}={value}" for key, value in model_defaults(name).items())
        lines.append(f"{name:<19}{size / 1e6:7.2f}M  {defaults}")
    show({"models": rows}, lines, json)


def recipes(name: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None, /, json: Json = False) -> None:
    """List the recipes, or print one as a TOML file to edit.

    Args:
        name: A recipe's name or file.
    """
    if name is not None:
        recipe = load_recipe(name)
        show(dataclasses.asdict(recipe), [to_toml(recipe).rstrip()], json)
    else:
        rows = [{"name": name, "description": load_recipe(name).description} for name in list_recipes()]
        show({"recipes": rows}, [f"{row['name']:<24}{row['description']}" for row in rows], json)


def import_checkpoint(
    checkpoint: Annotated[Path, tyro.conf.arg(metavar="CHECKPOINT")],
    /,
    model: str,
    out: Path,
    time_steps: int | None = None,
    levels: int | None = None,
    model_options: tuple[str, ...] = (),
    classes: Path | None = None,
    overwrite: Switch = False,
    json: Json = False,
) -> None:
    """Turn a checkpoint in a paper's authors' layout into a saved model. No code in the file is run.

    Args:
        checkpoint: The .pth file.
        model: See `deepspike models`.
        out: The folder to save the model in.
        time_steps: T. By default what the file records, or else the model's own.
        levels: E-SpikeFormer's D. Needed unless the file's name has it, as in 171M-1x8.pth.
        model_options: Other arguments of the model, such as join=iand.
        classes: A text file with one class name per line, in the order of the outputs.
        overwrite: Replace the run or model in --out.
    """
    from deepspike.data.splits import read_class_list
    from deepspike.models import importing
    from deepspike.models.checkpoint import read_checkpoint
    from deepspike.training.run_folder import CHECKPOINT, RunFolder

    folder = RunFolder(out)
    if not overwrite:
        folder.require_free("Give another --out, or add --overwrite to replace it.")
    if checkpoint.resolve() == (folder.path / CHECKPOINT).resolve():
        raise InputError(f"Saving into {out} would replace {checkpoint}. Give another --out.")
    flags = {"time_steps": time_steps, "levels": levels}
    given = parse_options(model_options) | {key: value for key, value in flags.items() if value is not None}
    content = read_checkpoint(checkpoint)
    network = importing.model_for(content, model, given)
    ds.import_checkpoint(network, content)
    if classes is not None:
        network.classes = read_class_list(classes)
        if len(network.classes) != network.head.out_features:
            raise InputError(f"{classes} names {len(network.classes)} classes, not {network.head.out_features}.")
    if network.input.channels == 3:
        network.preprocessing = dataclasses.asdict(ds.data.IMAGENET) | importing.layout_of(model).preprocessing(content)
    folder.clear()
    ds.save(network, out)
    arguments: dict[str, Any] = network.origin[1] if network.origin else {}
    settings = " ".join(f"{key}={value}" for key, value in arguments.items())
    show({"out": str(out), "model": model, "arguments": arguments}, [f"Saved {model} in {out}: {settings}"], json)
