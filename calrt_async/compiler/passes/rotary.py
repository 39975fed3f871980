"""Recognises rotary embedding where it is spelt out. The kernel rounds just as the nodes do."""

from calrt_async.compiler.draft import Call, Editor
from calrt_async.compiler.head_ops import RotateHalves
from calrt_async.compiler.passes.operands import number
from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.ops.cast import Cast
from calrt_async.ops.elementwise import Add, Div, Mul, Neg
from calrt_async.ops.layout import Concat
from calrt_async.ops.shapes import Shape
from calrt_async.ops.slicing import Gather, Slice
from calrt_async.ops.views import Unsqueeze

_TO_THE_END = 2**63 - 1
_MIDDLE = 0.5  # as a bound that the model works out from the axis, as traced exports do


def recognise(edit: Editor, call: Call) -> str | None:
    """`x * cos + concat(-x[..., half:], x[..., :half]) * sin`."""
    if type(call.op) is not Add or not edit.scope.has_dtype(call.outputs[0], FLOAT32):
        return None
    first, second = (edit.made_by(name, Mul, uses=1) for name in call.inputs)
    if first is None or second is None:
        return None
    for straight, crossed in ((first, second), (second, first)):
        for swapped, sin in (crossed.inputs, crossed.inputs[::-1]):
            x, half = _swapped_halves(edit, swapped)
            if x in straight.inputs:
                cos = straight.inputs[1 - straight.inputs.index(x)]
                return edit.emit(RotateHalves(None if half == _MIDDLE else int(half)), x, cos, sin)
    return None


def _swapped_halves(edit: Editor, name: str) -> tuple[str, float]:
    """What `name` is made from and where that is cut, or else no name."""
    concat = edit.made_by(name, Concat, uses=1)
    if concat is None or not isinstance(concat.op, Concat) or len(concat.inputs) != 2:
        return "", 0
    negated = edit.made_by(concat.inputs[0], Neg, uses=1)
    upper, lower = _span(edit, negated.inputs[0] if negated else ""), _span(edit, concat.inputs[1])
    if upper is None or lower is None:
        return "", 0
    x, half, end = upper
    depth = (edit.scope.shape(x) or (None,))[-1]
    reaches_end = end >= (depth if isinstance(depth, int) else _TO_THE_END)
    fits = half > 0 and lower == (x, 0, half) and reaches_end and _is_last(edit, x, concat.op.axis)
    return (x, half) if fits else ("", 0)


def _span(edit: Editor, name: str) -> tuple[str, float, float] | None:
    """The source, start and end of a plain slice of the last axis."""
    call = edit.made_by(name, Slice, uses=1)
    if call is None or len(call.inputs) < 4:
        return None
    x, *settings = call.inputs
    start, end = (_bound(edit, x, name) for name in settings[:2])
    axis = edit.scope.scalar(settings[2])
    is_plain = all(edit.scope.scalar(step) == 1 for step in settings[3:] if step)
    if start is None or end is None or not is_plain or not _is_last(edit, x, axis):
        return None
    return x, start, end


def _bound(edit: Editor, x: str, name: str) -> float | None:
    scope = edit.scope
    if name in scope.constants:
        return scope.scalar(name) if scope.constants[name].dtype.kind == "i" else None
    while (call := edit.made_by(name, Cast, Unsqueeze)) and scope.has_dtype(name, INT64):
        name = call.inputs[0]
    halving = edit.made_by(name, Div)
    if halving is None or number(edit, halving.inputs[1]) != 2:
        return None
    extent = edit.made_by(halving.inputs[0], Gather)
    shape = edit.made_by(extent.inputs[0], Shape) if extent else None
    if extent is None or shape is None or shape.op != Shape() or shape.inputs[0] != x:
        return None
    return _MIDDLE if _is_last(edit, x, scope.scalar(extent.inputs[1])) else None


def _is_last(edit: Editor, name: str, axis: int | None) -> bool:
    return axis in (-1, len(edit.scope.shape(name) or ()) - 1)
