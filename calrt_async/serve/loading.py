"""Loading the files that a server is started with, and naming their models."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calrt_async.devices.fallback.host_nodes import share_out
from calrt_async.errors import InputError, UnsupportedError
from calrt_async.formats.hub import locate
from calrt_async.formats.sources import model_names
from calrt_async.serve.protocol import model_metadata

if TYPE_CHECKING:
    from calrt_async import Model, Runtime


def load_models(
    runtime: Runtime,
    paths: Iterable[str | os.PathLike[str]],
    *,
    host_nodes: Iterable[str] = (),
    **load_options: Any,
) -> dict[str, Model]:
    """Load an ONNX file under its stem, and each model of a calbin under its own name.

    Each of `host_nodes` has to match in only one of the models.
    """
    named, models = _name_models(map(locate, paths)), {}
    shares: list[list[str]] = [[] for _ in named]
    if host_nodes:
        graphs = [runtime._manager.read(path, member, ()).graph for path, member in named.values()]
        shares = share_out(graphs, host_nodes)
    for (name, (path, member)), share in zip(named.items(), shares, strict=True):
        model = runtime.load_sync(path, name=member, host_nodes=share, **load_options)
        try:
            model_metadata(name, model.inputs, model.outputs)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name!r} cannot be served: {error}") from None
        models[name] = model
    return models


def _name_models(paths: Iterable[Path]) -> dict[str, tuple[Path, str | None]]:
    """Settle every name first, so that a clash does not wait for a long load."""
    named: dict[str, tuple[Path, str | None]] = {}
    for path in paths:
        for member in model_names(path) or [None]:
            name = member or path.stem
            if "/" in name:
                raise InputError(f"the model name {name!r} in {path} cannot be part of a URL")
            if name in named:
                raise InputError(
                    f"{named[name][0]} and {path} would both be served as {name!r}; rename one"
                )
            named[name] = (path, member)
    return named
