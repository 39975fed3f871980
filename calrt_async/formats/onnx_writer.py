"""From a `Graph` back to ONNX, for backends that hand a whole model to another engine."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.formats.onnx_schemas import find_schema
from calrt_async.formats.onnx_types import write_type

_OLDEST_IR_VERSION = 7  # in older ones, every initializer must also be an input


def write_onnx(graph: Graph) -> bytes:
    """A serialised ModelProto that computes what `graph` does."""
    if sum(value.nbytes for value in graph.constants.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError("the model's weights are too large for ONNX without external data")
    # The bodies of functions keep their own opsets, which ONNX requires to agree with the model's.
    opsets: dict[str, int] = defaultdict(int)
    for node in graph.walk():
        opsets[node.domain] = max(opsets[node.domain], node.opset)
    opsets[""] = opsets[""] or 21
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        needed = helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model = onnx.ModelProto(ir_version=max(needed, _OLDEST_IR_VERSION), opset_import=imports)
        _write_graph(graph, model.graph, nested=False)
    except (TypeError, ValueError) as error:
        raise ModelError(f"the graph cannot be written as ONNX: {error}") from error
    return model.SerializeToString()


def _write_graph(graph: Graph, proto: onnx.GraphProto, *, nested: bool) -> None:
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
            written.attribute.append(_attribute(node, key, value))
        proto.node.append(written)

    computed = {name for node in graph.nodes for name in node.outputs}
    for index, info in enumerate(graph.outputs):
        name = info.name
        if nested and name not in computed:  # each result of a subgraph needs a node of its own
            name = f"{info.name}#{id(graph):x}.{index}"
            proto.node.append(helper.make_node("Identity", [info.name], [name]))
        computed.discard(name)
        proto.output.append(_value_info(name, info))


def _value_info(name: str, info: TensorInfo) -> onnx.ValueInfoProto:
    if info.dtype is None:
        return onnx.ValueInfoProto(name=name)
    return helper.make_value_info(name, write_type(info))


def _attribute(node: Node, key: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, Graph):
        proto = onnx.AttributeProto(name=key, type=onnx.AttributeProto.GRAPH)
        _write_graph(value, proto.g, nested=True)
        return proto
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
