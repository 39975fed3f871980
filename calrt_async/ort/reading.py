"""Reading a session's model, as its options would have it."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import attrs
import numpy as np
import onnx
from onnx import helper, numpy_helper

from calrt_async.core.graph import ModelSource
from calrt_async.errors import ModelError
from calrt_async.formats.files import map_file
from calrt_async.formats.locations import locate
from calrt_async.formats.onnx_graph import Implements
from calrt_async.formats.onnx_order import subgraphs
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.formats.onnx_types import read_dtype
from calrt_async.formats.onnx_writer import export_onnx
from calrt_async.ort.errors import InvalidArgument, NoSuchFile, UnsupportedModel
from calrt_async.ort.metadata import ModelMetadata, NodeArg, node_args, read_metadata
from calrt_async.ort.options import SessionOptions

_ORT_FORMAT = b"ORTM"  # a flatbuffer's identifier, which follows its first four bytes
_FIRST_IR_WITH_OVERRIDES = 4  # Before it, every initializer had to be listed as an input.
_RANDOM_OPERATORS = frozenset(
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
) | {"Bernoulli", "Multinomial"}


@attrs.frozen(eq=False)
class SessionModel:
    source: ModelSource
    metadata: ModelMetadata
    inputs: tuple[NodeArg, ...]
    outputs: tuple[NodeArg, ...]
    overridable: tuple[NodeArg, ...]


def read_for_session(
    file: str | bytes, options: SessionOptions, seed: int | None, implements: Implements
) -> SessionModel:
    parsed = []

    def edit(model: onnx.ModelProto) -> None:
        parsed.append(model)
        _fix_sizes(model.graph, options)
        _replace_initializers(model.graph, options._initializers)
        if seed is not None:
            _seed_random_nodes(model, seed)

    if isinstance(file, str) and not os.path.exists(file):
        raise NoSuchFile(f"cannot load {file!r}: the file does not exist")
    found = file if isinstance(file, bytes) else locate(file)
    try:
        source = read_onnx(found, implements=implements, edit=edit)
    except ModelError:
        if (found if isinstance(found, bytes) else map_file(found))[4:8] == _ORT_FORMAT:
            raise UnsupportedModel(
                "ONNX Runtime's .ort format is not supported; load the .onnx that it was made from"
            ) from None
        raise
    (model,), graph = parsed, source.graph
    if options._initializers or seed is not None:  # A backend must not run the file as it was.
        source = attrs.evolve(source, original=partial(export_onnx, graph))
    overridable = source.overridable if model.ir_version >= _FIRST_IR_WITH_OVERRIDES else ()
    return SessionModel(
        source,
        read_metadata(model),
        inputs=node_args(graph.inputs, model.graph.input, {}),
        outputs=node_args(graph.outputs, model.graph.output, graph.types),
        overridable=node_args(overridable, model.graph.input, {}),
    )


def _fix_sizes(graph: onnx.GraphProto, options: SessionOptions) -> None:
    for value in graph.input:
        for dimension in value.type.tensor_type.shape.dim:
            size = options._sizes_by_denotation.get(dimension.denotation.lower())
            size = options._sizes_by_name.get(dimension.dim_param, size)
            if size is None:
                continue
            if dimension.dim_value > 0 and dimension.dim_value != size:
                raise InvalidArgument(
                    f"cannot override a size of input {value.name!r} with {size}: it is fixed "
                    f"at {dimension.dim_value}"
                )
            dimension.dim_value = size


def _replace_initializers(graph: onnx.GraphProto, values: Mapping[str, np.ndarray]) -> None:
    """Values of other names are passed over, since several models may share the options."""
    for tensor in graph.initializer:
        if (value := values.get(tensor.name)) is None:
            continue
        dtype, shape = read_dtype(tensor.data_type), tuple(tensor.dims)
        if (value.dtype, value.shape) != (dtype, shape):
            raise InvalidArgument(
                f"initializer {tensor.name!r} is {dtype} {list(shape)}, but its replacement is "
                f"{value.dtype} {list(value.shape)}"
            )
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


def _seed_random_nodes(model: onnx.ModelProto, seed: int) -> None:
    seeds = random.Random(seed)
    for body in (model.graph, *model.functions):
        for node in _with_nested(body.node):
            is_random = node.op_type in _RANDOM_OPERATORS and not node.domain
            if is_random and all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(helper.make_attribute("seed", seeds.random()))


def _with_nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _with_nested(graph.node)
