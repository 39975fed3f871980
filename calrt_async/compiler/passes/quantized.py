"""Brings the QDQ, QLinear and dynamic forms of quantization to integer products and formulas."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import attrs

from calrt_async.compiler.draft import Call, Editor, Scope, Watch
from calrt_async.compiler.internal_ops import (
    INT8,
    INT32,
    UINT8,
    Affine,
    Centre,
    Encode,
    MeanOfCodes,
    PackedConv,
    PackedMatMul,
    Total,
    Whole,
)
from calrt_async.compiler.passes.decompose import per_channel
from calrt_async.core.dtypes import FLOAT32, ONNX_NUMBERS
from calrt_async.core.tensors import TensorInfo
from calrt_async.ops import elementwise as math
from calrt_async.ops import quantization as q
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast
from calrt_async.ops.conv import Conv, Convolution
from calrt_async.ops.matmul import Gemm, MatMul
from calrt_async.ops.pooling import AveragePool, MaxPool

BYTES = (UINT8, INT8)
_DEEPEST_SUM = 2**31 // 255**2  # more terms could wrap around in int32, as floats would not
_WIDEST_POOL = 2**24 // 255  # so that a sum of codes is exact in float32


class Codes(NamedTuple):
    """Quantized values, with the names of their scale and zero point."""

    codes: str
    scale: str
    zero: str


def use_integer_products(edit: Editor, call: Call) -> str | None:
    op, scope = call.op, edit.scope
    if type(op) in (q.QLinearConv, q.QLinearMatMul):
        return _from_qlinear(edit, call)
    if _is_to_float(op):
        return _from_cast_product(edit, call.inputs[0])
    if type(op) not in (Conv, MatMul, Gemm, MaxPool, AveragePool):
        return None
    x_call = edit.made_by(call.inputs[0], q.DequantizeLinear)
    if x_call is None or not _is_per_tensor(scope, x := _codes(x_call)):
        return None
    if not scope.has_dtype(x_call.outputs[0], FLOAT32):
        return None
    if type(op) is MaxPool:  # a positive scale keeps the order, so pool the narrower codes
        if len(call.outputs) > 1 or not (scope.scalar(x.scale) or 0) > 0:
            return None
        return edit.emit(x_call.op, edit.emit(op, x.codes, dtype=scope.dtype(x.codes)), *x[1:])
    if type(op) is AveragePool:
        zero = x.zero or scope.constant(0, scope.dtype(x.codes))
        if not 1 <= len(op.kernel_shape) <= 3 or not 0 < prod(op.kernel_shape) <= _WIDEST_POOL:
            return None
        if not scope.has_dtype(zero, *BYTES) or scope.dtype(zero) != scope.dtype(x.codes):
            return None
        return edit.emit(math.Mul(), edit.emit(MeanOfCodes(op), x.codes, zero), x.scale)

    w_call = edit.made_by(call.inputs[1], q.DequantizeLinear)
    if w_call is None or not isinstance(w_call.op, q.DequantizeLinear) or w_call.op.block_size:
        return None
    w, rank = _codes(w_call), len(scope.shape(w_call.inputs[0]) or ())
    if not _is_constant(scope, w) or (rank < 3 if type(op) is Conv else rank != 2):
        return None
    if isinstance(op, Gemm) and (op.transA or op.alpha != 1 or op.beta != 1):
        return None
    output_axis = 0 if type(op) is Conv or (isinstance(op, Gemm) and op.transB) else 1
    weights = scope.constants[w.codes]
    if weights.size > _DEEPEST_SUM * weights.shape[output_axis]:
        return None
    if scope.constants[w.scale].size > 1 and w_call.op.axis not in (
        output_axis,
        output_axis - rank,
    ):
        return None
    if type(op) is Gemm and op.transB:
        w = w._replace(codes=scope.derive((w.codes, "T"), lambda: weights.T))
    sums, scale = _multiply(edit, op, x, w), _joint_scale(edit, x, w)
    if len(call.inputs) < 3 or not call.inputs[2]:
        return edit.emit(math.Mul(), sums, scale)
    bias = per_channel(edit, call.inputs[2], rank if type(op) is Conv else 2)
    return edit.emit(Affine(), sums, scale, bias)


def _from_qlinear(edit: Editor, call: Call) -> str | None:
    scope, (y_scale, y_zero) = edit.scope, call.inputs[6:8]
    x, w = Codes(*call.inputs[:3]), Codes(*call.inputs[3:6])
    rank = len(scope.shape(w.codes) or ())
    fits = _is_per_tensor(scope, x) and _is_per_tensor(scope, Codes(y_zero, y_scale, y_zero))
    if not fits:
        return None
    is_conv = isinstance(call.op, Convolution)
    if _is_constant(scope, w) and (rank != 2) == is_conv:
        y, scale = _multiply(edit, call.op, x, w), _joint_scale(edit, x, w)
    elif is_conv or not _is_per_tensor(scope, w):
        return None
    elif rank < 2 and any(scope.shape(name) for name in (x.scale, w.scale, y_scale, y_zero)):
        return None  # their axis would stay on a product of two vectors
    elif y := _multiply_as_floats(edit, x.codes, w.codes, x.zero, w.zero):
        scale = edit.emit(math.Mul(), w.scale, x.scale, like=w.scale)
    else:
        return None
    if len(call.inputs) > 8 and call.inputs[8]:
        bias = _to_float(edit, per_channel(edit, call.inputs[8], rank))
        y = edit.emit(math.Add(), y, bias, dtype=FLOAT32)
    ratio = edit.emit(math.Div(), scale, y_scale, like=scale)
    y = edit.emit(math.Mul(), y, ratio, dtype=FLOAT32)
    return edit.emit(Encode(scope.dtype(y_zero) or UINT8), y, y_zero)


def _from_cast_product(edit: Editor, sums: str) -> str | None:
    product = edit.made_by(sums, q.MatMulInteger, uses=1)
    if product is None or edit.watch == Watch.BITS:
        return None
    weights = edit.scope.constants.get(product.inputs[1])
    if weights is not None and weights.ndim == 2:  # those are packed
        return None
    return _multiply_as_floats(edit, *product.inputs) or None


def _multiply_as_floats(edit: Editor, a: str, b: str, a_zero: str = "", b_zero: str = "") -> str:
    """For codes on both sides that only a run gives, as in attention. Empty if they do not suit.

    Sums are exact up to 2**24, where their conversion would begin to round as well.
    """
    scope, pairs = edit.scope, ((a, a_zero), (b, b_zero))
    for codes, zero in pairs:
        dtype = scope.dtype(codes)
        if dtype is None or dtype not in BYTES or scope.shape(codes) == ():
            return ""
        if zero and not (scope.has_dtype(zero, dtype) and scope.shape(zero) in ((), (1,))):
            return ""
    centred = [
        edit.emit(Centre(), codes, zero or scope.constant(0, UINT8), dtype=FLOAT32, like=codes)
        for codes, zero in pairs
    ]
    return edit.emit(MatMul(), *centred, dtype=FLOAT32)


def fuse_integer_bias(edit: Editor, call: Call) -> str | None:
    """The dynamic quantizer adds a bias in int32, between a product and its conversion."""
    add = edit.made_by(call.inputs[0], math.Add, uses=1) if _is_to_float(call.op) else None
    if add is None or not all(edit.scope.has_dtype(x, INT32) for x in add.inputs):
        return None
    if any(edit.made_by(x, Whole) for x in add.inputs):  # in a formula, it would remain a float
        return None
    follows_product = any(edit.made_by(x, PackedConv, PackedMatMul) for x in add.inputs)
    return edit.emit(Total(), *add.inputs) if follows_product else None


def _is_to_float(op: Operator) -> bool:
    return type(op) is Cast and op.to == ONNX_NUMBERS[FLOAT32]


def _multiply(edit: Editor, op: Operator, x: Codes, w: Codes) -> str:
    product: q.MatMulInteger | q.ConvInteger = q.MatMulInteger()
    if isinstance(op, Convolution):
        product = q.ConvInteger(**attrs.asdict(op, recurse=False))
    return _to_float(edit, edit.emit(product, x.codes, w.codes, x.zero, w.zero, dtype=INT32))


def _joint_scale(edit: Editor, x: Codes, w: Codes) -> str:
    w_scale = per_channel(edit, w.scale, edit.scope.constants[w.codes].ndim)
    return edit.emit(math.Mul(), w_scale, x.scale, like=w_scale)


def _to_float(edit: Editor, name: str) -> str:
    return edit.emit(Cast(to=ONNX_NUMBERS[FLOAT32]), name, dtype=FLOAT32)


def _codes(call: Call) -> Codes:
    return Codes(*(*call.inputs, "")[:3])


def _is_per_tensor(scope: Scope, x: Codes) -> bool:
    single = all(scope.shape(name) in ((), (1,)) for name in x[1:] if name)
    return single and scope.has_dtype(x.codes, *BYTES) and scope.has_dtype(x.scale, FLOAT32)


def _is_constant(scope: Scope, w: Codes) -> bool:
    if any(name not in scope.constants for name in w if name):
        return False
    vector = scope.constants[w.scale].ndim <= 1
    return vector and scope.has_dtype(w.codes, *BYTES) and scope.has_dtype(w.scale, FLOAT32)


def decompose(edit: Editor, call: Call) -> str | Sequence[str] | None:
    """Spell conversions to and from codes as element-wise steps, which then fuse."""
    op, scope = call.op, edit.scope
    if type(op) is q.DynamicQuantizeLinear and scope.has_dtype(call.inputs[0], FLOAT32):
        return _with_scalars_declared(edit, call)
    if not isinstance(op, q.LinearQuantization) or op.block_size or getattr(op, "precision", 0):
        return None
    x, scale, zero = _codes(call)
    if type(op) is q.QuantizeLinear:
        real, codes = x, call.outputs[0]
    elif type(op) is q.DequantizeLinear:
        real, codes = call.outputs[0], x
    else:
        return None
    floats = scope.has_dtype(real, FLOAT32) and scope.has_dtype(scale, FLOAT32)
    dtype = scope.dtype(codes)
    if (
        not floats
        or dtype is None
        or dtype not in BYTES
        or not (scope.has_dtype(zero, dtype) or not zero)
    ):
        return None
    shaped = [_along(scope, name, op.axis, x) for name in (scale, zero or scope.constant(0, dtype))]
    if shaped[0] is None or shaped[1] is None:
        return None
    if type(op) is q.QuantizeLinear:
        if scope.scalar(scale) != 1:
            x = edit.emit(math.Div(), x, shaped[0], dtype=FLOAT32)
        return edit.emit(Encode(dtype), x, shaped[1])
    return edit.emit(math.Mul(), edit.emit(Centre(), x, shaped[1]), shaped[0])


def _along(scope: Scope, parameter: str, axis: int, x: str) -> str | None:
    """A scale or zero point shaped to broadcast over `x`, if that can be settled now."""
    shape, value = scope.shape(x), scope.constants.get(parameter)
    if scope.shape(parameter) == () or (scope.shape(parameter) == (1,) and shape):
        return parameter
    if value is None or value.ndim != 1:
        return None
    if value.size == 1:
        return scope.constant(value.reshape(()))
    if shape is None or not -len(shape) <= axis < len(shape) or shape[axis] != value.size:
        return None
    return scope.constant(value.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))))


def _with_scalars_declared(edit: Editor, call: Call) -> Sequence[str]:
    """The product that follows is packed only if its zero point is known to be one number."""
    codes, scale, zero = edit.emit_many(call.op, call.inputs, 3, UINT8)
    for name, dtype in ((scale, FLOAT32), (zero, UINT8)):
        edit.scope.types[name] = TensorInfo(name, dtype, ())
    return codes, scale, zero
