"""Follows a graph for one row of a given shape, with the batch size as an unknown.

What is shown then holds for every batch size. Whatever no rule covers is refused.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from calrt_async.compiler.attention_ops import Attention
from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.inference import infer, static_among, work_out
from calrt_async.compiler.internal_ops import Fused, KernelOnly
from calrt_async.compiler.row_independence import slopes
from calrt_async.compiler.row_independence.attention_rules import ATTENTION_RULES
from calrt_async.compiler.row_independence.classic_rules import CLASSIC_RULES, zipped
from calrt_async.compiler.row_independence.facts import BatchAxis, Entangled, Fact, NodeFacts
from calrt_async.compiler.row_independence.internal_rules import INTERNAL_RULES, Pointwise
from calrt_async.compiler.row_independence.rules import RULES, Rule
from calrt_async.compiler.walk import Walk
from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorType
from calrt_async.errors import CalrtError, ModelError, UnsupportedError
from calrt_async.ops.base import Operator
from calrt_async.ops.registry import OperatorRegistry, is_built_in
from calrt_async.ops.shapes import ShapeReader

_LARGEST_FOLLOWED = 1 << 16  # elements of a value that is computed in order to be followed
_LOOK_UPS = ("Gather", "GatherND")  # their rules account for row numbers in the indices


def draft_of(graph: Graph, operators: OperatorRegistry) -> Draft:
    """A graph as it was read, ready for `follow`."""
    return Draft.of(graph, lambda node: _create(node, operators), Scope())


def follow(draft: Draft, inputs: Sequence[Fact]) -> list[Fact]:
    """The facts about the outputs, or an `UnsupportedError` that says where rows may meet.

    The draft may be a compiled one.
    """
    facts = {name: Fact(TensorType.of(x)) for name, x in draft.scope.constants.items()}
    facts.update(zip(draft.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        _FactWalk(facts).enter(draft)
    outputs = [facts[name] for name in draft.outputs]
    for fact in outputs:
        _require_unspoiled(fact)
    return outputs


class _FactWalk(Walk):
    def condition(self, known: Fact) -> np.ndarray:
        if not known.is_fixed or known.type.value is None:
            raise Entangled("its condition depends on the batch")
        return known.type.value

    def fail(self, node: Node, error: Exception) -> NoReturn:
        if isinstance(error, Entangled):
            raise refusal(node.label, str(error)) from None
        # Some operators leave it to numpy to find shapes that do not fit.
        if isinstance(error, ModelError | ArithmeticError | LookupError | ValueError):
            super().fail(node, error)
        raise error

    def visit(self, call: Call) -> list[Fact]:
        inputs = [self.known[name] if name else None for name in call.inputs]
        return self._apply(call.op, inputs, call.node)

    def _apply(self, op: Operator, inputs: list[Fact | None], origin: Node) -> list[Fact]:
        if type(op) is Fused:
            sums = self._apply(op.producer, inputs[: op.arity], origin)[:1] if op.producer else []
            return self._apply(Pointwise(op.result), [*sums, *inputs[op.arity :]], origin)
        if type(op) is Attention:
            for part, arguments in op.parts:
                results = self._apply(part, [inputs[index] for index in arguments], origin)
                inputs.append(results[0])
            return results
        if op.op_type == "CastLike" and inputs[1]:
            inputs = [inputs[0], Fact(TensorType.of(np.empty(0, inputs[1].type.dtype)))]
        given = [fact for fact in inputs if fact]
        if isinstance(op, ShapeReader):
            return [_read_shape(op, given[0])]
        for fact in given:
            _require_unspoiled(fact)
        if op.op_type == "ZipMap" and is_built_in(type(op)):
            return [zipped(given[0])]
        is_batched = any(fact.batch for fact in given)
        rule = _rule_for(op)
        if op.dynamic or not op.pure or (is_batched and rule is None):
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
            if rule is None:
                raise Entangled("the shape of its output depends on the batch size")
            found = rule(node)
            batch_axes = [found] * len(types) if isinstance(found, BatchAxis) else found
        gradients = _output_slopes(node, types, is_batched=batch_axes[0] is not None)
        if gradients is None:
            # Exporters compute such values just for their shape, so only a further use is refused.
            pairs = zip(types, batch_axes, strict=False)
            return [Fact(y, batch, spoiled_by=origin.label) for y, batch in pairs]
        return [Fact(*parts) for parts in zip(types, batch_axes, gradients, strict=False)]


def _rule_for(op: Operator) -> Rule | None:
    if type(op) in ATTENTION_RULES:
        return ATTENTION_RULES[type(op)]
    if isinstance(op, KernelOnly):
        return INTERNAL_RULES.get(type(op))
    name = f"{op.domain}.{op.op_type}".lstrip(".")
    return RULES.get(name, CLASSIC_RULES.get(name)) if is_built_in(type(op)) else None


def refusal(subject: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"requests cannot be batched because of {subject}: {reason}")


def _require_unspoiled(fact: Fact) -> None:
    if fact.spoiled_by:
        raise refusal(fact.spoiled_by, "it uses the batch size, or a row's place in it, as data")


def _create(node: Node, operators: OperatorRegistry) -> Operator:
    if operators.is_custom(node) or not operators.implements(node.domain, node.op_type, node.opset):
        raise refusal(node.label, "it is not built in, so it may mix rows")
    try:
        op = operators.create(node)
    except CalrtError as error:
        raise type(error)(f"{node.label}: {error}") from error
    if not op.pure:
        raise refusal(node.label, "its result is random")
    return op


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
