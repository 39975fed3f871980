"""Shortens the way from one quantized tensor to the next.

Between a product's sums and its codes, a model spells out scales, a bias, perhaps a rounding and a
residual, and more scales. Their constants combine at load, to one multiply-add for each tensor.
"""

from typing import NamedTuple

import numpy as np

from calrt_async.compiler.draft import Call, Editor, Scope
from calrt_async.compiler.internal_ops import (
    INT8,
    UINT8,
    Affine,
    Centre,
    Encode,
    PackedConv,
    PackedMatMul,
    Snap,
    Whole,
)
from calrt_async.core.dtypes import FLOAT32, ONNX_NUMBERS
from calrt_async.ops.activations import Clip, Relu
from calrt_async.ops.cast import Cast
from calrt_async.ops.elementwise import Add, Div, Mul
from calrt_async.ops.layout import Concat
from calrt_async.ops.quantization import DequantizeLinear, QuantizeLinear

_ONE, _ZERO = np.ones(()), np.zeros(())
_DEEPEST = 16  # calls that one sum may span
_ORDINARY = 2.0**40  # scales further from 1 than this could overflow or fade where others do not


def prefer_unsigned(edit: Editor, call: Call) -> str | None:
    """Tiles take unsigned codes, so an activation that is only decoded again had better be such."""
    scope = edit.scope
    if type(call.op) is not DequantizeLinear or len(call.inputs) < 3:
        return None
    encode = edit.made_by(call.inputs[0], QuantizeLinear)
    if encode is None or len(encode.inputs) < 3 or getattr(encode.op, "output_dtype", None):
        return None
    zeros = [scope.constants.get(each.inputs[2]) for each in (encode, call)]
    if any(zero is None or zero.dtype != INT8 or zero.size != 1 for zero in zeros):
        return None
    first, second = (
        scope.constant(x.astype(np.int16) + 128, UINT8) for x in zeros if x is not None
    )
    if encode not in edit.notes:
        edit.notes[encode] = edit.emit(encode.op, *encode.inputs[:2], first, dtype=UINT8)
    return edit.emit(call.op, edit.notes[encode], call.inputs[1], second)


def join_codes(edit: Editor, call: Call) -> str | None:
    """Encode the decoded parts of a concatenation one by one, so that it is bytes that move."""
    join = edit.made_by(call.inputs[0], Concat, uses=1) if call.inputs else None
    if type(call.op) is not QuantizeLinear or join is None or call.op.block_size:
        return None
    if any(edit.scope.shape(name) != () for name in call.inputs[1:] if name):
        return None
    if not all(edit.made_by(name, DequantizeLinear) for name in join.inputs):
        return None
    dtype = edit.scope.dtype(call.outputs[0])
    parts = [edit.emit(call.op, x, *call.inputs[1:], dtype=dtype, like=x) for x in join.inputs]
    return edit.emit(join.op, *parts)


def skip_round_trip(edit: Editor, call: Call) -> str | None:
    """Codes that are decoded and encoded alike, as around a pooling, come out as they were."""
    scope = edit.scope
    decode = edit.made_by(call.inputs[0], DequantizeLinear) if call.inputs else None
    if type(call.op) is not QuantizeLinear or decode is None or call.op.precision:
        return None
    dtype = scope.dtype(call.outputs[0])
    if not scope.has_dtype(decode.inputs[0], UINT8, INT8) or scope.dtype(decode.inputs[0]) != dtype:
        return None
    if not all(
        scope.has_dtype(x, FLOAT32) for x in (call.inputs[0], call.inputs[1], decode.inputs[1])
    ):
        return None
    own, theirs = ([scope.scalar(name) for name in each.inputs[1:]] for each in (call, decode))
    is_alike = own == theirs and None not in own and 1 / _ORDINARY < own[0] < _ORDINARY
    return decode.inputs[0] if is_alike else None


class _Sum(NamedTuple):
    """`clip(sum(factor * value) + shift, low, high)`."""

    terms: list[tuple[np.ndarray, str]]
    shift: np.ndarray
    is_summed: bool
    """Whether a term stems from an integer product, whose scaling is ours to round."""
    low: float = -np.inf
    high: float = np.inf

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-np.inf, np.inf)


def combine_scales(edit: Editor, call: Call) -> str | None:
    """`edit.notes` holds the codes that stem from a product, and each snapped value's `Centre`."""
    if type(call.op) is Centre:
        return _snap(edit, call)
    if type(call.op) is not Encode:
        return None
    with np.errstate(all="ignore"):
        total = _trace(edit, call.inputs[0], _DEEPEST)
    numbers = [total.shift, *[factor for factor, _ in total.terms]]
    if not total.is_summed or not all(np.all(abs(x) < _ORDINARY) for x in numbers):
        return None
    codes = edit.emit(call.op, _spell(edit, total), call.inputs[1])
    edit.notes[codes] = None
    return codes


def _snap(edit: Editor, centre: Call) -> str | None:
    """Codes that nothing else reads need never become integers."""
    scope, encode = edit.scope, edit.made_by(centre.inputs[0], Encode, uses=1)
    if encode is None or not isinstance(encode.op, Encode):
        return None
    added, taken = (_constant(scope, call.inputs[1]) for call in (encode, centre))
    if added is None or taken is None or added.shape != taken.shape:
        return None
    snapped = edit.emit(Snap(encode.op.dtype), *encode.inputs)
    if not np.array_equal(added, taken):
        return edit.emit(Add(), snapped, scope.constant(added - taken, FLOAT32))
    edit.notes[snapped] = centre
    return snapped


def _trace(edit: Editor, name: str, depth: int, *, may_snap: bool = True) -> _Sum:
    """One product's epilogue will run the sum, so another's result had better come as codes."""
    scope, snapped = edit.scope, edit.notes.get(name)
    if snapped and may_snap:
        return _Sum([(_ONE, name)], _ZERO, snapped.inputs[0] in edit.notes)
    centre = snapped or edit.made_by(name, Centre)
    if centre and (zero := _constant(scope, centre.inputs[1])) is not None:
        return _Sum([(_ONE, centre.inputs[0])], -zero, is_summed=False)
    cast = edit.made_by(name, Cast)
    if cast and depth and (exact := edit.made_by(cast.inputs[0], Whole, uses=1)):
        return _trace(edit, exact.inputs[0], depth - 1)
    product = edit.made_by(cast.inputs[0] if cast else name, PackedConv, PackedMatMul)
    whole = _Sum([(_ONE, name)], _ZERO, product is not None and _takes_codes(product.op))
    call = edit.made_by(name, Add, Mul, Div, Affine, Relu, Clip)
    if call is None or not depth or not scope.has_dtype(name, FLOAT32):
        return whole
    # Another reader would have all this computed twice, which only a decoding is worth.
    if not (edit.made_by(name, type(call.op), uses=1) or edit.made_by(call.inputs[0], Centre)):
        return whole
    x = _trace(edit, call.inputs[0], depth - 1, may_snap=may_snap)
    if isinstance(call.op, Relu | Clip):
        return _clipped(scope, x, call) or whole
    constants = [y for other in call.inputs[1:] if (y := _constant(scope, other)) is not None]
    if type(call.op) is Add and not constants:
        rest = _trace(edit, call.inputs[1], depth // 2, may_snap=may_snap and not x.is_summed)
        return _added(x, rest) or whole
    if len(constants) < len(call.inputs[1:]):
        return whole
    if type(call.op) is Add:
        return _added(x, _Sum([], constants[0], False)) or whole
    scaled = _scaled(x, 1 / constants[0] if type(call.op) is Div else constants[0])
    if scaled and type(call.op) is Affine:
        return _added(scaled, _Sum([], constants[1], False)) or whole
    return scaled or whole


def _takes_codes(op: object) -> bool:
    return isinstance(op, PackedConv | PackedMatMul) and op.operand in (UINT8, INT8)


def _constant(scope: Scope, name: str) -> np.ndarray | None:
    """One that varies along one axis at most."""
    x = scope.constants.get(name)
    return x.astype(np.float64) if x is not None and x.size == max(x.shape, default=1) > 0 else None


def _agree(*constants: np.ndarray) -> bool:
    """Whether those that vary do so along the same axis."""
    varying = [x for x in constants if x.size > 1]
    return len({(x.size, x.shape[::-1].index(x.size)) for x in varying}) < 2


def _scaled(x: _Sum, factor: np.ndarray) -> _Sum | None:
    if not _agree(factor, x.shift, *[own for own, _ in x.terms]):
        return None
    if x.is_clipped:
        if factor.size > 1 or not 0 < (scale := factor.item()) < np.inf:
            return None
        x = x._replace(low=x.low * scale, high=x.high * scale)
    return x._replace(terms=[(own * factor, y) for own, y in x.terms], shift=x.shift * factor)


def _added(x: _Sum, y: _Sum) -> _Sum | None:
    if x.is_clipped or y.is_clipped or not _agree(x.shift, y.shift):
        return None
    return _Sum(x.terms + y.terms, x.shift + y.shift, x.is_summed or y.is_summed)


def _clipped(scope: Scope, x: _Sum, call: Call) -> _Sum | None:
    bounds = [0, np.inf]
    if isinstance(call.op, Clip):
        names = zip((*call.inputs[1:], "", "")[:2], (-np.inf, np.inf), strict=True)
        given = [scope.scalar(name) if name else default for name, default in names]
        bounds = given if call.op.opset >= 11 else list(call.op.bounds())
    if x.is_clipped or None in bounds or not bounds[0] <= bounds[1]:
        return None
    return x._replace(low=bounds[0], high=bounds[1])


def _spell(edit: Editor, x: _Sum) -> str:
    scope = edit.scope
    total = scope.constant(x.shift, FLOAT32)
    for factor, name in x.terms:
        if not scope.has_dtype(name, FLOAT32):
            name = edit.emit(Cast(to=ONNX_NUMBERS[FLOAT32]), name, dtype=FLOAT32, like=name)
        like = name if total in scope.constants else ""
        factors = scope.constant(factor, FLOAT32)
        total = edit.emit(Affine(), name, factors, total, dtype=FLOAT32, like=like)
    if not x.is_clipped:
        return total
    bounds = [scope.constant(bound, FLOAT32) for bound in (x.low, x.high)]
    return edit.emit(Clip(), total, *bounds, dtype=FLOAT32)
