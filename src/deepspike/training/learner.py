"""A model with everything that a step of training changes: optimiser, loss scale and weight average."""

import copy
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, distributed, nn

from deepspike.data.loading import Batch
from deepspike.models import Model
from deepspike.nn import checkpoint_activations, synchronise_norms
from deepspike.nn.norms import norm_momentum
from deepspike.recipes import Recipe
from deepspike.training.devices import compute_dtype
from deepspike.training.optimisers import make_optimiser, set_rates
from deepspike.training.replay import Replayed
from deepspike.training.tasks import Task, make_task


def _real_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _rows(batch: Any, rows: slice) -> Any:
    if isinstance(batch, dict):
        return {key: _rows(part, rows) for key, part in batch.items()}
    return tuple(_rows(part, rows) for part in batch) if isinstance(batch, tuple) else batch[rows]


class Learner:
    def __init__(self, model: Model, recipe: Recipe, accelerator: Accelerator, task: Task | None = None) -> None:
        self.recipe, self.accelerator, self.device = recipe, accelerator, accelerator.device
        self.model = model.to(self.device).train()
        self.average = copy.deepcopy(model).requires_grad_(False) if recipe.ema else None
        synchronise_norms(model, recipe.sync_norms)
        checkpoint_activations(model, recipe.checkpoint_activations)
        self.task = task or make_task(model.task, recipe)
        self.optimiser = make_optimiser(model, recipe)
        # Precision is ours and not the accelerator's, which fixes it once for the whole process.
        self.dtype = compute_dtype(recipe.precision, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self._parallel = accelerator.prepare(self.task.network(model))
        self._forward: Any = torch.compile(self._parallel) if recipe.compile else self._parallel

    @property
    def result(self) -> Model:
        """The model to score and to save."""
        return self.model if self.average is None else self.average

    def _autocast(self) -> Any:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def _passes(self, inputs: Any, targets: Any) -> list[Batch]:
        """The batch on the device, cut into `accumulate` parts."""
        inputs, targets = send_to_device((inputs, targets), self.device, non_blocking=True)
        parts = np.array_split(range(len(inputs)), min(self.recipe.accumulate, len(inputs)))
        return [_rows((inputs, targets), slice(part[0], part[-1] + 1)) for part in parts]

    def _loss(self, network: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        with self._autocast():
            if not self.recipe.energy_penalty:
                return self.task.loss(network, *batch)
            from deepspike.analysis.penalty import synaptic_load

            with synaptic_load(self.model) as load:
                loss, scores = self.task.loss(network, *batch)
            penalty = load()
        return loss + self.recipe.energy_penalty * penalty, scores | {"load": penalty}

    def warm_up(self, inputs: Any, targets: Any, is_new: bool) -> None:
        """A pass that changes no weight. It compiles the kernels, and meets a lack of memory before any writing.

        A new model takes its running statistics from it, which would otherwise lag through a short run. And DDP
        settles its order of sums in its first pass, so without this a resumed run would round differently.
        """
        with norm_momentum(self.model, float(is_new)):
            loss, _ = self._loss(self._parallel, self._passes(inputs, targets)[0])
        loss.backward()
        self.optimiser.zero_grad()
        if self._can_replay():
            del loss  # its graph ties the weights' gradients to this stream
            self._forward = Replayed(self._parallel, self.dtype)
            self._loss(self._forward, self._passes(inputs, targets)[0])

    def _can_replay(self) -> bool:
        """Whether every step launches the same kernels, and there is room to keep their memory through scoring."""
        recipe = self.recipe
        if not recipe.cuda_graph or self.device.type != "cuda" or self.task.name not in ("classification", "events"):
            return False
        if recipe.compile or recipe.checkpoint_activations or recipe.energy_penalty or recipe.accumulate > 1:
            return False
        free, _ = torch.cuda.mem_get_info(self.device)
        return not distributed.is_initialized() and 2 * torch.cuda.max_memory_allocated(self.device) < free

    def step(self, inputs: Any, targets: Any, rate: float, number: int) -> dict[str, Tensor]:
        """Optimiser step `number` on this rank's batch. Returns its mean `loss` and the task's means, on the device."""
        scores: dict[str, Any] = {}
        passes = self._passes(inputs, targets)
        for index, batch in enumerate(passes, 1):
            share = len(batch[0]) / len(inputs)
            with self.accelerator.no_sync(self._parallel) if index < len(passes) else nullcontext():
                loss, others = self._loss(self._forward, batch)
                self.scaler.scale(loss * share).backward()
            for key, value in ({"loss": loss} | others).items():
                scores[key] = scores.get(key, 0) + share * value.detach().float()
        if self.recipe.clip_grad:
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip_grad)
        set_rates(self.optimiser, rate, self.recipe.weight_decay)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        if self.average is not None:
            # The decay ramps up, or a short run's average would be mostly its random start.
            decay = min(self.recipe.ema, number / (number + 9))
            average, latest = (_real_tensors(model) for model in (self.average, self.model))
            torch._foreach_lerp_(average, latest, 1 - decay)
        return scores

    def share_statistics(self) -> None:
        """Give every rank the mean of all ranks' running statistics, so that they score and save one model."""
        if distributed.is_initialized():
            for buffer in dict.fromkeys([*self.model.buffers(), *self.result.buffers()]):
                if buffer.is_floating_point():
                    distributed.all_reduce(buffer)
                    buffer /= distributed.get_world_size()

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.model.state_dict().values())

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "average": self.average, "optimiser": self.optimiser, "scaler": self.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if state[name]:  # only an fp16 run has a loss scale
                part.load_state_dict(state[name])
