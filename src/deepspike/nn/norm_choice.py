"""Norms by name, fitted to their place in a network."""

from typing import Any

from torch import nn

from deepspike.errors import InputError, require_known
from deepspike.nn.neurons import IF, LIF
from deepspike.nn.norms import BNTT, MPBN, TEBN, TSBN, BatchNorm, Norm, TdBN

NormChoice = str | dict[str, Any]
"""A name, such as "tsbn", or a table such as {"kind": "tsbn", "window": 3, "placement": "input"}."""


def steady_current(neuron: nn.Module | None) -> float:
    """The least current that makes `neuron` give its full output at every step."""
    full = getattr(neuron, "threshold", getattr(neuron, "levels", 1.0))
    return full * neuron.tau if isinstance(neuron, LIF) and neuron.decay_input else full


def make_norm(choice: NormChoice, channels: int, time_steps: int, neuron: nn.Module | None) -> Norm:
    """`neuron` is the one that this norm alone feeds. Without one, a norm on the potential moves to the input."""
    options: dict[str, Any] = dict(choice) if isinstance(choice, dict) else {"kind": choice}
    kind = options.pop("kind", "")
    require_known(kind, ("bn", "tdbn", "bntt", "tebn", "mpbn", "tsbn"), "norm")
    if neuron is None and kind == "tsbn":
        options["placement"] = "input"
    elif neuron is None and kind == "mpbn":
        kind = "bn"
    on_potential = kind == "mpbn" or (kind == "tsbn" and options.get("placement") != "input")
    # At γ = 1 a leaky neuron hardly fires at first, and learns slowly.
    if kind != "bn" and not on_potential and isinstance(neuron, IF):
        options.setdefault("threshold" if kind == "tdbn" else "scale", steady_current(neuron))
    try:
        if kind in ("bntt", "tebn", "tsbn"):
            return {"bntt": BNTT, "tebn": TEBN, "tsbn": TSBN}[kind](channels, time_steps, **options)
        return {"bn": BatchNorm, "tdbn": TdBN, "mpbn": MPBN}[kind](channels, **options)
    except TypeError as error:
        raise InputError(f"Bad options for the {kind} norm: {error}.") from None
