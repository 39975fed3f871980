"""Reading a model in whichever format it comes. Only ONNX costs an import of `onnx`."""

import os
from collections.abc import Callable
from typing import Any

import attrs

from calrt_async.core.graph import ModelSource
from calrt_async.formats.calbin_file import MAGIC, CalbinReader
from calrt_async.formats.files import map_file
from calrt_async.formats.hub import is_hub_address
from calrt_async.formats.locations import locate


def read_model(
    source: Any, *, name: str | None = None, implements: Callable[[str, str, int], bool]
) -> ModelSource:
    """Read a path, hub address or bytes (ONNX or calbin), an open calbin or an `onnx.ModelProto`.

    `name` picks a model from a calbin, and names any other.
    """
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    elif is_hub_address(source):
        source = locate(source)
    calbin = _as_calbin(source)
    if calbin is not None:
        return calbin.read(name)
    from calrt_async.formats.onnx_reader import read_onnx

    model = read_onnx(source, implements=implements)
    return model if name is None else attrs.evolve(model, name=name)


def model_names(source: Any) -> tuple[str, ...] | None:
    """The names of a calbin's models, or None if `source` is not a calbin."""
    calbin = _as_calbin(source)
    return None if calbin is None else calbin.names


def _as_calbin(source: Any) -> CalbinReader | None:
    if isinstance(source, CalbinReader):
        return source
    if isinstance(source, bytes):
        return CalbinReader(source) if source.startswith(MAGIC) else None
    if isinstance(source, str | os.PathLike):
        path = locate(source)
        # The suffix counts too, so that a calbin with a damaged start is reported as one.
        if path.suffix.lower() == ".calbin" or map_file(path)[: len(MAGIC)] == MAGIC:
            return CalbinReader(path)
    return None
