"""Layers. Sequences are [T, B, C, ...]: time leads, and each time slice is best kept channels-last."""

from deepspike.nn.block import Block, checkpoint_activations
from deepspike.nn.neurons import IF, LIF, PLIF, SFA, Neuron
from deepspike.nn.norms import BatchNorm, synchronise_norms
from deepspike.nn.surrogates import ATan, Rectangular, Sigmoid, Surrogate, Triangular
from deepspike.nn.synapses import Conv2d, MaxPool2d
from deepspike.nn.unit import Input, Unit

__all__ = [
    "IF",
    "LIF",
    "PLIF",
    "SFA",
    "ATan",
    "BatchNorm",
    "Block",
    "Conv2d",
    "Input",
    "MaxPool2d",
    "Neuron",
    "Rectangular",
    "Sigmoid",
    "Surrogate",
    "Triangular",
    "Unit",
    "checkpoint_activations",
    "synchronise_norms",
]
