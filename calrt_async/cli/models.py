"""From what the user typed to a model file, on disk or on the Hugging Face hub."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from calrt_async.errors import InputError
from calrt_async.formats.locations import locate as locate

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


def share_host_nodes(
    wanted: Sequence[tuple[Path, str | None]], host_nodes: Sequence[str] | None
) -> list[list[str]]:
    """Each model's own `--host-node` values. One need not match in all the models."""
    from calrt_async.devices.fallback.host_nodes import share_out

    if not host_nodes:
        return [[] for _ in wanted]
    return share_out([read(path, name).graph for path, name in wanted], host_nodes)
