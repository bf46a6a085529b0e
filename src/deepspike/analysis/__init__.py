"""What a network costs, and pictures of what it does. `plots` and `report` load matplotlib, so import them by name."""

from deepspike.analysis.cost import Activity, Cost, LayerCost
from deepspike.analysis.penalty import synaptic_load
from deepspike.analysis.profiling import profile

__all__ = ["Activity", "Cost", "LayerCost", "profile", "synaptic_load"]
