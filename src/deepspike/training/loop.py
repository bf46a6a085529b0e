"""The training loop."""

import dataclasses
import math
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import set_seed

from deepspike import storage
from deepspike.data import Split
from deepspike.data.loading import Loader
from deepspike.errors import InputError, import_extra
from deepspike.kernels.backend import reference
from deepspike.nn.ranks import sum_over_ranks
from deepspike.recipes import Recipe
from deepspike.training import setup
from deepspike.training.devices import best_device, from_first_rank
from deepspike.training.learner import Learner
from deepspike.training.optimisers import learning_rate
from deepspike.training.progress import Display
from deepspike.training.run_folder import CHECKPOINT, EXAMPLES, RUNS, History, RunFolder
from deepspike.training.tasks import make_task, task_for

_SECONDS_BETWEEN_PLOTS = 30
_GPU_STEPS_BETWEEN_READINGS = 20  # reading the loss stalls a GPU


def _accelerator(recipe: Recipe) -> Accelerator:
    trackers = [name for name in ("tensorboard", "wandb") if getattr(recipe, name)]
    for name in trackers:
        import_extra(name, name)
    on_cpu = recipe.device == "cpu" or best_device().type == "cpu"
    if not on_cpu:
        torch.backends.cudnn.deterministic = True  # or a resumed run would drift from an unbroken one
    # Running statistics are shared once per epoch, not before every forward pass.
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False)
    return Accelerator(
        cpu=on_cpu, mixed_precision="no", log_with=trackers or None, project_dir=RUNS, kwargs_handlers=[ddp]
    )


class _Run:
    """Everything is read and checked on construction, before anything is written."""

    def __init__(self, recipe: Recipe, folder: RunFolder, resume: bool, quiet: bool) -> None:
        self.accelerator = _accelerator(recipe)
        # Other nodes may not see the run folder, so the first rank's reading of it holds for all.
        recipe, checkpoint = from_first_rank(lambda: (recipe, folder.read_checkpoint(recipe) if resume else None))
        self.recipe, self.folder = recipe, folder
        self.display = Display(quiet or not self.accelerator.is_main_process)
        if recipe.batch_size % (ranks := self.accelerator.num_processes):
            raise InputError(f"batch_size {recipe.batch_size} is for all devices: make it a multiple of {ranks}.")
        self.history: History = [] if checkpoint is None else checkpoint["history"]
        if checkpoint is None:
            source = setup.load_source(recipe)
            self.task = task_for(recipe, source)
            self.splits = self._open_splits(None)
            model = self.task.starting_model(self.splits["train"], source)
            model.task = self.task.name
        else:
            model = storage.build(checkpoint["config"], folder.path / CHECKPOINT)
            self.task = make_task(model.task, recipe)
            self.splits = self._open_splits(checkpoint)
        self.learner = Learner(model, recipe, self.accelerator, self.task)
        if checkpoint is not None:
            self.learner.load_state_dict(checkpoint)
        self.training = self._batches("train", recipe.batch_size // ranks)
        self.scoring: dict[str, Any] = {name: self._batches(name) for name in ("val", "test") if name in self.splits}
        self.display.show_start(model, self.task, self.learner.dtype, ranks, self.splits)
        for batches in self.scoring.values():
            batches.check_files()
        self._seed(0)
        self.learner.warm_up(*next(self.training.epoch(0)), is_new=checkpoint is None and not recipe.init)

    def _open_splits(self, checkpoint: dict[str, Any] | None) -> dict[str, Split]:
        splits = setup.open_splits(self.recipe, self.task)
        train = splits["train"]
        root = getattr(train.store, "root", None)
        if root is not None and self.folder.path.resolve().is_relative_to(root.resolve()):
            raise InputError(
                f"{self.folder.path} is inside the data, where it would pass for a class. Give another --out."
            )
        self.data: dict[str, Any] = {"fingerprint": setup.fingerprint(train)}
        if checkpoint is None:
            self.data["held_out"] = from_first_rank(partial(setup.rows_to_hold_out, self.recipe, splits))
        elif checkpoint["data"]["fingerprint"] == self.data["fingerprint"]:
            self.data = checkpoint["data"]
        else:
            raise InputError(
                f"{self.recipe.data} is not the data that the run in {self.folder.path} began with. Restore it to "
                "resume, or start a new run with --init."
            )
        held = np.isin(train.rows, self.data["held_out"])
        if held.any():
            splits |= {"train": train.subset(~held), "val": train.subset(held)}
        if self.recipe.train_share < 1:
            splits["train"] = splits["train"].hold_out(self.recipe.train_share, self.recipe.seed)[1]
        return splits

    def _batches(self, split: str, training_size: int | None = None) -> Loader:
        return self.task.batches(
            self.splits[split],
            self.learner.model,
            training_size,
            seed=self.recipe.seed,
            rank=self.accelerator.process_index,
            world_size=self.accelerator.num_processes,
            workers=None if self.recipe.workers < 0 else self.recipe.workers,
            pin_memory=self.accelerator.device.type == "cuda",
        )

    def write_start(self) -> None:
        self.folder.write_recipe(self.recipe)
        if not self.history:
            keys = RunFolder(self.recipe.init).trained_on() if self.recipe.init else set()
            if self.data["held_out"]:
                keys |= set(self.splits["train"].keys()) - set(self.splits["val"].keys())
            self.folder.write_trained_on(keys)

    def _diverged(self) -> InputError:
        done = len(self.history)
        kept = f"The checkpoint of epoch {done} in {self.folder.path} is intact" if done else "No model was saved"
        return InputError(
            f"The loss or the weights became non-finite in epoch {done + 1}. {kept}. "
            "Go on with --resume and a lower --lr, or --clip-grad."
        )

    def _seed(self, epoch: int) -> None:
        """An epoch's randomness follows from its number, so a checkpoint needs no generator's state."""
        entropy = np.random.SeedSequence([self.recipe.seed, epoch, self.accelerator.process_index])
        set_seed(int(entropy.generate_state(1)[0]))

    def _train_epoch(self, epoch: int) -> dict[str, float]:
        recipe, steps, ranks = self.recipe, len(self.training), self.accelerator.num_processes
        self._seed(epoch)
        metric, totals = self.task.metric, torch.zeros((), device=self.accelerator.device)
        for done, batch in enumerate(self.training.epoch(epoch), 1):
            number = epoch * steps + done - 1
            rate = learning_rate(recipe, number, steps)
            scores = self.learner.step(*batch, rate, number)
            totals = totals + torch.stack(list(scores.values()))
            if totals.is_cpu or done == steps or done % _GPU_STEPS_BETWEEN_READINGS == 0:
                means = dict(zip(scores, (sum_over_ranks(totals) / (done * ranks)).tolist(), strict=True))
                if not math.isfinite(means["loss"]):
                    raise self._diverged()
                text = f"epoch {epoch + 1}/{recipe.epochs}  loss {means['loss']:.3f}"
                if metric.key in means:
                    text += f"  {metric.key} {means[metric.key]:{metric.format}}"
                self.display.show_step(number + 1, text)
        self.learner.share_statistics()
        if not self.learner.is_finite():
            raise self._diverged()
        return {"epoch": epoch + 1, "lr": rate} | {f"train_{key}": mean for key, mean in means.items()}

    def _score(self, split: str) -> dict[str, Any]:
        return self.task.evaluate(self.learner.result, self.scoring[split].epoch(0))

    def _write(self, checkpoint: bool, curves: bool) -> None:
        """The checkpoint goes first, since a resumed run can write all the rest again from it."""
        if checkpoint:
            run = {"config": storage.describe(self.learner.model), "data": self.data, "history": self.history}
            self.folder.write_checkpoint(self.recipe, run | self.learner.state_dict())
        storage.save(self.learner.result, self.folder.path)
        self.folder.write_metrics(self.history)
        if curves:
            self.folder.write_curves(self.history, self.task.metric)
            self.task.write_examples(
                self.learner.result, next(iter(self.scoring.values())), self.folder.path / EXAMPLES
            )

    def finish(self) -> dict[str, Any]:
        recipe, steps = self.recipe, len(self.training)
        settings = {key: v for key, v in dataclasses.asdict(recipe).items() if not isinstance(v, dict)}
        self.accelerator.project_configuration.logging_dir = str(self.folder.path)
        self.accelerator.init_trackers("deepspike", settings, {"wandb": {"dir": str(self.folder.path)}})
        followed, *others = self.scoring
        scores, plotted = {}, time.monotonic()
        if len(self.history) == recipe.epochs:  # the run may have been killed between its last checkpoint and the rest
            from_first_rank(partial(self._write, checkpoint=False, curves=True))
        with self.display.running(len(self.history) * steps, recipe.epochs * steps):
            for epoch in range(len(self.history), recipe.epochs):
                start = time.monotonic()
                row = self._train_epoch(epoch)
                is_last = epoch + 1 == recipe.epochs
                if is_last or (epoch + 1) % recipe.score_every == 0:
                    found = scores[followed] = self._score(followed)
                    row |= {f"{followed}_{key}": found[key] for key in ("loss", self.task.metric.key) if key in found}
                self.history.append(row | {"seconds": time.monotonic() - start})
                curves = is_last or time.monotonic() - plotted > _SECONDS_BETWEEN_PLOTS
                from_first_rank(partial(self._write, checkpoint=True, curves=curves))
                plotted = time.monotonic() if curves else plotted
                self.display.show_epoch(self.history[-1], recipe.epochs, self.task.metric)
                self.accelerator.log(self.history[-1], step=epoch + 1)
        if self.accelerator.is_main_process:
            for tracker in self.accelerator.trackers:
                tracker.finish()
        last = others[-1] if others else followed
        return {"out": str(self.folder.path), "task": self.task.name, "epochs": recipe.epochs, "split": last} | (
            scores.get(last) or self._score(last)
        )


def train(
    recipe: Recipe, out: str | Path | None = None, *, resume: bool = False, overwrite: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Train by `recipe`, and return the last epoch's scores on the held-out split.

    The run folder is `out`, or else a new one under runs/. Under `torchrun` every rank calls this, and the
    first one writes.
    """
    folder = RunFolder(RUNS / "new" if out is None else out)
    cure = "Give another --out, or add --resume to go on with it or --overwrite to replace it."
    if resume and overwrite:
        raise InputError("Give --resume or --overwrite, not both.")
    if recipe.init and RunFolder(recipe.init).path.resolve() == folder.path.resolve():
        raise InputError(f"Fine-tuning into {out} would replace the model that it starts from. Give another --out.")
    if recipe.teacher and Path(recipe.teacher).expanduser().resolve() == folder.path.resolve():
        raise InputError(f"Training into {out} would replace the teacher. Give another --out.")
    if out is not None and not (resume or overwrite):
        folder.require_free(cure)

    with reference(recipe.reference), ExitStack() as locks:
        run = _Run(recipe, folder, resume and out is not None, quiet)
        run.accelerator.wait_for_everyone()  # no rank may still be looking at the folder when it changes

        def claim() -> RunFolder:
            run.folder = RunFolder.new(recipe.name) if out is None else folder
            # The loader's workers hold the lock of a killed run for a few seconds more.
            locks.enter_context(run.folder.lock(patience=8 if resume or overwrite else 0))
            if overwrite:
                run.folder.clear()
            elif not resume:
                run.folder.require_free(cure)
            run.write_start()
            return run.folder

        run.folder = from_first_rank(claim)
        return run.finish()
