"""The error that bad input raises, and helpers that word it."""

import dataclasses
import difflib
import importlib
import unicodedata
from collections.abc import Collection
from typing import Any


class InputError(ValueError):
    """Something the user gave is wrong. The message names it and the cure; the command prints it as it is."""


def require_known(name: object, choices: Collection[str], what: str) -> None:
    """Raise unless `name` is one of `choices`, suggesting the nearest."""
    if isinstance(name, str) and name in choices:
        return
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    cure = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    raise InputError(f"Unknown {what} {name!r}. {cure}")


def require_count(value: object, what: str, least: int = 1, most: int | None = None) -> None:
    """Raise unless `value` is a whole number in range."""
    if isinstance(value, int) and not isinstance(value, bool) and least <= value <= (value if most is None else most):
        return
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise InputError(f"{what} must be a whole number {bounds}, not {value!r}.")


def from_settings(kind: Any, values: object, what: str) -> Any:
    """The dataclass `kind` from a model's `preprocessing`: the inverse of `dataclasses.asdict`."""
    fields = dataclasses.fields(kind)
    needed = [field.name for field in fields if field.default is dataclasses.MISSING]
    if not isinstance(values, dict) or not values.keys() >= set(needed):
        raise InputError(
            f"The {what} settings need {', '.join(needed)}, but are {values!r}. "
            "Set model.preprocessing before saving the model, or correct its config.json."
        )
    for name in values:
        require_known(name, [field.name for field in fields], f"{what} setting")
    return kind(**values)


def import_extra(module: str, extra: str) -> Any:
    """An optional dependency, or an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f'This needs the {extra} extra. In the deepspike clone, run: pip install ".[{extra}]"'
        ) from None


def some_of(names: Collection[str], most: int = 4) -> str:
    """The first few names, for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + rest


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name cannot steer the terminal or break a table."""
    controls = "Cc", "Cs", "Zl", "Zp"
    return "".join(ascii(letter)[1:-1] if unicodedata.category(letter) in controls else letter for letter in text)
