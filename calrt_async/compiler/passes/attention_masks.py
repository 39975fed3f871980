"""Makes the one mask that the kernel adds from all that a model does to its scores."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from calrt_async.compiler.attention_ops import InLines
from calrt_async.compiler.draft import Call, Editor
from calrt_async.compiler.passes.operands import either_way, number
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.tensors import TensorInfo
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast
from calrt_async.ops.elementwise import Add, Mul, Where
from calrt_async.ops.layout import Expand, Transpose
from calrt_async.ops.slicing import Slice
from calrt_async.ops.views import Reshape, Unsqueeze

_LOWEST = float(np.finfo(np.float32).min)
_MOST_TERMS = 3  # such as a bias, causality and padding
_HIDING = -1e4  # the mildest number that models hide a key with


class Term(NamedTuple):
    """A call on the scores, with no name among its inputs where it reads them."""

    op: Operator
    inputs: tuple[str, ...]


def readings(edit: Editor, call: Call, later: Sequence[Term]) -> Iterator[tuple[str, Term]]:
    """The inputs of an Add or a Where that may be scores, and what it then does to them."""
    if len(later) == _MOST_TERMS:
        return
    if type(call.op) is Add:
        # Terms are summed before they meet the scores. Two biases might cancel, but masks do not.
        biases = [x for x in later if type(x.op) is Add and not _is_mask(edit, x.inputs[1])]
        for scores, other in either_way(call):
            if not biases or _is_mask(edit, other):
                yield scores, Term(call.op, ("", other))
        return
    for index in (1, 2):
        scores, fill = call.inputs[index], call.inputs[3 - index]
        if _is_at_most(edit, fill, _LOWEST) and all(_only_hides(edit, x) for x in later):
            inputs = ["" if i == index else name for i, name in enumerate(call.inputs)]
            yield scores, Term(call.op, tuple(inputs))


def as_one(edit: Editor, terms: Sequence[Term]) -> str:
    """What the terms make of scores of zero. Layers that have the same terms share it."""
    scope, mask = edit.scope, ""

    def shared(op: Operator, *inputs: str) -> str:
        numbers = [name if (x := number(edit, name)) is None else repr(x) for name in inputs]
        if (key := (type(op), *numbers)) not in edit.notes:
            name = edit.notes[key] = edit.emit(op, *inputs)
            scope.types[name] = TensorInfo(name, FLOAT32, None)
        return edit.notes[key]

    for op, inputs in terms:
        if type(op) is Add and _may_lie_across(edit, inputs[1], is_alone=len(terms) == 1):
            inputs = ("", shared(InLines(), inputs[1]))
        if type(op) is Add and not mask:
            mask = inputs[1]
        else:
            mask = mask or scope.derive("zero", lambda: np.zeros((), FLOAT32))
            mask = shared(op, *[name or mask for name in inputs])
    return mask


def _may_lie_across(edit: Editor, name: str, *, is_alone: bool) -> bool:
    """Whether this may hold a table's bias, with the heads innermost, and serve several layers."""
    if not is_alone:
        return not _is_mask(edit, name)
    # The model has joined it with its masks. A choice between numbers is left for `Operands`.
    call = edit.made_by(name, Add, Where, Transpose)
    if call is None or not edit.is_shared(name):
        return False
    return any(number(edit, x) is None for x in call.inputs[-2:])


def _only_hides(edit: Editor, term: Term) -> bool:
    return type(term.op) is Where or _is_mask(edit, term.inputs[1])


def _is_mask(edit: Editor, name: str) -> bool:
    """Whether it is made as exporters make zeros and hiding numbers from a choice or from ones."""
    while call := edit.made_by(name, Cast, Expand, Reshape, Slice, Unsqueeze):
        name = call.inputs[0]
    if (call := edit.made_by(name, Where, Mul)) is None:
        return False
    return any(_is_at_most(edit, x, _HIDING) for x in call.inputs)


def _is_at_most(edit: Editor, name: str, limit: float) -> bool:
    return isinstance(x := number(edit, name), float) and x <= limit
