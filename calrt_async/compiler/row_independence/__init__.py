"""Proves from the graph that requests can be joined along axis 0 without changing any answer.

The graph is followed for one row of a given shape, with the batch size as an unknown. What is shown
then holds for every batch size. Whatever no rule covers is refused.
"""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import NoReturn

import numpy as np

from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.inference import infer, static_among, work_out
from calrt_async.compiler.row_independence import slopes
from calrt_async.compiler.row_independence.facts import BatchAxis, Entangled, Fact, NodeFacts
from calrt_async.compiler.row_independence.rules import RULES
from calrt_async.compiler.walk import Walk
from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.errors import CalrtError, InputError, ModelError, UnsupportedError
from calrt_async.ops.base import Operator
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
        self._draft = Draft.of(graph, lambda node: _create(node, operators), Scope())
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
        facts |= {name: Fact(TensorType.of(x)) for name, x in self._draft.scope.constants.items()}
        with np.errstate(all="ignore"):
            _FactWalk(facts).enter(self._draft)
        for info in self._graph.outputs:
            fact = facts[info.name]
            _require_unspoiled(fact)
            if fact.batch != BatchAxis(0) or fact.type.shape[0] != 1 or fact.slope is not None:
                makers = [node.label for node in self._graph.nodes if info.name in node.outputs]
                subject = " of ".join([f"output {info.name!r}", *makers])
                raise _refusal(subject, "its axis 0 does not hold one independent result a row")


class _FactWalk(Walk):
    def condition(self, known: Fact) -> np.ndarray:
        if not known.is_fixed or known.type.value is None:
            raise Entangled("its condition depends on the batch")
        return known.type.value

    def fail(self, node: Node, error: Exception) -> NoReturn:
        if isinstance(error, Entangled):
            raise _refusal(node.label, str(error)) from None
        # Some operators leave it to numpy to find shapes that do not fit.
        if isinstance(error, ModelError | ArithmeticError | LookupError | ValueError):
            super().fail(node, error)
        raise error

    def visit(self, call: Call) -> list[Fact]:
        op, inputs = call.op, [self.known[name] if name else None for name in call.inputs]
        if op.op_type == "CastLike" and inputs[1]:
            inputs = [inputs[0], Fact(TensorType.of(np.empty(0, inputs[1].type.dtype)))]
        given = [fact for fact in inputs if fact]
        if isinstance(op, ShapeReader):
            return [_read_shape(op, given[0])]
        for fact in given:
            _require_unspoiled(fact)
        is_batched = any(fact.batch for fact in given)
        if op.dynamic or (is_batched and (op.domain or op.op_type not in RULES)):
            raise Entangled("it is not known to keep rows apart")
        settings = static_among(op, inputs)
        if any(fact.batch or fact.type.value is None for fact in settings):
            raise Entangled("the shape of its output depends on data")
        input_types = [fact.type if fact else None for fact in inputs]
        types = infer(op, input_types)
        if sum(y.size for y in types) <= _LARGEST_FOLLOWED:
            types = work_out(op, input_types, types, always=True)
        if all(fact.is_fixed for fact in given):
            return [Fact(y) for y in types]

        node = NodeFacts(op, inputs, types[0].shape)
        batch_axes: Sequence[BatchAxis | None] = [None] * len(types)
        if is_batched or not all(fact.is_fixed for fact in settings):
            if op.op_type not in RULES:
                raise Entangled("the shape of its output depends on the batch size")
            found = RULES[op.op_type](node)
            batch_axes = found if isinstance(found, list) else [found] * len(types)
        gradients = _output_slopes(node, types, is_batched=batch_axes[0] is not None)
        if gradients is None:
            # Exporters compute such values just for their shape, so only a further use is refused.
            pairs = zip(types, batch_axes, strict=False)
            return [Fact(y, batch, spoiled_by=call.node.label) for y, batch in pairs]
        return [Fact(*parts) for parts in zip(types, batch_axes, gradients, strict=False)]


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


def _output_slopes(
    node: NodeFacts, types: Sequence[TensorType], is_batched: bool
) -> Sequence[np.ndarray | None] | None:
    op = node.op
    if op.op_type == "Range":
        return [np.ones_like(types[0].value)]
    accounted = (1,) if is_batched and op.op_type in _LOOK_UPS else op.static_inputs
    sloped = [
        index
        for index, fact in enumerate(node.inputs)
        if fact and fact.slope is not None and index not in accounted
    ]
    if not sloped:
        return [None] * len(types)
    if is_batched and not all(node[index].batch for index in sloped):
        return None
    return slopes.follow(node, sloped, types)


def _read_shape(op: ShapeReader, x: Fact) -> Fact:
    value = op.of_shape(x.type.shape)
    if x.batch is None:
        return Fact(TensorType.of(value))
    doubled = list(x.type.shape)
    doubled[x.batch.axis] *= 2
    slope = np.asarray(op.of_shape(tuple(doubled)) - value)
    return Fact(TensorType.of(value), None, slope if slope.any() else None)
