"""How many multiply-accumulates a node holds, in its convolutions and matrix products."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs

from calrt_async.core.graph import Node
from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.control import branch_for
from calrt_async.ops.einsum import Einsum
from calrt_async.ops.registry import OperatorRegistry, is_built_in


class _Unknown(Exception):
    """A count needs a shape or a value that only running the model would give."""


@attrs.frozen
class MacCounter:
    types: Mapping[str, TensorType]
    """What follows from the inputs."""
    declared: Mapping[str, TensorInfo]
    """For the values that do not, such as a loop's results."""
    operators: OperatorRegistry

    def count(self, node: Node) -> int | None:
        """None if it depends on the data, or if the operator is not one of ours."""
        try:
            return self._count(node)
        except (_Unknown, IndexError, ModelError):  # declared shapes have passed no check
            return None

    def _count(self, node: Node) -> int:
        if not self._may_multiply(node):
            return 0
        if node.op_type == "If" and self._is_ours(node):
            branch = node.subgraphs[branch_for(_Operands(node, self).value(0))]
            return sum(map(self._count, branch.nodes))
        if node.subgraphs or not self._is_ours(node):
            raise _Unknown
        return _RULES[node.op_type](_Operands(node, self))

    def _may_multiply(self, node: Node) -> bool:
        inner = (each for body in node.subgraphs.values() for each in body.nodes)
        return (
            node.op_type in _RULES or not self._is_ours(node) or any(map(self._may_multiply, inner))
        )

    def _is_ours(self, node: Node) -> bool:
        cls = self.operators.find(node.domain, node.op_type, node.opset)
        return cls is not None and is_built_in(cls)


@attrs.frozen
class _Operands:
    node: Node
    counter: MacCounter

    def has(self, position: int) -> bool:
        return any(self.node.inputs[position : position + 1])

    def shape(self, position: int) -> Shape:
        return self._shape_of(self.node.inputs[position])

    def size(self, position: int) -> int:
        return math.prod(self.shape(position))

    @property
    def result_size(self) -> int:
        return math.prod(self._shape_of(self.node.outputs[0]))

    def value(self, position: int) -> Any:
        known = self.counter.types.get(self.node.inputs[position])
        if known is None or known.value is None:
            raise _Unknown
        return known.value

    def _shape_of(self, name: str) -> Shape:
        if name in self.counter.types:
            return self.counter.types[name].shape
        info = self.counter.declared.get(name)
        if info is None or info.shape is None or not all(type(n) is int for n in info.shape):
            raise _Unknown
        return tuple(map(int, info.shape))  # type: ignore[arg-type]


def _convolution(x: _Operands, filters: int = 1) -> int:
    return x.result_size * math.prod(x.shape(filters)[1:])


def _transposed_convolution(x: _Operands) -> int:
    return x.size(0) * math.prod(x.shape(1)[1:])


def _product(x: _Operands) -> int:
    return x.result_size * x.shape(0)[0 if x.node.attributes.get("transA") else -1]


def _recurrence(x: _Operands) -> int:
    """Each position of each sequence, padding included, meets all weights of all directions."""
    return math.prod(x.shape(0)[:2]) * (x.size(1) + x.size(2))


def _attention(x: _Operands) -> int:
    """Hidden keys count, as they do where attention is spelt out."""
    keys = x.shape(1)[-2] + (x.shape(4)[2] if x.has(4) else 0)
    return (x.size(0) + x.result_size) * keys


def _multi_head_attention(x: _Operands) -> int:
    source = x.shape(1 if x.has(1) else 0)
    keys = source[2 if len(source) == 4 else 1]
    if x.has(6):
        keys += x.value(8).item() if x.has(8) else x.shape(6)[2]
    queries = x.size(0) if x.has(1) else x.size(0) // 3  # else packed with keys and values
    return (queries + x.result_size) * keys


def _group_query_attention(x: _Operands) -> int:
    return 2 * x.result_size * x.value(6).item()


def _einsum(x: _Operands) -> int:
    """As products of two factors, from the left."""
    shapes = [x.shape(position) for position in range(len(x.node.inputs))]
    terms, result = Einsum(equation=x.node.attributes["equation"]).labels([*map(len, shapes)])
    extents: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        extents |= {c: n for c, n in zip(term, shape, strict=True) if extents.get(c, 1) == 1}
    total, labels = 0, set(terms[0])
    for index in range(1, len(terms)):
        labels |= set(terms[index])
        total += math.prod(extents[label] for label in labels)
        labels &= set(result + "".join(terms[index + 1 :]))
    return total


def _linear_model(x: _Operands) -> int:
    tables = (x.node.attributes.get(name, ()) for name in ("coefficients", "support_vectors"))
    return math.prod(x.shape(0)[:-1]) * sum(map(len, tables))


_RULES: dict[str, Callable[[_Operands], int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv"), _convolution),
    "QLinearConv": partial(_convolution, filters=3),
    "ConvTranspose": _transposed_convolution,
    **dict.fromkeys(
        ("Gemm", "MatMul", "MatMulBnb4", "MatMulInteger", "MatMulNBits", "QLinearMatMul"), _product
    ),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
    "Einsum": _einsum,
    **dict.fromkeys(
        ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor"), _linear_model
    ),
}
