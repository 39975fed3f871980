"""Splits compound operators into a bare product or reduction and element-wise steps.

Biases, batch norms and scales then all fuse into their producers by the one mechanism.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from calrt_async.compiler.draft import Call, Editor
from calrt_async.compiler.exact_formulas import FLOAT64
from calrt_async.compiler.internal_ops import Affine, Suppress
from calrt_async.core.dtypes import FLOAT32, INT64, INTEGERS, ONNX_NUMBERS
from calrt_async.core.tensors import TensorInfo
from calrt_async.kernels.records import PLAIN_PRODUCT_DTYPES
from calrt_async.ops import elementwise as math
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast
from calrt_async.ops.conv import Conv
from calrt_async.ops.detection import NonMaxSuppression
from calrt_async.ops.layout import Transpose
from calrt_async.ops.matmul import Gemm, MatMul
from calrt_async.ops.normalization import BatchNormalization
from calrt_async.ops.reductions import ReduceL1, ReduceL2, ReduceLogSum, ReduceSum, ReduceSumSquare
from calrt_async.ops.slicing import Slice
from calrt_async.ops.views import Unsqueeze

_PRODUCT_DTYPES = (FLOAT32, *map(np.dtype, PLAIN_PRODUCT_DTYPES))


def decompose(edit: Editor, call: Call) -> str | None:
    if type(call.op) is NonMaxSuppression:
        return _suppression(edit, call.op, *call.inputs)
    rule = _RULES.get(type(call.op))
    dtypes = _PRODUCT_DTYPES if rule is _gemm else (FLOAT32,)
    if rule is None or len(call.outputs) > 1 or not edit.scope.has_dtype(call.outputs[0], *dtypes):
        return None
    return rule(edit, call.op, *call.inputs)


def per_channel(edit: Editor, name: str, rank: int) -> str:
    """A vector with a value for each channel, shaped to broadcast over a tensor of `rank`."""
    if rank <= 2:
        return name
    if name in edit.scope.constants:
        return edit.scope.constant(edit.scope.constants[name].reshape(-1, *[1] * (rank - 2)))
    return edit.emit(Unsqueeze(axes=tuple(range(1, rank - 1))), name, like=name)


def _conv(edit: Editor, op: Conv, x: str, w: str, bias: str = "") -> str | None:
    shape = edit.scope.shape(w)
    if not bias or not shape or edit.scope.shape(bias) != shape[:1]:
        return None
    return edit.emit(math.Add(), edit.emit(op, x, w), per_channel(edit, bias, len(shape)))


def _gemm(edit: Editor, op: Gemm, a: str, b: str, c: str = "") -> str | None:
    scope = edit.scope
    if (
        any(len(scope.shape(name) or (1, 1)) != 2 for name in (a, b))
        or len(scope.shape(c) or ()) > 2
        or (c and scope.shape(c) is None)
    ):
        return None
    # Add would widen a product of one row or column to fit `c`, where Gemm refuses that.
    rows = (scope.shape(a) or (None, None))[1 if op.transA else 0]
    columns = (scope.shape(b) or (None, None))[0 if op.transB else 1]
    sides = zip(reversed(scope.shape(c) or ()), (columns, rows), strict=False)
    if any(isinstance(own, int) and own not in (1, whole) for own, whole in sides):
        return None

    def transposed(name: str) -> str:
        if name in scope.constants:
            return scope.derive((name, "T"), lambda: scope.constants[name].T)
        return edit.emit(Transpose(perm=(1, 0)), name)

    # Integers that are scaled go through float64, and others stay exact.
    dtype, has_c = np.dtype(scope.dtype(edit.origin.outputs[0])), bool(c and op.beta)
    is_scaled = op.alpha != 1 or (has_c and op.beta != 1)
    wide = FLOAT64 if is_scaled and dtype in INTEGERS else dtype
    if wide != dtype and c and not scope.has_dtype(c, dtype):  # the cast would hide that fault
        return None

    def cast(name: str, to: np.dtype) -> str:
        return name if wide == dtype else edit.emit(Cast(to=ONNX_NUMBERS[to]), name, dtype=to)

    def times(name: str, factor: float) -> str:
        name = cast(name, wide)
        if factor == 1:
            return name
        return edit.emit(math.Mul(), name, scope.constant(factor, wide), dtype=wide)

    a, b = transposed(a) if op.transA else a, transposed(b) if op.transB else b
    y = times(edit.emit(MatMul(), a, b), op.alpha)
    return cast(edit.emit(math.Add(), y, times(c, op.beta), dtype=wide) if has_c else y, dtype)


def _batch_norm(edit: Editor, op: BatchNormalization, x: str, *parameters: str) -> str | None:
    scope, shape = edit.scope, edit.scope.shape(x)
    if op.training_mode or shape is None or len(shape) < 2:
        return None
    if any(name not in scope.constants for name in parameters):
        return None
    gain, bias, mean, variance = values = [scope.constants[name] for name in parameters]
    if any(value.shape != shape[1:2] or value.dtype != FLOAT32 for value in values):
        return None
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance.astype(np.float64) + op.epsilon)
    centre, factor, shift = (
        per_channel(edit, scope.constant(value, FLOAT32), len(shape))
        for value in (mean, scale, bias)
    )
    # The mean goes first: scaled and joined to the bias, a large one would cancel inexactly.
    return edit.emit(Affine(), edit.emit(math.Sub(), x, centre), factor, shift)


def _log_sum(edit: Editor, op: Any, x: str, *axes: str) -> str:
    total = edit.emit(ReduceSum(op.axes, op.keepdims, op.noop_with_empty_axes), x, *axes)
    return edit.emit(math.Log(), total)


def _norm(edit: Editor, op: Any, x: str, *axes: str) -> str:
    if type(op) is ReduceL1:
        terms = edit.emit(math.Abs(), x, like=x)
    else:
        terms = edit.emit(math.Mul(), x, x, like=x)
    total = edit.emit(ReduceSum(op.axes, op.keepdims, op.noop_with_empty_axes), terms, *axes)
    return edit.emit(math.Sqrt(), total) if type(op) is ReduceL2 else total


def _suppression(
    edit: Editor, op: NonMaxSuppression, boxes: str, scores: str, most: str = "", *limits: str
) -> str | None:
    """The kernel's result has a known shape, so only the slice of it waits for the data."""
    scope = edit.scope
    if not all(scope.has_dtype(name, FLOAT32) for name in (boxes, scores, *limits) if name):
        return None
    zero = scope.constant([0], INT64)
    inputs = [boxes, scores, most or zero, *limits]
    room, count = edit.emit_many(Suppress(bool(op.center_point_box)), inputs, 2, INT64)
    scope.types[room] = TensorInfo(room, INT64, (None, 3))
    scope.types[count] = TensorInfo(count, INT64, (1,))
    return edit.emit(Slice(), room, zero, count, dtype=INT64)


_RULES: dict[type[Operator], Callable[..., str | None]] = {
    Conv: _conv,
    Gemm: _gemm,
    BatchNormalization: _batch_norm,
    ReduceL1: _norm,
    ReduceL2: _norm,
    ReduceSumSquare: _norm,
    ReduceLogSum: _log_sum,
}
