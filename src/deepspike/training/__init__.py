"""Training and evaluation: one loop, driven by a recipe."""

from deepspike.training.classification import evaluate, predict, tet_loss
from deepspike.training.devices import leave_ranks
from deepspike.training.loop import train

__all__ = ["evaluate", "leave_ranks", "predict", "tet_loss", "train"]
