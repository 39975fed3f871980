"""Makes one product of those that read the same value in turn, such as Q, K and V.

Packed weights are whole panels, so they need only lie side by side. Biases and scales are joined
likewise, to stay in the epilogue, and each result is a view. No bit changes.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import attrs
import numpy as np

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Draft, Editor, Packed, Scope, Watch
from calrt_async.compiler.internal_ops import PackedMatMul, PackedProduct
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.tensors import TensorInfo
from calrt_async.kernels.target import target
from calrt_async.ops.activations import Clip
from calrt_async.ops.base import Operator
from calrt_async.ops.elementwise import Add, Mul, Pow
from calrt_async.ops.layout import Split

_NEUTRAL: dict[type[Operator], np.float32] = {Add: np.float32(-0.0), Mul: np.float32(1)}
"""For a member that lacks a step, as keys often lack a bias."""


class _Member(NamedTuple):
    """A product, and the element-wise calls that would become its epilogue."""

    product: Call
    width: int
    steps: list[Call]

    @property
    def result(self) -> str:
        return (self.steps or [self.product])[-1].outputs[0]


class _Term(NamedTuple):
    """A call of the joined product's. Its operands are terms, names or constants."""

    op: Operator
    operands: "Sequence[_Term | str | np.ndarray]"
    stands_for: Sequence[str]


class _Group(NamedTuple):
    members: list[_Member]
    epilogue: list[_Term]
    """Each lacks its first operand, which is the result of the one before."""

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(member.product.inputs[1] for member in self.members)


def join_products(draft: Draft) -> None:
    groups = list(_groups_in(draft))
    # Weights that anything else reads, or that are joined in two ways, would be held twice.
    reads, joins = Counter(draft.reads()), Counter(group.weights for group in groups)
    leaders = {
        group.members[0].product: group
        for group in groups
        if all(reads[name] == joins[group.weights] for name in group.weights)
    }

    def rule(edit: Editor, call: Call) -> str | None:
        if group := leaders.get(call):
            edit.notes.update(_emit(edit, group))
        return edit.notes.get(call.outputs[0])

    if leaders:
        draft.rewrite(rule)


def _groups_in(draft: Draft) -> Iterator[_Group]:
    """With another product between two, the later result would wait in memory for its turn."""
    scope, products = draft.scope, []
    for call in draft.calls:
        for body in call.bodies.values():
            yield from _groups_in(body)
        if isinstance(call.op, PackedProduct):
            products.append(call)
    runs = [list(run) for _, run in groupby(products, lambda call: _kind(scope, call))]
    runs = [run for run in runs if len(run) > 1 and type(run[0].op) is PackedMatMul]
    if runs:
        yield from filter(None, map(_Finder(draft).group, runs))


def _kind(scope: Scope, call: Call) -> Hashable:
    """Equal for products that differ in their columns alone."""
    assert isinstance(call.op, PackedProduct)
    x, _, zero, _, weight_zeros = (*call.inputs, "", "", "")[:5]
    own = attrs.evolve(call.op, weight_shape=call.op.weight_shape[:1])
    return own, x, scope.scalar(zero) if zero in scope.constants else zero, bool(weight_zeros)


def _are_alike(first: Operator, second: Operator) -> bool:
    """An operator without attributes equals only itself."""
    return first == second if attrs.has(type(first)) else type(first) is type(second)


class _Finder:
    def __init__(self, draft: Draft) -> None:
        self._scope, self._outputs = draft.scope, set(draft.outputs)
        self._places = {name: i for i, call in enumerate(draft.calls) for name in call.outputs}
        self._calls, self._readers = draft.calls, defaultdict(list)
        for call in draft.calls:
            for name in call.reads:
                self._readers[name].append(call)

    def group(self, products: list[Call]) -> _Group | None:
        members = [member for call in products if (member := self._member(call))]
        epilogue = self._epilogue(members) if len(members) > 1 else None
        return None if epilogue is None else _Group(members, epilogue)

    def _member(self, product: Call) -> _Member | None:
        """None if joining would cost a copy or an element-wise pass."""
        assert isinstance(product.op, PackedProduct)
        member = _Member(product, product.op.weight_shape[1], [])
        while member.result not in self._outputs:
            readers = self._readers[member.result]
            if any(type(call.op) not in formulas.OPERATORS for call in readers):
                fits = member.width % target().panel == 0 and self._epilogue([member]) is not None
                return member if fits else None
            if len(readers) != 1:
                return None
            member.steps.append(readers[0])
        return None

    def _epilogue(self, members: list[_Member]) -> list[_Term] | None:
        values = [member.product.outputs[0] for member in members]
        pending, terms = [list(member.steps) for member in members], []
        while longest := max(pending, key=len):
            model, rows = longest[0], []
            for index, steps in enumerate(pending):
                if steps and _are_alike(steps[0].op, model.op):
                    call = steps.pop(0)
                    inputs = call.inputs
                    if type(call.op) in _NEUTRAL and inputs[0] != values[index]:
                        inputs = inputs[::-1]
                    if inputs[0] != values[index]:
                        return None
                    rows.append(inputs[1:])
                    values[index] = call.outputs[0]
                elif type(model.op) in _NEUTRAL and self._scope.has_dtype(values[index], FLOAT32):
                    rows.append([self._scope.constant(_NEUTRAL[type(model.op)])])
                else:
                    return None
            if (term := self._term(model.op, rows, members, tuple(values))) is None:
                return None
            terms.append(term)
        return terms

    def _term(
        self, op: Operator, rows: list[list[str]], members: list[_Member], results: Sequence[str]
    ) -> _Term | None:
        """`rows` has each member's operands."""
        if len({len(row) for row in rows}) > 1 or len({*map(self._scope.dtype, results)}) > 1:
            return None
        if type(op) in (Clip, Pow) and any(row != rows[0] for row in rows):  # they take one number
            return None
        operands = [self._side_by_side(names, members) for names in zip(*rows, strict=True)]
        known = [x for x in operands if x is not None]
        return _Term(op, known, results) if len(known) == len(operands) else None

    def _side_by_side(
        self, names: Sequence[str], members: list[_Member]
    ) -> _Term | str | np.ndarray | None:
        if self._is_shared(names, members):
            return names[0]
        if (columns := self._by_column(names, members)) is not None:
            return columns
        # A dynamic quantizer's scale is that of the weights times one that only a run gives.
        calls = [self._calls[self._places[name]] for name in names if name in self._places]
        if len(calls) < len(names) or any(type(call.op) is not Mul for call in calls):
            return None
        pairs = [sorted(call.inputs, key=self._scope.is_fixed) for call in calls]
        shared, own = zip(*pairs, strict=True)
        if (
            not self._is_shared(shared, members)
            or (columns := self._by_column(own, members)) is None
        ):
            return None
        return _Term(Mul(), [shared[0], columns], names)

    def _is_shared(self, names: Sequence[str], members: list[_Member]) -> bool:
        """Whether all are absent, or one number that is there before the first product."""
        is_ready = self._places.get(names[0], -1) < self._places[members[0].product.outputs[0]]
        is_number = not names[0] or self._scope.shape(names[0]) in ((), (1,))
        return len({*names}) == 1 and is_number and is_ready

    def _by_column(self, names: Sequence[str], members: list[_Member]) -> np.ndarray | None:
        parts = []
        for name, member in zip(names, members, strict=True):
            x = self._scope.constants.get(name)
            if x is None or x.shape not in ((), (1,), (member.width,)):
                return None
            parts.append(np.broadcast_to(x, member.width))
        return np.concatenate(parts) if len({x.dtype for x in parts}) == 1 else None


def _emit(edit: Editor, group: _Group) -> dict[str, str]:
    """Gives what takes the place of each member's result."""
    scope, products = edit.scope, [member.product for member in group.members]
    widths, first = tuple(member.width for member in group.members), products[0]
    assert isinstance(first.op, PackedProduct)

    def add(op: Operator, inputs: list[str], stands_for: Sequence[str]) -> str:
        name, shape = edit.emit(op, *inputs, like=stands_for[0]), scope.shape(stands_for[0])
        shape = None if shape is None else (*shape[:-1], sum(widths))
        scope.types[name] = TensorInfo(name, scope.dtype(name), shape)
        scope.watched[name] = max(scope.watched.get(old, Watch.NONE) for old in stands_for)
        return name

    def operand(x: _Term | str | np.ndarray) -> str:
        if isinstance(x, _Term):
            return add(x.op, [*map(operand, x.operands)], x.stands_for)
        return x if isinstance(x, str) else scope.derive((x.dtype, x.tobytes()), lambda: x)

    inputs = list(first.inputs)
    inputs[1] = scope.derive(group.weights, lambda: _in_a_row(scope, group.weights))
    for index, name in list(enumerate(inputs))[3:]:  # an integer product's sums and zero points
        if name:
            parts = [scope.constants[call.inputs[index]] for call in products]
            inputs[index] = scope.constant(np.concatenate(parts, -1))
    op = attrs.evolve(first.op, weight_shape=(first.op.weight_shape[0], sum(widths)))
    y = add(op, inputs, [call.outputs[0] for call in products])
    for term in group.epilogue:
        y = add(term.op, [y, *map(operand, term.operands)], term.stands_for)

    results = [member.result for member in group.members]
    views = edit.emit_many(Split(axis=-1, split=widths, output_count=len(widths)), [y], len(widths))
    for view, old in zip(views, results, strict=True):
        scope.types[view] = TensorInfo(view, scope.dtype(old), scope.shape(old))
        scope.watched[view] = scope.watched.get(old, Watch.NONE)
    return dict(zip(results, views, strict=True))


def _in_a_row(scope: Scope, names: Sequence[str]) -> Packed:
    parts = [scope.packed[name] for name in names]
    *starts, size = accumulate((part.size for part in parts), initial=0)

    def fill(out: np.ndarray) -> None:
        for part, start in zip(parts, starts, strict=True):
            part.fill(out[start : start + part.size])

    sources = [x for part in parts for x in part.sources]
    return Packed(parts[0].dtype, size, sources, fill, parts[0].kernels)
