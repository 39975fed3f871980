"""What the onnx package knows of standard operators: their output types and function bodies.

It is asked about one node at a time. That never holds the GIL for long, gives context-dependent
functions their input types, and lets each question be vetted before native code sees it.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

import attrs
import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import ModelError
from calrt_async.formats.onnx_order import describe
from calrt_async.formats.onnx_types import read_type, write_type

# Inference reads shapes, axes and scales from constants; all of those are short.
_SHORT = 128

# onnx reports a node that it cannot make sense of with any of these.
_REFUSALS = (
    shape_inference.InferenceError,
    onnx.checker.ValidationError,
    RuntimeError,
    ValueError,
    IndexError,
    OverflowError,
    MemoryError,
)


@attrs.frozen(eq=False)
class Schema:
    """A standard operator, as of one opset."""

    _schema: defs.OpSchema
    _opset: int
    attribute_types: Mapping[str, int]

    def check_attributes(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            expected = self.attribute_types.get(attribute.name, attribute.type)
            if attribute.type != expected:
                kind = onnx.AttributeProto.AttributeType.Name(expected)
                raise ModelError(f"{describe(node)}: attribute {attribute.name!r} must be {kind}")

    def infer(
        self,
        node: onnx.NodeProto,
        types: Mapping[str, TensorInfo],
        values: Mapping[str, np.ndarray],
    ) -> list[TensorInfo | None] | None:
        """The types of the node's outputs, from those of all its inputs; None if it is invalid."""
        signal = types.get(node.input[0]) if node.op_type == "STFT" and node.input else None
        if signal and signal.shape and len(signal.shape) == 2:  # as PyTorch exports a real one
            types = {**types, node.input[0]: attrs.evolve(signal, shape=(*signal.shape, 1))}
        data = {name: numpy_helper.from_array(value) for name, value in values.items()}
        protos = {name: _type_proto(info) for name, info in types.items()}
        imports = [helper.make_opsetid(self._schema.domain, self._opset)]
        try:
            found = shape_inference.infer_node_outputs(
                self._schema, node, protos, data, opset_imports=imports
            )
        except _REFUSALS:
            return None
        return [read_type(x, found[x]) if x and x in found else None for x in node.output]

    def function(
        self, node: onnx.NodeProto, types: Mapping[str, TensorInfo] | None
    ) -> onnx.FunctionProto | None:
        """The node in terms of other operators. `types` is None unless `infer` accepted them."""
        schema = self._schema
        try:
            if schema.has_context_dependent_function and types is not None:  # type: ignore[attr-defined]
                version = self._nearest(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
                inputs = [
                    _type_proto(types[name]).SerializeToString() if name else b""
                    for name in node.input
                ]
                body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                    version, node.SerializeToString(), inputs
                )
            elif schema.has_function:  # type: ignore[attr-defined]
                version = self._nearest(schema.function_opset_versions)  # type: ignore[attr-defined]
                body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
            else:
                return None
        except _REFUSALS:
            return None
        function = onnx.FunctionProto.FromString(body)
        for name, attribute in schema.attributes.items():
            if attribute.default_value.type:
                function.attribute_proto.append(attribute.default_value)
                function.attribute_proto[-1].name = name
        return function if function.node else None

    def _nearest(self, versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= self._opset), default=min(versions))


class Inference:
    """Asks each question about one model only once, since its layers repeat."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, list[TensorInfo | None] | None] = {}

    def output_types(
        self,
        schema: Schema,
        node: onnx.NodeProto,
        types: Mapping[str, TensorInfo],
        constants: Mapping[str, np.ndarray],
    ) -> list[TensorInfo | None] | None:
        """As `Schema.infer`, but the results may bear the names of an earlier node's."""
        values = {
            name: value
            for name, value in constants.items()
            if value.size <= _SHORT and value.ndim <= 1 and value.dtype != object
        }
        question: list[Hashable] = [schema, tuple(map(bool, node.output))]
        question += [attribute.SerializeToString() for attribute in node.attribute]
        for name in node.input:
            x, value = types.get(name), values.get(name)
            content = None if value is None else (value.shape, value.tobytes())
            question.append(x and (x.dtype, x.shape, x.sequence, x.optional, x.map_of, content))
        if (key := tuple(question)) not in self._answers:
            self._answers[key] = schema.infer(node, types, values)
        return self._answers[key]


@lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    if (domain, op_type) == ("", "Reshape") and 5 <= opset < 14:
        opset = 14  # the same operator, but from then on inference tells the result's rank
    try:
        schema = defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None
    types = {name: int(attribute.type.value) for name, attribute in schema.attributes.items()}  # type: ignore[attr-defined]
    return Schema(schema, opset, types)


def _type_proto(info: TensorInfo) -> onnx.TypeProto:
    if info.map_of:
        return write_type(info)
    shape = info.shape
    # Given a shape tensor's length, inference makes a result of that rank, however large.
    if shape and len(shape) == 1 and isinstance(shape[0], int) and shape[0] > _SHORT:
        shape = (None,) if info.dtype == np.int64 else shape
    return _nameless_type_proto(info.dtype, shape, info.sequence, info.optional)


@lru_cache(maxsize=1024)
def _nameless_type_proto(
    dtype: np.dtype | None, shape: tuple | None, sequence: bool, optional: bool
) -> onnx.TypeProto:
    return write_type(TensorInfo("", dtype, shape, sequence=sequence, optional=optional))
