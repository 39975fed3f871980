"""Recognises layer normalisation, attention and padded convolution where they are spelt out."""

import attrs
import numpy as np

from calrt_async.compiler.draft import Call, Editor, Watch
from calrt_async.compiler.passes import spelt_attention
from calrt_async.compiler.passes.operands import either_way, number
from calrt_async.core.dtypes import FLOAT32
from calrt_async.ops.conv import Conv
from calrt_async.ops.elementwise import Add, Div, Mul, Pow, Reciprocal, Sqrt, Sub
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.normalization import LayerNormalization, RMSNormalization
from calrt_async.ops.reductions import ReduceMean
from calrt_async.ops.slicing import Gather, Pad

_ENDINGS = (Div, Mul, Add, MatMul, Conv)
_WIDEST_BORDER = 1 << 16


def recognise(edit: Editor, call: Call) -> str | None:
    kind = type(call.op)
    if kind is Gather:
        return spelt_attention.measure_result(edit, call)
    if kind not in _ENDINGS or not edit.scope.has_dtype(call.outputs[0], FLOAT32):
        return None
    if kind is Conv:
        return _padded_conv(edit, call)
    if edit.watch == Watch.BITS:  # these kernels scale and divide in an order of their own
        return _scale_or_bias(edit, call) if kind in (Mul, Add) else None
    if kind is MatMul:
        return spelt_attention.recognise(edit, call)
    return _normalization(edit, call) or _scale_or_bias(edit, call)


def _padded_conv(edit: Editor, call: Call) -> str | None:
    """A border of zeros becomes the convolution's own padding."""
    scope, conv, pad = edit.scope, call.op, edit.made_by(call.inputs[0], Pad)
    if pad is None or not isinstance(pad.op, Pad) or not isinstance(conv, Conv):
        return None
    x, amounts, value, axes = (*pad.inputs, "", "", "")[:4]
    fill = scope.scalar(value) if value else pad.op.value or 0
    if pad.op.mode != "constant" or fill != 0 or axes or conv.auto_pad.startswith("SAME"):
        return None
    rank = len(scope.shape(call.inputs[1]) or ())
    widths = np.asarray(scope.constants.get(amounts, ()) if amounts else pad.op.pads or ())
    if rank < 3 or widths.shape != (2 * rank,) or widths.dtype.kind != "i":
        return None
    widths = widths.reshape(2, rank)
    own = conv.pads or (0,) * (2 * rank - 4)
    if widths[:, :2].any() or widths.min() < 0 or len(own) != 2 * rank - 4:
        return None
    if max(widths.max(), *own) > _WIDEST_BORDER:
        return None
    pads = tuple((widths[:, 2:].ravel() + own).tolist())
    return edit.emit(attrs.evolve(conv, pads=pads, auto_pad="NOTSET"), x, *call.inputs[1:])


def _normalization(edit: Editor, call: Call) -> str | None:
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is `x - mean(x)`, or `x` itself for RMS.

    The kernel works its statistics out anew, so nothing else may read the model's.
    """
    for deviation, factor in either_way(call):
        root = factor if type(call.op) is Div else None
        if type(call.op) is Mul and (inverse := edit.made_by(factor, Reciprocal, Div, uses=1)):
            is_inverse = len(inverse.inputs) == 1 or number(edit, inverse.inputs[0]) == 1
            root = inverse.inputs[-1] if is_inverse else None
        sqrt = edit.made_by(root, Sqrt, uses=1) if root else None
        add = edit.made_by(sqrt.inputs[0], Add, uses=1) if sqrt else None
        for variance, constant in either_way(add) if add else ():
            epsilon, squares = number(edit, constant), _averaged(edit, variance)
            if epsilon is None or squares is None or _squared(edit, squares) != deviation:
                continue
            one = edit.scope.derive("one", lambda: np.ones((), FLOAT32))
            sub = edit.made_by(deviation, Sub, uses=3 if edit.made_by(squares, Mul) else 2)
            if sub and _averaged(edit, sub.inputs[1]) == sub.inputs[0]:
                return edit.emit(LayerNormalization(epsilon=epsilon), sub.inputs[0], one)
            return edit.emit(RMSNormalization(epsilon=epsilon), deviation, one)
    return None


def _scale_or_bias(edit: Editor, call: Call) -> str | None:
    """Take a vector that multiplies, or is added to, a normalisation into it."""
    scope = edit.scope
    for y, vector in either_way(call):
        norm = edit.made_by(y, LayerNormalization, RMSNormalization, uses=1)
        if norm is None or len(norm.outputs) > 1 or any(norm.inputs[2:]):
            continue
        if vector not in scope.constants or scope.constants[vector].ndim != 1:
            continue
        # An axis of unknown size may turn out to be 1, which the vector would then widen.
        sizes = [(scope.shape(name) or (1,))[-1] for name in (y, norm.inputs[1])]
        fits = scope.constants[vector].size in (1, *sizes)
        if not fits or not scope.has_dtype(norm.inputs[0], FLOAT32):
            continue
        if type(call.op) is Mul and scope.scalar(norm.inputs[1]) == 1:
            return edit.emit(norm.op, norm.inputs[0], vector)
        if type(call.op) is Add and type(norm.op) is LayerNormalization:
            return edit.emit(norm.op, *norm.inputs[:2], vector)
    return None


def _averaged(edit: Editor, name: str) -> str | None:
    """What `name` is the mean of, over the last axis."""
    call = edit.made_by(name, ReduceMean, uses=1)
    if call is None or not getattr(call.op, "keepdims", 0):
        return None
    axes = getattr(call.op, "axes", None) or [edit.scope.scalar(n) for n in call.inputs[1:]]
    rank = len(edit.scope.shape(call.inputs[0]) or ())
    return call.inputs[0] if list(axes) in ([-1], [rank - 1]) else None


def _squared(edit: Editor, name: str) -> str | None:
    call = edit.made_by(name, Pow, Mul, uses=1)
    if call is None:
        return None
    base, other = call.inputs
    return base if (other == base if type(call.op) is Mul else number(edit, other) == 2) else None
