"""From what the user typed to a model file, on disk or on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from calrt_async.errors import InputError
from calrt_async.formats.hub import locate as locate

if TYPE_CHECKING:
    from calrt_async.core.graph import ModelSource


def read(path: Path, name: str | None) -> ModelSource:
    """Read a model's graph, without compiling it for any device."""
    from calrt_async.formats.sources import model_names, read_model
    from calrt_async.ops.registry import OperatorRegistry

    names = model_names(path) or ()
    if name is None and len(names) > 1:
        raise InputError(f"{str(path)!r} holds the models {list(names)}; choose one with --name")
    return read_model(path, name=name, implements=OperatorRegistry().implements)
