"""Proves from the graph that requests can be joined along axis 0 without changing any answer.

The graph is followed for one row of a given shape, with the batch size as an unknown. What is shown
then holds for every batch size. Whatever no rule covers is refused.
"""

import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from calrt_async.compiler.row_independence import slopes
from calrt_async.compiler.row_independence.facts import BatchAxis, Entangled, Fact, NodeFacts
from calrt_async.compiler.row_independence.rules import RULES
from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.errors import CalrtError, InputError, ModelError, UnsupportedError
from calrt_async.ops.base import Operator, evaluate
from calrt_async.ops.registry import OperatorRegistry
from calrt_async.ops.shapes import ShapeReader

log = logging.getLogger(__name__)

_CACHED_SHAPES = 4096
_LARGEST_FOLLOWED = 1 << 16  # elements of a value that is computed in order to be followed
_TRIAL_EXTENTS = (64, 48, 224, 1)  # for dynamic axes, until the model accepts one
_LOOK_UPS = ("Gather", "GatherND")  # their rules account for row numbers in the indices

_RowTypes = tuple[tuple[np.dtype, Shape], ...]


class RowIndependence:
    """Raises `UnsupportedError`, with the reason, for a graph whose rows may affect each other."""

    def __init__(self, graph: Graph, operators: OperatorRegistry) -> None:
        for info in graph.inputs:
            _require_batch_axis(info)
        self._graph = graph
        self._ops = {node: _create(node, operators) for node in graph.walk()}
        self._holds = lru_cache(_CACHED_SHAPES)(self._try)
        # The reasons to refuse hardly depend on the other axes, so any shape that runs shows them.
        # If none of these does, `holds_for` alone decides.
        for extent in _TRIAL_EXTENTS:
            try:
                if (trial := _trial_types(graph, extent)) is not None:
                    self._prove(trial)
                break
            except (ModelError, InputError):
                continue

    def holds_for(self, inputs: Sequence[np.ndarray]) -> bool:
        """Whether requests whose rows have the types of these may be joined."""
        return self._holds(tuple((x.dtype, x.shape[1:]) for x in inputs))

    def _try(self, row_types: _RowTypes) -> bool:
        try:
            self._prove(row_types)
        except CalrtError as error:
            log.info("rows of shapes %s run unmerged: %s", [row for _, row in row_types], error)
            return False
        return True

    def _prove(self, row_types: _RowTypes) -> None:
        facts = {
            info.name: Fact(TensorType(dtype, (1, *shape)), BatchAxis(0))
            for info, (dtype, shape) in zip(self._graph.inputs, row_types, strict=True)
        }
        with np.errstate(all="ignore"):
            outputs = self._follow(self._graph, facts)
        for info, fact in zip(self._graph.outputs, outputs, strict=True):
            _require_unspoiled(fact)
            if fact.rows != BatchAxis(0) or fact.type.shape[0] != 1 or fact.slope is not None:
                makers = [node.label for node in self._graph.nodes if info.name in node.outputs]
                subject = " of ".join([f"output {info.name!r}", *makers])
                raise _refusal(subject, "its axis 0 does not hold one independent result a row")

    def _follow(self, graph: Graph, facts: dict[str, Fact]) -> list[Fact]:
        facts.update((name, Fact(TensorType.of(x))) for name, x in graph.constants.items())
        for node in graph.nodes:
            inputs = [facts[name] if name else None for name in node.inputs]
            try:
                if node.op_type == "If":
                    results = self._follow(node.subgraphs[_branch(inputs[0])], facts)
                else:
                    results = _step(node, self._ops[node], inputs)
            except Entangled as reason:
                raise _refusal(node.label, str(reason)) from None
            except (ArithmeticError, LookupError, ValueError) as error:
                # Some operators leave it to numpy to find shapes that do not fit.
                raise ModelError(f"{node.label}: {error}") from error
            if len(results) < len(node.outputs):
                raise ModelError(f"{node.label} lists more outputs than it has")
            facts.update(zip(node.outputs, results, strict=False))
        return [facts[info.name] for info in graph.outputs]


def _refusal(subject: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"requests cannot be batched because of {subject}: {reason}")


def _require_unspoiled(fact: Fact) -> None:
    if fact.spoiled_by:
        raise _refusal(fact.spoiled_by, "it uses the batch size, or a row's place in it, as data")


def _require_batch_axis(info: TensorInfo) -> None:
    subject = f"input {info.name!r}"
    if info.sequence or info.optional or info.shape == ():
        raise _refusal(subject, "it is not a tensor with a batch axis")
    if info.shape and isinstance(info.shape[0], int):
        raise _refusal(subject, f"its axis 0 is fixed at {info.shape[0]}")


def _create(node: Node, operators: OperatorRegistry) -> Operator:
    if operators.is_custom(node) or not operators.implements(node.domain, node.op_type, node.opset):
        raise _refusal(node.label, "it is not built in, so it may mix rows")
    try:
        op = operators.create(node)
    except CalrtError as error:
        raise type(error)(f"{node.label}: {error}") from error
    if not op.pure:
        raise _refusal(node.label, "its result is random")
    return op


def _trial_types(graph: Graph, extent: int) -> _RowTypes | None:
    types = []
    for info in graph.inputs:
        if info.dtype is None or info.shape is None:
            return None
        shape = [size if isinstance(size, int) else extent for size in info.shape[1:]]
        types.append((info.dtype, tuple(shape)))
    return tuple(types)


def _branch(condition: Fact | None) -> str:
    if condition is None or not condition.is_fixed or condition.type.value is None:
        raise Entangled("its condition depends on the batch")
    return "then_branch" if condition.type.value else "else_branch"


def _step(node: Node, op: Operator, inputs: list[Fact | None]) -> list[Fact]:
    """The facts about one node's outputs."""
    if op.op_type == "CastLike" and inputs[1]:
        inputs = [inputs[0], Fact(TensorType.of(np.empty(0, inputs[1].type.dtype)))]
    given = {index: fact for index, fact in enumerate(inputs) if fact}
    if isinstance(op, ShapeReader):
        return [_read_shape(op, given[0])]
    for fact in given.values():
        _require_unspoiled(fact)
    has_rows = any(fact.rows for fact in given.values())
    if op.dynamic or (has_rows and (op.domain or op.op_type not in RULES)):
        raise Entangled("it is not known to keep rows apart")
    settings = [given[index] for index in op.static_inputs if index in given]
    if any(fact.rows or fact.type.value is None for fact in settings):
        raise Entangled("the shape of its output depends on data")
    types = _output_types(op, [fact.type if fact else None for fact in inputs])
    if all(fact.is_fixed for fact in given.values()):
        return [Fact(y) for y in types]

    call = NodeFacts(op, inputs, types[0].shape)
    layouts: Sequence[BatchAxis | None] = [None] * len(types)
    if has_rows or not all(fact.is_fixed for fact in settings):
        if op.op_type not in RULES:
            raise Entangled("the shape of its output depends on the batch size")
        found = RULES[op.op_type](call)
        layouts = found if isinstance(found, list) else [found] * len(types)
    gradients = _output_slopes(call, types, has_rows=layouts[0] is not None)
    if gradients is None:
        # Exporters compute such values just to take their shape, so only a further use is refused.
        return [Fact(y, rows, None, node.label) for y, rows in zip(types, layouts, strict=False)]
    return [Fact(*parts) for parts in zip(types, layouts, gradients, strict=False)]


def _output_types(op: Operator, inputs: list[TensorType | None]) -> Sequence[TensorType]:
    op.check(*inputs)
    types = op.infer_types(*inputs)
    is_known = all(x is None or x.value is not None for x in inputs)
    if is_known and sum(y.size for y in types) <= _LARGEST_FOLLOWED:
        return [TensorType.of(y) for y in evaluate(op, [x and x.value for x in inputs])]
    return [TensorType(y.dtype, y.shape) for y in types]


def _output_slopes(
    call: NodeFacts, types: Sequence[TensorType], has_rows: bool
) -> Sequence[np.ndarray | None] | None:
    op = call.op
    if op.op_type == "Range":
        return [np.ones_like(types[0].value)]
    accounted = (1,) if has_rows and op.op_type in _LOOK_UPS else op.static_inputs
    sloped = [
        index
        for index, fact in enumerate(call.inputs)
        if fact and fact.slope is not None and index not in accounted
    ]
    if not sloped:
        return [None] * len(types)
    if has_rows and not all(call[index].rows for index in sloped):
        return None
    return slopes.follow(call, sloped, types)


def _read_shape(op: ShapeReader, x: Fact) -> Fact:
    value = op.of_shape(x.type.shape)
    if x.rows is None:
        return Fact(TensorType.of(value))
    doubled = list(x.type.shape)
    doubled[x.rows.axis] *= 2
    slope = np.asarray(op.of_shape(tuple(doubled)) - value)
    return Fact(TensorType.of(value), None, slope if slope.any() else None)
