"""The training loop."""

import dataclasses
import importlib.util
import math
import time
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import set_seed

from deepspike import storage
from deepspike.data import Batches, Split
from deepspike.errors import InputError
from deepspike.kernels.backend import reference
from deepspike.recipes import Recipe
from deepspike.training import setup
from deepspike.training.classification import evaluate, evaluation_batch_size, preprocessing_of
from deepspike.training.devices import best_device, from_first_rank, sum_over_ranks
from deepspike.training.learner import Learner
from deepspike.training.optimisers import learning_rate
from deepspike.training.progress import Display
from deepspike.training.run_folder import CHECKPOINT, History, RunFolder

_SECONDS_BETWEEN_PLOTS = 30
_GPU_STEPS_BETWEEN_READINGS = 20  # reading the loss stalls a GPU


def _accelerator(recipe: Recipe, folder: RunFolder) -> Accelerator:
    trackers = [name for name in ("tensorboard", "wandb") if getattr(recipe, name)]
    for name in trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"--{name} needs the {name} extra: pip install {name}")
    on_cpu = recipe.device == "cpu" or best_device().type == "cpu"
    if not on_cpu:
        torch.backends.cudnn.deterministic = True  # or a resumed run would drift from an unbroken one
    # Running statistics are shared once per epoch, not before every forward pass.
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False)
    return Accelerator(
        cpu=on_cpu, mixed_precision="no", log_with=trackers or None, project_dir=str(folder.path), kwargs_handlers=[ddp]
    )


def _fingerprint(split: Split) -> int:
    """Tells whether the training samples, their order or their labels have changed."""
    return zlib.crc32(repr(split.classes).encode() + split.rows.tobytes() + split.labels.tobytes())


class _Run:
    """Everything is read and checked on construction, before anything is written."""

    def __init__(self, recipe: Recipe, folder: RunFolder, resume: bool, quiet: bool) -> None:
        self.accelerator = _accelerator(recipe, folder)
        # Other nodes may not see the run folder, so the first rank's reading of it holds for all.
        recipe, checkpoint = from_first_rank(lambda: (recipe, folder.read_checkpoint(recipe) if resume else None))
        self.recipe, self.folder = recipe, folder
        self.display = Display(quiet or not self.accelerator.is_main_process)
        rank, ranks = self.accelerator.process_index, self.accelerator.num_processes
        if recipe.batch_size % ranks:
            raise InputError(f"batch_size {recipe.batch_size} is for all devices: make it a multiple of {ranks}.")

        splits, held_out = setup.open_splits(recipe)
        self.held_out = splits["val"] if held_out else None
        self.fingerprint = _fingerprint(splits["train"])
        if checkpoint is None:
            model = setup.starting_model(recipe, splits["train"])
        elif checkpoint["data"] == self.fingerprint:
            model = storage.build(checkpoint["config"], folder.path / CHECKPOINT)
        else:
            raise InputError(
                f"{recipe.data} is not the data that the run in {folder.path} began with. Restore it to resume, "
                "or start a new run with --init."
            )
        self.learner = Learner(model, recipe, self.accelerator)
        self.history: History = []
        if checkpoint is not None:
            self.learner.load_state_dict(checkpoint)
            self.history = checkpoint["history"]

        batches = partial(
            Batches,
            preprocessing=preprocessing_of(model),
            seed=recipe.seed,
            rank=rank,
            world_size=ranks,
            workers=None if recipe.workers < 0 else recipe.workers,
            pin_memory=self.accelerator.device.type == "cuda",
        )
        augmentation = setup.augmentation_of(recipe)
        self.training = batches(splits["train"], batch_size=recipe.batch_size // ranks, augmentation=augmentation)
        self.scoring = {
            name: batches(splits[name], batch_size=evaluation_batch_size(model))
            for name in ("val", "test")
            if name in splits
        }
        self.display.say(
            f"{storage.describe(model)['model']}, {sum(p.numel() for p in model.parameters()):,} parameters, "
            f"T = {model.input.time_steps}, {str(self.learner.dtype).removeprefix('torch.')} on "
            f"{ranks} × {self.accelerator.device.type}; {model.head.out_features} classes at "
            f"{preprocessing_of(model).size}²; {', '.join(f'{len(s):,} {name}' for name, s in splits.items())}"
        )
        if not self.history and not recipe.init:
            self.display.say("Starting. A first run compiles the kernels, which are then cached.")
            self.learner.seed_statistics(next(self.training.epoch(0))[0])

    def _diverged(self) -> InputError:
        done = len(self.history)
        kept = f"The checkpoint of epoch {done} in {self.folder.path} is intact" if done else "No model was saved"
        return InputError(
            f"The loss or the weights became non-finite in epoch {done + 1}. {kept}. "
            "Go on with --resume and a lower --lr, or --clip-grad."
        )

    def _train_epoch(self, epoch: int) -> dict[str, float]:
        recipe, steps, ranks = self.recipe, len(self.training), self.accelerator.num_processes
        # An epoch's randomness follows from its number, so a checkpoint needs no generator's state.
        entropy = np.random.SeedSequence([recipe.seed, epoch, self.accelerator.process_index])
        set_seed(int(entropy.generate_state(1)[0]))
        totals = torch.zeros(2, device=self.accelerator.device)
        for done, (images, labels) in enumerate(self.training.epoch(epoch), 1):
            number = epoch * steps + done - 1
            rate = learning_rate(recipe, number, steps)
            totals += self.learner.step(images, labels, rate, number)
            if totals.is_cpu or done == steps or done % _GPU_STEPS_BETWEEN_READINGS == 0:
                loss, accuracy = (sum_over_ranks(totals) / (done * ranks)).tolist()
                if not math.isfinite(loss):
                    raise self._diverged()
                text = f"epoch {epoch + 1}/{recipe.epochs}  loss {loss:.3f}  accuracy {accuracy:.1%}"
                self.display.show_step(number + 1, text)
        self.learner.share_statistics()
        if not self.learner.is_finite():
            raise self._diverged()
        return {"epoch": epoch + 1, "lr": rate, "train_loss": loss, "train_top1": accuracy}

    def _score(self, split: str) -> dict[str, Any]:
        return evaluate(self.learner.result, self.scoring[split].epoch(0))

    def _write(self, checkpoint: bool, curves: bool) -> None:
        """The checkpoint goes first, since a resumed run can write all the rest again from it."""
        if checkpoint:
            run = {"config": storage.describe(self.learner.model), "data": self.fingerprint, "history": self.history}
            self.folder.write_checkpoint(self.recipe, run | self.learner.state_dict())
        storage.save(self.learner.result, self.folder.path)
        self.folder.write_metrics(self.history)
        if curves:
            self.folder.write_curves(self.history)

    def finish(self) -> dict[str, Any]:
        recipe, steps = self.recipe, len(self.training)
        settings = {key: v for key, v in dataclasses.asdict(recipe).items() if not isinstance(v, dict)}
        self.accelerator.init_trackers("deepspike", settings, {"wandb": {"dir": str(self.folder.path)}})
        followed, *others = self.scoring
        scores, plotted = {}, time.monotonic()
        with self.display.running(len(self.history) * steps, recipe.epochs * steps):
            for epoch in range(len(self.history), recipe.epochs):
                start = time.monotonic()
                row = self._train_epoch(epoch)
                scores[followed] = self._score(followed)
                row |= {f"{followed}_{key}": scores[followed][key] for key in ("loss", "top1")}
                self.history.append(row | {"seconds": time.monotonic() - start})
                curves = time.monotonic() - plotted > _SECONDS_BETWEEN_PLOTS
                from_first_rank(partial(self._write, checkpoint=True, curves=curves))
                plotted = time.monotonic() if curves else plotted
                self.display.show_epoch(self.history[-1], recipe.epochs)
                self.accelerator.log(self.history[-1], step=epoch + 1)
        from_first_rank(partial(self._write, checkpoint=False, curves=True))
        if self.accelerator.is_main_process:
            for tracker in self.accelerator.trackers:
                tracker.finish()
        last = others[-1] if others else followed
        return {"out": str(self.folder.path), "epochs": recipe.epochs, "split": last} | (
            scores.get(last) or self._score(last)
        )


def train(
    recipe: Recipe, out: str | Path, *, resume: bool = False, overwrite: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Train by `recipe` into the run folder `out`, and return the last epoch's scores on the held-out split.

    Under `torchrun` every rank calls this, and the first one writes.
    """
    folder = RunFolder(out)
    if resume and overwrite:
        raise InputError("Give --resume or --overwrite, not both.")
    if recipe.init and Path(recipe.init).resolve() == folder.path.resolve():
        raise InputError(f"Fine-tuning into {out} would replace the model that it starts from. Give another --out.")
    if not (resume or overwrite):
        folder.require_free("Give another --out, or add --resume to go on with it or --overwrite to replace it.")
    with reference(recipe.reference):
        run = _Run(recipe, folder, resume, quiet)
        run.accelerator.wait_for_everyone()  # no rank may still be looking at the folder when it changes
        if overwrite:
            from_first_rank(folder.clear)
        from_first_rank(partial(folder.begin, run.recipe, run.held_out))
        return run.finish()
