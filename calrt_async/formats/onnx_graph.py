"""From an ONNX graph to a `Graph`: ordered, uniquely named, typed, and with functions expanded."""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import AttributeProto

from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.formats import contrib_types, control_flow_types, ml_types
from calrt_async.formats.onnx_contrib import contrib_function
from calrt_async.formats.onnx_functions import (
    LocalFunctions,
    check_nesting,
    check_node_count,
    newest_opset,
    read_domain,
    read_opsets,
    with_arguments,
)
from calrt_async.formats.onnx_order import describe, given_names, running_order, subgraphs
from calrt_async.formats.onnx_schemas import Inference, Schema, find_schema
from calrt_async.formats.onnx_tensors import TensorReader
from calrt_async.formats.onnx_types import read_type, text

Implements = Callable[[str, str, int], bool]

# The attributes that can hold a Constant node's value, and the dtypes of those that are not arrays.
_CONSTANT_DTYPES: Mapping[str, Any] = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


@attrs.frozen
class _Scope:
    """Where nodes are being read: a graph, or one call of a function."""

    names: ChainMap[str, str]
    """From the names in the file to the unique ones."""
    opsets: Mapping[str, int]
    nesting: int
    nodes: list[Node] = attrs.field(factory=list)
    constants: dict[str, np.ndarray] = attrs.field(factory=dict)
    reserved: Mapping[str, str] = attrs.field(factory=dict)
    """Unique names settled beforehand: those of the main graph, or of a function's results."""
    declared: Mapping[str, onnx.ValueInfoProto] = attrs.field(factory=dict)
    prefix: str = ""


class GraphReader:
    """Reads the graph of one model."""

    def __init__(self, model: onnx.ModelProto, tensors: TensorReader, implements: Implements):
        self._model = model
        self._tensors = tensors
        self._implements = implements
        self._functions = LocalFunctions(model)
        self._inference = Inference()
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()
        self._types: dict[str, TensorInfo] = {}
        self._values: dict[str, np.ndarray] = {}
        self._node_count = 0

    def read(self) -> Graph:
        proto = self._model.graph
        self._taken = given_names(proto).union(*(node.output for node in proto.node))
        reserved = {name: text(name) for name in self._taken}
        scope = _Scope(ChainMap(), read_opsets(self._model.opset_import), 0, reserved=reserved)
        return self._graph(proto, scope, passed=())

    def _graph(
        self, proto: onnx.GraphProto, scope: _Scope, passed: Sequence[TensorInfo | None]
    ) -> Graph:
        check_nesting(scope.nesting)
        declared = {value.name: value for value in (*proto.value_info, *proto.output)}
        scope = attrs.evolve(scope, declared=declared)
        for tensor in proto.initializer:
            self._add_constant(self._define(tensor.name, scope), self._tensors.dense(tensor), scope)
        for sparse in proto.sparse_initializer:
            name = self._define(sparse.values.name, scope)
            self._add_constant(name, self._tensors.sparse(sparse), scope)
        initialized = set(scope.names.maps[0])
        fed = [value for value in proto.input if value.name not in initialized]
        inputs = tuple(
            self._input(value, scope, passed[index] if index < len(passed) else None)
            for index, value in enumerate(fed)
        )
        for node in running_order(proto.node, scope.names.maps[0]):
            self._node(node, scope)
        outputs = tuple(self._output(value, scope) for value in proto.output)

        names = [info.name for info in (*inputs, *outputs)]
        names += [name for node in scope.nodes for name in (*node.inputs, *node.outputs)]
        types = {name: self._types[name] for name in names if name in self._types}
        return Graph(inputs, outputs, tuple(scope.nodes), scope.constants, types, text(proto.name))

    def _input(
        self, proto: onnx.ValueInfoProto, scope: _Scope, passed: TensorInfo | None
    ) -> TensorInfo:
        info = read_type(self._define(proto.name, scope), proto.type)
        if scope.nesting:
            # Nothing checks a body's inputs against its declarations, so their sizes may be stale.
            shape = None if info.shape is None else (None,) * len(info.shape)
            known = passed if passed is not None and info.dtype is None else info
            info = attrs.evolve(known, name=info.name, shape=shape)
        self._record_type(info.name, info)
        return info

    def _output(self, proto: onnx.ValueInfoProto, scope: _Scope) -> TensorInfo:
        if proto.name not in scope.names or not scope.names[proto.name]:
            raise ModelError(f"nothing defines the graph's output {proto.name!r}")
        info = read_type(scope.names[proto.name], proto.type)
        inferred = self._types.get(info.name)
        if inferred is None or info.dtype is None:
            return inferred or info
        if not scope.nesting and inferred.dtype != info.dtype:
            raise ModelError(
                f"output {info.name!r} is declared as {info.dtype}, but the graph gives "
                f"{inferred.dtype}"
            )
        return attrs.evolve(info, shape=inferred.shape) if info.shape is None else info

    def _node(self, proto: onnx.NodeProto, scope: _Scope) -> None:
        self._node_count += 1
        check_node_count(self._node_count)
        domain, op_type = read_domain(proto.domain), text(proto.op_type)
        function = self._functions.find(proto)
        if not scope.opsets and function is None:
            raise ModelError(f"{describe(proto)}: the model imports no opset")
        opset = scope.opsets[domain] if domain in scope.opsets else newest_opset(domain)
        inputs = tuple(self._look_up(name, proto, scope) for name in proto.input)
        outputs = tuple(name and self._define(name, scope) for name in proto.output)
        node_name = text(proto.name) and scope.prefix + proto.name
        node = Node(op_type, inputs, outputs, {}, node_name, domain, opset)

        schema = find_schema(domain, op_type, opset) if function is None else None
        if schema is not None:
            schema.check_attributes(proto)
        if (domain, op_type) == ("", "Constant"):
            self._constant_node(proto, node, scope)
            return
        input_types = self._infer(schema, proto, node) if schema is not None else None
        if not self._implements(domain, op_type, opset):
            if schema is not None:
                function = schema.function(proto, input_types)
            if function is None:
                function = contrib_function(proto, [self._types.get(x) for x in inputs])
            if function is not None:
                self._expand(function, proto, node, scope)
                return

        if attributes := {text(a.name): self._attribute(a, node, scope) for a in proto.attribute}:
            node = attrs.evolve(node, attributes=attributes)
        scope.nodes.append(node)
        if not domain and node.subgraphs:
            for name, info in zip(outputs, control_flow_types.output_types(node), strict=False):
                self._record_type(name, info)
        elif schema is None:
            self._trust_declared_dtypes(proto, node, scope)
            inferred = contrib_types.output_types(node, self._types)
            for name, info in zip(outputs, inferred, strict=False):
                self._record_type(name, info)
        elif domain == ml_types.ML_DOMAIN and outputs:
            self._record_type(outputs[0], ml_types.first_output(node, self._types))
        elif (domain, op_type) == ("", "Shape") and input_types is not None:
            self._record_static_shape(node)

    def _infer(
        self, schema: Schema, proto: onnx.NodeProto, node: Node
    ) -> dict[str, TensorInfo] | None:
        """Record the node's output types. Return its input types, if they are known and valid."""
        inputs = {
            local: name for local, name in zip(proto.input, node.inputs, strict=True) if local
        }
        if any(name not in self._types for name in inputs.values()):
            return None
        types = {local: self._types[name] for local, name in inputs.items()}
        if any(subgraphs(proto)):
            return types  # its outputs' types come from its subgraphs, which are read later
        values = {
            local: self._values[name] for local, name in inputs.items() if name in self._values
        }
        found = self._inference.output_types(schema, proto, types, values)
        is_valid = found is not None
        if not is_valid:  # Our operator may take shapes that onnx does not, and dtypes still hold.
            bare = {local: attrs.evolve(info, shape=None) for local, info in types.items()}
            found = self._inference.output_types(schema, proto, bare, {})
        for name, info in zip(node.outputs, found or (), strict=False):
            self._record_type(name, info)
        return types if is_valid else None

    def _trust_declared_dtypes(self, proto: onnx.NodeProto, node: Node, scope: _Scope) -> None:
        """Only the file says what a custom operator returns. Its shapes may well be stale."""
        for local, name in zip(proto.output, node.outputs, strict=True):
            if local in scope.declared:
                info = read_type(name, scope.declared[local].type)
                self._record_type(name, attrs.evolve(info, shape=None))

    def _record_static_shape(self, node: Node) -> None:
        """Exporters size one shape tensor after another, and ranks further on depend on that."""
        shape = self._types[node.inputs[0]].shape
        if shape is not None:
            part = shape[node.attributes.get("start") : node.attributes.get("end")]
            if all(isinstance(extent, int) for extent in part):
                self._values[node.outputs[0]] = np.array(part, np.int64)

    def _expand(
        self, function: onnx.FunctionProto, proto: onnx.NodeProto, call: Node, outer: _Scope
    ) -> None:
        check_nesting(outer.nesting + 1)
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelError(f"{call.label} has more inputs or outputs than its function")
        arguments = {a.name: a for a in (*function.attribute_proto, *proto.attribute)}
        names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, call.inputs, strict=False))
        results = [pair for pair in zip(function.output, call.outputs, strict=False) if pair[1]]
        omitted = {formal for formal, name in names.items() if not name}
        scope = attrs.evolve(
            outer,
            names=ChainMap(names),
            opsets={**outer.opsets, **read_opsets(function.opset_import)},
            nesting=outer.nesting + 1,
            reserved=dict(results),
            declared={},
            prefix=f"{call.name or next(iter(call.outputs), '')}/",
        )
        for inner in running_order(function.node, names):
            self._node(with_arguments(inner, arguments, omitted), scope)
        for formal, name in results:
            value = scope.names.get(formal)
            if not value:
                raise ModelError(f"{call.label}: its function does not define {formal!r}")
            if value != name:  # the function returns one of its inputs, or one value twice
                opset = scope.opsets.get("", 1)
                scope.nodes.append(Node("Identity", (value,), (name,), opset=opset))
                self._record_type(name, self._types.get(value))

    def _constant_node(self, proto: onnx.NodeProto, node: Node, scope: _Scope) -> None:
        attributes = [a for a in proto.attribute if a.name in _CONSTANT_DTYPES]
        if len(attributes) != 1 or len(node.outputs) != 1:
            raise ModelError(f"{node.label} must have one value and one output")
        value = self._attribute(attributes[0], node, scope)
        try:
            array = np.asarray(value, _CONSTANT_DTYPES[attributes[0].name])
        except (TypeError, ValueError, OverflowError) as error:
            raise ModelError(f"{node.label}: {error}") from error
        array.flags.writeable = False
        if node.outputs[0]:
            self._add_constant(node.outputs[0], array, scope)

    def _attribute(self, proto: AttributeProto, node: Node, scope: _Scope) -> Any:
        match proto.type:
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints)
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats)
            # A custom operator may keep binary data in a string; it can encode this back.
            case AttributeProto.STRING:
                return proto.s.decode(errors="surrogateescape")
            case AttributeProto.STRINGS:
                return tuple(item.decode(errors="surrogateescape") for item in proto.strings)
            case AttributeProto.TENSOR:
                return self._tensors.dense(proto.t)
            case AttributeProto.TENSORS:
                return tuple(map(self._tensors.dense, proto.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(proto.sparse_tensor)
            case AttributeProto.SPARSE_TENSORS:
                return tuple(map(self._tensors.sparse, proto.sparse_tensors))
            case AttributeProto.TYPE_PROTO:
                return read_type("", proto.tp)
            case AttributeProto.TYPE_PROTOS:
                return tuple(read_type("", item) for item in proto.type_protos)
            case AttributeProto.GRAPH:
                types = [self._types.get(name) for name in node.inputs]
                passed = control_flow_types.body_input_types(node.op_type, node.opset, types)
                inner = _Scope(scope.names.new_child(), scope.opsets, scope.nesting + 1)
                return self._graph(proto.g, attrs.evolve(inner, prefix=scope.prefix), passed)
            case AttributeProto.GRAPHS:
                raise UnsupportedError(f"{node.label}: {proto.name!r} is a list of graphs")
        raise ModelError(f"{node.label}: attribute {proto.name!r} has no type")

    def _look_up(self, name: str, node: onnx.NodeProto, scope: _Scope) -> str:
        try:
            return name and scope.names[name]
        except KeyError:
            raise ModelError(f"{describe(node)} reads {name!r}, which nothing defines") from None

    def _define(self, name: str, scope: _Scope) -> str:
        if not name:
            raise ModelError("an input or initializer has no name")
        if name in scope.names.maps[0]:
            raise ModelError(f"{name!r} is defined twice")
        unique = scope.reserved.get(name)
        if unique is None:
            unique = wanted = scope.prefix + text(name)
            while unique in self._taken:
                self._clashes[wanted] += 1
                unique = f"{wanted}#{self._clashes[wanted]}"
            self._taken.add(unique)
        scope.names[name] = unique
        return unique

    def _add_constant(self, name: str, value: np.ndarray, scope: _Scope) -> None:
        scope.constants[name] = self._values[name] = value
        self._types[name] = TensorInfo(name, value.dtype, value.shape)

    def _record_type(self, name: str, info: TensorInfo | None) -> None:
        if name and info is not None and (info.dtype is not None or info.map_of):
            self._types[name] = info if info.name == name else attrs.evolve(info, name=name)
