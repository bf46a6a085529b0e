"""Writing files so that a crash leaves the old one or the new one, never part of either."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deepspike.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write to, which becomes `path` only if the block ends well."""
    scratch = path.with_name(f".partial.{path.name}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except InputError:
        raise
    except Exception as error:  # each writer reports a full disk by its own type
        raise InputError(f"Could not write {path} ({error}). Check the free space and permissions.") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
