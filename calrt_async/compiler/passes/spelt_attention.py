"""Recognises attention where it is spelt out, with what exporters put before its products.

Shapes are not known yet, so the call keeps the parts that it stands for, and planning verifies.
"""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from calrt_async.compiler.attention_ops import Attend, Attention, Factor, Route
from calrt_async.compiler.draft import Call, Editor, Watch
from calrt_async.compiler.passes import attention_masks
from calrt_async.compiler.passes.attention_masks import Term
from calrt_async.compiler.passes.attention_operands import Operands, Path
from calrt_async.compiler.passes.operands import either_way, number
from calrt_async.core.dtypes import FLOAT32, HALVES, INT64
from calrt_async.core.tensors import TensorInfo
from calrt_async.ops.cast import Cast
from calrt_async.ops.elementwise import Add, Div, IsNaN, Mul, Tanh, Where
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.shapes import Shape
from calrt_async.ops.softmax import Softmax


@attrs.define
class _Match:
    """The calls of an attention pattern, last first, and the factors found among them."""

    edit: Editor
    is_in_halves: bool
    calls: list[Call]
    factors: list[tuple[str, Factor]] = attrs.field(factory=list)

    def take(self, name: str, *kinds: type, uses: int = 1) -> Call | None:
        call = self.edit.made_by(name, *kinds, uses=uses)
        if call is not None:
            self.calls.append(call)
        return call

    def unrounded(self, name: str) -> str:
        """Step back over casts to halves and back. Like its other values, these stay in float32."""
        edit = self.edit
        while self.is_in_halves and (wide := edit.made_by(name, Cast, uses=1)):
            narrow = edit.made_by(wide.inputs[0], Cast, uses=1)
            if narrow is None or not edit.scope.has_dtype(narrow.outputs[0], *HALVES):
                break
            if not edit.scope.has_dtype(narrow.inputs[0], FLOAT32):
                break
            self.calls += (wide, narrow)
            name = narrow.inputs[0]
        return name

    def unscaled(self, name: str) -> str:
        """Step back over multiplications and divisions by one number."""
        while call := self.edit.made_by(name, Mul, Div, uses=1):
            scalars = [p for p in either_way(call) if self.edit.scope.shape(p[1]) in ((), (1,))]
            if not scalars:
                break
            name, factor = scalars[0]
            self.calls.append(call)
            self.factors.append((factor, Factor(divides=type(call.op) is Div, is_cap=False)))
        return name

    def product(self, scores: str) -> Call | None:
        """Step back over the scale, and a cap of the form `c * tanh(x / c)`."""
        scores = self.unrounded(self.unscaled(self.unrounded(scores)))
        if self.factors and (tanh := self.take(scores, Tanh)):
            self.factors = [(name, kind._replace(is_cap=True)) for name, kind in self.factors]
            scores = self.unrounded(self.unscaled(tanh.inputs[0]))
        return self.take(scores, MatMul)


def recognise(edit: Editor, call: Call) -> str | None:
    """`call` is a product, which may be the pattern's second."""
    weights, v = call.inputs
    cast = edit.made_by(v, Cast)
    is_in_halves = cast is not None and edit.scope.has_dtype(cast.inputs[0], *HALVES)
    match = _Match(edit, is_in_halves and edit.watch < Watch.ZEROS, [call])
    weights = match.unrounded(weights)
    # PyTorch turns the NaN of a row that is masked throughout into zeros.
    if where := match.take(weights, Where):
        condition, zero, weights = where.inputs
        test = match.take(condition, IsNaN)
        if test is None or test.inputs[0] != weights or number(edit, zero) != 0:
            return None
    softmax = match.take(weights, Softmax, uses=2 if where else 1)
    if softmax is None or not isinstance(softmax.op, Softmax):
        return None
    for attempt, scores, terms in _unmasked(match, match.unrounded(softmax.inputs[0]), []):
        if product := attempt.product(scores):
            q, k = (attempt.unscaled(name) for name in product.inputs)
            if edit.scope.is_fixed(k) or edit.scope.is_fixed(v):  # better packed once, as weights
                return None
            attend = Attend(scale=1.0, zero_nan_rows=bool(where))
            operands = Operands(edit, k, v, attention_masks.as_one(edit, terms))
            return _emit(attempt, softmax.op, attend, q, operands)
    return None


def _unmasked(
    match: _Match, name: str, terms: list[Term]
) -> Iterator[tuple[_Match, str, list[Term]]]:
    """Each value from which masks and biases may lead to `name`, with those in their order."""
    yield attrs.evolve(match, calls=list(match.calls), factors=[]), name, terms
    if call := match.edit.made_by(name, Add, Where, uses=1):
        for scores, term in attention_masks.readings(match.edit, call, terms):
            earlier = attrs.evolve(match, calls=[*match.calls, call])
            yield from _unmasked(earlier, scores, [term, *terms])


def _emit(match: _Match, softmax: Softmax, attend: Attend, q: str, operands: Operands) -> str:
    calls = [*operands.calls, *match.calls[::-1]]
    made = [call.outputs[0] for call in calls]
    names = [q, operands.keys.source, operands.values.source, operands.uncut_mask]
    names += [name for name, _ in match.factors]
    reads = dict.fromkeys(name for call in calls for name in call.inputs)
    names += [name for name in reads if name not in names and name not in made]
    known = names + made

    def numbered(wanted: Sequence[str]) -> tuple[int, ...]:
        return tuple(map(known.index, wanted))

    def route(path: Path) -> Route:
        repeat, turn = ([call.outputs[0] for call in each] for each in (path.repeat, path.turn))
        return Route(numbered(repeat), numbered(turn), known.index(path.end))

    op = Attention(
        parts=tuple((call.op, numbered(call.inputs)) for call in calls),
        preparing=len(operands.calls),
        sizing=tuple(index for index, call in enumerate(calls) if call in operands.sizing),
        static_inputs=tuple(index for index in numbered(operands.sizes) if index < len(names)),
        keys=route(operands.keys),
        values=route(operands.values),
        mask_end=known.index(operands.mask),
        softmax=softmax,
        factors=tuple(kind for _, kind in match.factors),
        attend=attend,
    )
    edit, values = match.edit, operands.values
    result = edit.emit(op, *names)
    for name in (values.end, *[call.inputs[0] for call in values.cast]):
        edit.notes["attended", name] = result
    return result


def measure_result(edit: Editor, call: Call) -> str | None:
    """Reads the values' depth off the result instead, so that they need never be repeated."""
    scope, (sizes, index) = edit.scope, call.inputs
    shape = edit.made_by(sizes, Shape)
    if shape is None or shape.op != Shape() or ("attended", shape.inputs[0]) not in edit.notes:
        return None
    rank = len(scope.shape(shape.inputs[0]) or ())
    if rank < 2 or scope.scalar(index) not in (-1, rank - 1):
        return None
    result = edit.notes["attended", shape.inputs[0]]
    depth = edit.emit(Shape(start=-1), result, dtype=INT64)
    scope.types[depth] = TensorInfo(depth, INT64, (1,))
    return edit.emit(call.op, depth, scope.constant(np.zeros_like(scope.constants[index])))
