"""What all batches share: their order, their division among ranks, and the workers that make them."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from deepspike.errors import InputError, require_count

ORDER, MIRROR, AUGMENT = 1, 2, 3
"""Tags that keep the random streams of one seed apart."""

Batch = tuple[Any, Any]
"""Inputs and targets: a tensor or a list with an entry for each sample. Targets may be a tuple or dict of those."""


class Loader(ABC):
    """One rank's batches of a split. `batch_size` is per rank, and `workers` by default follows the cores.

    With an `augmentation` they are for training: shuffled, all of one size, and a pure function of the seed,
    epoch and rank. Without, they are for evaluation, with each sample on exactly one rank.
    """

    def __init__(
        self,
        batch_size: int,
        augmentation: Any,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        workers: int | None = None,
        pin_memory: bool = False,
    ) -> None:
        require_count(batch_size, "The batch size")
        require_count(seed, "The seed", least=0)
        require_count(world_size, "The number of processes")
        require_count(rank, "The rank", least=0, most=world_size - 1)
        require_count(0 if workers is None else workers, "The number of workers", least=0)
        self.batch_size, self.augmentation, self.seed = batch_size, augmentation, seed
        self.rank, self.world_size, self.pin_memory = rank, world_size, pin_memory
        self.workers, self._workers_given = (
            _spare_cores(world_size) if workers is None else workers,
            workers is not None,
        )

    def _take(self, count: int, noun: str) -> np.ndarray:
        """Which of `count` samples this rank may be asked for. `_batch` is given positions in the result."""
        taken = np.arange(count)
        if self.augmentation is None:
            taken = np.array_split(taken, self.world_size)[self.rank]
        elif count < self.world_size:
            raise InputError(f"{count} training {noun} are too few for {self.world_size} processes. Add more.")
        else:
            self.batch_size = min(self.batch_size, count // self.world_size)
        self._count = len(taken)
        return taken

    def _spare_the_workers(self) -> None:
        """For batches that cost less to make than to hand over. Workers that the user asked for stay."""
        self.workers = self.workers if self._workers_given else 0

    def _evaluation_steps(self) -> Sequence[Any]:
        return [np.arange(i, min(i + self.batch_size, self._count)) for i in range(0, self._count, self.batch_size)]

    @abstractmethod
    def _batch(self, epoch: int, step: int, indices: np.ndarray) -> Batch: ...

    def _job(self, epoch: int, steps: Any, step: int) -> Batch:
        return self._batch(epoch, step, steps[step])

    def __len__(self) -> int:
        if self.augmentation is None:
            return len(self._evaluation_steps())
        return self._count // (self.batch_size * self.world_size)

    def epoch(self, number: int) -> Iterator[Batch]:
        """The batches of that epoch, counted from 0."""
        require_count(number, "The epoch", least=0)
        if self.augmentation is None:
            steps: Any = self._evaluation_steps()
        else:
            order = np.random.default_rng([self.seed, ORDER, number]).permutation(self._count)
            shape = len(self), self.world_size, self.batch_size
            steps = order[: np.prod(shape)].reshape(shape)[:, self.rank]
        return run_jobs(partial(self._job, number, steps), len(steps), self.workers, self.pin_memory)

    def __iter__(self) -> Iterator[Batch]:
        if self.augmentation is not None:
            raise InputError("Training batches differ from epoch to epoch, so loop over batches.epoch(number).")
        return self.epoch(0)

    def check_files(self) -> None:
        """Name a corrupt file now and not later."""
        deque(self.epoch(0), maxlen=0)


@dataclass
class _Jobs(torch.utils.data.Dataset):
    job: Callable[[int], Any]

    def __getitem__(self, index: int) -> Any:
        try:
            return self.job(index)
        except InputError as error:
            return error  # if it were raised, DataLoader would bury the message in the worker's traceback


def run_jobs(job: Callable[[int], Any], count: int, workers: int, pin_memory: bool = False) -> Iterator[Any]:
    """`job(0)` to `job(count - 1)` in order, computed ahead by `workers` processes if there are any."""
    loader = DataLoader(
        _Jobs(job),
        batch_size=None,
        sampler=range(count),
        num_workers=min(workers, count) if count > 1 else 0,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or it would draw its workers' seeds from the global one
    )
    for result in loader:
        if isinstance(result, InputError):
            raise type(result)(*result.args)
        yield result


def _unchanged(result: Any) -> Any:
    return result


def _spare_cores(world_size: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), 1), 12)
