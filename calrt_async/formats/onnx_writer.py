"""From a `Graph` back to ONNX, for backends that hand a whole model to another engine."""

import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.formats.onnx_schemas import find_schema
from calrt_async.formats.onnx_types import write_type

_OLDEST_IR_VERSION = 7  # in older ones, every initializer must also be an input
_MOST_INLINE_BYTES = 1 << 30  # protobuf ends at 2 GiB, and each engine copies a message it parses
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads smaller constants, and only inline ones
_WEIGHTS_FILE = "weights.bin"


def write_onnx(graph: Graph) -> bytes:
    """A serialised ModelProto that computes what `graph` does."""
    if _weight_bytes(graph) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError("the model's weights are too large for ONNX without external data")
    return _write_model(graph).SerializeToString()


def export_onnx(graph: Graph) -> bytes | str:
    """The same, or for large weights the path of temporary files that last as long as `graph`."""
    if _weight_bytes(graph) <= _MOST_INLINE_BYTES:
        return write_onnx(graph)
    folder = Path(tempfile.mkdtemp(prefix="calrt-"))
    remove = weakref.finalize(graph, shutil.rmtree, folder, ignore_errors=True)
    try:
        return str(_write_files(graph, folder))
    except OSError as error:
        remove()
        raise ModelError(f"the weights cannot be written to {folder}: {error}") from error


def _weight_bytes(graph: Graph) -> int:
    return sum(value.nbytes for value in graph.constants.values())


def _write_files(graph: Graph, folder: Path) -> Path:
    model = _write_model(attrs.evolve(graph, constants={}, types=_types(graph)))
    with (folder / _WEIGHTS_FILE).open("wb") as weights:
        for name, value in graph.constants.items():
            tensor = numpy_helper.from_array(value, name)
            if value.nbytes >= _LEAST_EXTERNAL_BYTES and not value.dtype.hasobject:
                offset = weights.tell()
                length = weights.write(tensor.raw_data)
                tensor = onnx.TensorProto(name=name, data_type=tensor.data_type, dims=value.shape)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                place = {"location": _WEIGHTS_FILE, "offset": offset, "length": length}
                for key, entry in place.items():
                    tensor.external_data.add(key=key, value=str(entry))
            model.graph.initializer.append(tensor)
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def _write_model(graph: Graph) -> onnx.ModelProto:
    if untyped := [info.name for info in graph.inputs if info.dtype is None]:
        raise UnsupportedError(
            f"ONNX needs the dtypes of {untyped}, which could not be inferred; "
            "declare them in the model's value_info"
        )
    # The bodies of expanded functions have opsets of their own, and a model has one for a domain.
    opsets: dict[str, int] = defaultdict(int)
    for node in graph.walk():
        if not _suits_any_opset(node):
            opsets[node.domain] = max(opsets[node.domain], node.opset)
    opsets[""] = opsets[""] or 21
    try:
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        needed = helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model = onnx.ModelProto(ir_version=max(needed, _OLDEST_IR_VERSION), opset_import=imports)
        _write_graph(graph, model.graph, opsets, {}, nested=False)
    except (TypeError, ValueError) as error:
        raise ModelError(f"the graph cannot be written as ONNX: {error}") from error
    return model


def _suits_any_opset(node: Node) -> bool:
    """Rewrites add Identity nodes, which carry the default opset and not the model's."""
    return (node.domain, node.op_type) == ("", "Identity")


def _types(graph: Graph) -> dict[str, TensorInfo]:
    constants = {name: TensorInfo(name, x.dtype, x.shape) for name, x in graph.constants.items()}
    return {**graph.types, **constants, **{info.name: info for info in graph.inputs}}


def _write_graph(
    graph: Graph,
    proto: onnx.GraphProto,
    opsets: Mapping[str, int],
    outer: Mapping[str, TensorInfo],
    *,
    nested: bool,
) -> None:
    types = {**outer, **_types(graph)}
    proto.name = graph.name or "graph"
    proto.input.extend(_value_info(info.name, info) for info in graph.inputs)
    for name, value in graph.constants.items():
        proto.initializer.append(numpy_helper.from_array(value, name))
    named = set()
    for node in graph.nodes:
        # Engines refuse two nodes of one name.
        name = "" if node.name in named else node.name
        named.add(name)
        written = helper.make_node(
            node.op_type, node.inputs, node.outputs, name, domain=node.domain
        )
        for key, value in node.attributes.items():
            if isinstance(value, Graph):
                body = written.attribute.add(name=key, type=onnx.AttributeProto.GRAPH)
                _write_graph(value, body.g, opsets, types, nested=True)
            else:
                written.attribute.append(_attribute(node, key, value))
        if _is_outdated(node, opsets[node.domain]):
            proto.MergeFrom(_upgraded(node, written, opsets[node.domain], types))
        else:
            proto.node.append(written)

    computed = {name for node in graph.nodes for name in node.outputs}
    for index, info in enumerate(graph.outputs):
        name = info.name
        if nested and name not in computed:  # each result of a subgraph needs a node of its own
            name = f"{info.name}#{id(graph):x}.{index}"
            proto.node.append(helper.make_node("Identity", [info.name], [name]))
        computed.discard(name)
        proto.output.append(_value_info(name, info))


def _is_outdated(node: Node, opset: int) -> bool:
    """Whether `opset` has another version of the node's operator. Control flow only gains types."""
    if node.opset == opset or node.subgraphs or _suits_any_opset(node):
        return False
    try:
        return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version > node.opset
    except onnx.defs.SchemaError:
        return False


def _upgraded(
    node: Node, written: onnx.NodeProto, opset: int, types: Mapping[str, TensorInfo]
) -> onnx.GraphProto:
    """The nodes and initializers that do in `opset` what one older node does."""
    inputs, outputs = (
        [
            _value_info(name, types.get(name) or TensorInfo(name, None, None))
            for name in names
            if name
        ]
        for names in (dict.fromkeys(node.inputs), node.outputs)
    )
    alone = helper.make_model(
        helper.make_graph([written], "alone", inputs, outputs),
        opset_imports=[helper.make_opsetid(node.domain, node.opset)],
    )
    try:
        if node.domain:
            raise RuntimeError("only the standard domain can be converted")
        converted = version_converter.convert_version(alone, opset).graph
    except (
        RuntimeError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnsupportedError(
            f"{node.label} follows opset {node.opset} and cannot join others of {opset}: {error}"
        ) from error
    # The converter numbers the values that it adds from the start for each node.
    own = {"", *node.inputs, *node.outputs}

    def unique(name: str) -> str:
        return name if name in own else f"{outputs[0].name}#{name}"

    for each in converted.node:
        each.input[:], each.output[:] = [*map(unique, each.input)], [*map(unique, each.output)]
    for tensor in converted.initializer:
        tensor.name = unique(tensor.name)
    return onnx.GraphProto(node=converted.node, initializer=converted.initializer)


def _value_info(name: str, info: TensorInfo) -> onnx.ValueInfoProto:
    if info.dtype is None:
        return onnx.ValueInfoProto(name=name)
    return helper.make_value_info(name, write_type(info))


def _attribute(node: Node, key: str, value: Any) -> onnx.AttributeProto:
    if not isinstance(value, tuple):
        return helper.make_attribute(key, _item(value))
    if value:
        return helper.make_attribute(key, [_item(item) for item in value])
    schema = find_schema(node.domain, node.op_type, node.opset)
    kind: Any = schema.attribute_types.get(key) if schema else None
    return onnx.AttributeProto(name=key, type=kind or onnx.AttributeProto.INTS)


def _item(value: Any) -> Any:
    match value:
        case str():
            return value.encode(errors="surrogateescape")
        case np.ndarray():
            return numpy_helper.from_array(value)
        case TensorInfo():
            return write_type(value)
    return value
