"""Reading ONNX models. Large weights stay where they lie, as views of the mapped file."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

import attrs
import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from calrt_async.core.graph import Graph, ModelSource
from calrt_async.core.limits import MAX_NESTING
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import CalrtError, InputError, ModelError
from calrt_async.formats.external_data import relative_path
from calrt_async.formats.files import Contents, PathLike, map_file, release_pages
from calrt_async.formats.onnx_graph import GraphReader, Implements
from calrt_async.formats.onnx_tensors import TensorReader
from calrt_async.formats.onnx_types import read_type, text
from calrt_async.formats.onnx_wire import without_large_tensors
from calrt_async.formats.quantization import with_quantization


def read_onnx(
    source: PathLike | bytes | onnx.ModelProto,
    *,
    implements: Implements,
    edit: Callable[[onnx.ModelProto], None] | None = None,
) -> ModelSource:
    """Read a model, expanding functions for the nodes that `implements` turns down.

    `implements` takes a domain, an operator's name and an opset. A node that is neither
    implemented nor a function stays as it is, for the backend to run or refuse.

    `edit` may look at the parsed model and change it first. Large tensors may lack their data.
    """
    read = partial(_read, implements=implements, edit=edit)
    if isinstance(source, onnx.ModelProto):
        return read(source, TensorReader(), "", source.SerializeToString)
    if isinstance(source, bytes):
        return read(_parse(source), TensorReader(source), "", lambda: source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a model is given as a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    path = Path(source).absolute()
    contents = map_file(path)
    try:
        tensors = TensorReader(contents, path)
        return read(_parse(contents), tensors, path.stem, lambda: str(path))
    except ModelError as error:
        raise ModelError(f"{os.fspath(source)!r}: {error}") from error


def read_tensor(path: PathLike) -> np.ndarray:
    """Read a file that holds one TensorProto, as the `.pb` files of ONNX's test data do."""
    try:
        return TensorReader().dense(onnx.TensorProto.FromString(map_file(Path(path))[:]))
    except (CalrtError, DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{os.fspath(path)!r} is not an ONNX tensor: {error}") from error


def external_files(path: PathLike) -> list[PurePosixPath]:
    """The files that hold a model's external data, relative to its folder. None is opened."""
    locations: set[str] = set()
    pending: list[Message] = [_parse(map_file(Path(path)))]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            locations.update(text(x.value) for x in message.external_data if x.key == "location")
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending += [value] if isinstance(value, Message) else value
    return sorted({relative_path(location) for location in locations})


def _parse(contents: Contents) -> onnx.ModelProto:
    if contents[:23] == b"version https://git-lfs":
        raise ModelError("a Git LFS pointer, not an ONNX model; run `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(without_large_tensors(memoryview(contents)))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(
            f"not an ONNX model, damaged, or nested past the limit of {MAX_NESTING}: {error}"
        ) from error
    finally:
        release_pages(contents)


def _read(
    model: onnx.ModelProto,
    tensors: TensorReader,
    name: str,
    original: Callable[[], bytes | str],
    *,
    implements: Implements,
    edit: Callable[[onnx.ModelProto], None] | None,
) -> ModelSource:
    if not model.HasField("graph"):
        raise ModelError("empty, or not an ONNX model: it has no graph")
    if not model.graph.output:
        raise ModelError("the graph has no outputs")
    if edit is not None:
        edit(model)
    graph = with_quantization(GraphReader(model, tensors, implements).read())
    name, overridable = name or graph.name or "model", _overridable(model, graph)
    return ModelSource(name, graph, _metadata(model), original=original, overridable=overridable)


def _overridable(model: onnx.ModelProto, graph: Graph) -> tuple[TensorInfo, ...]:
    listed = {value.name: value for value in model.graph.input if value.name in graph.constants}
    return tuple(
        attrs.evolve(read_type(name, value.type), dtype=graph.constants[name].dtype)
        for name, value in listed.items()
    )


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    # Free text in some other encoding is no reason to refuse a model, so it is left out.
    metadata = {
        entry.key: entry.value
        for entry in model.metadata_props
        if isinstance(entry.key, str) and isinstance(entry.value, str)
    }
    if model.producer_name:
        metadata["producer"] = f"{text(model.producer_name)} {text(model.producer_version)}".strip()
    if model.model_version:
        metadata["revision"] = str(model.model_version)
    return metadata
