"""Multiplies by constant weights in bfloat16, where a load allows that. Sums stay float32."""

import numpy as np

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Editor
from calrt_async.compiler.internal_ops import PackedConv, PackedMatMul, PackedProduct, tap_length
from calrt_async.compiler.passes.packing import in_words
from calrt_async.core.dtypes import BFLOAT16, FLOAT32, ONNX_NUMBERS
from calrt_async.kernels.target import target
from calrt_async.kernels.weight_formats import PAIRS
from calrt_async.ops.cast import Cast
from calrt_async.ops.conv import Conv
from calrt_async.ops.matmul import MatMul

_SHALLOWEST = 128  # terms of a sum. Layers with fewer gain least, and add most of the error.


def is_faster() -> bool:
    return target().multiplies_bfloat16


def multiply(edit: Editor, call: Call) -> str | None:
    """`edit.notes` has the rounded form of each value that has one."""
    op, scope = call.op, edit.scope
    if type(op) in formulas.OPERATORS:
        return _read_rounded(edit, call)
    if type(op) not in (MatMul, Conv) or any(call.inputs[2:]):
        return None
    x, name = call.inputs[:2]
    w = scope.constants.get(name)
    if w is None or w.dtype != FLOAT32 or not w.size or not scope.has_dtype(x, FLOAT32):
        return None
    product: PackedProduct
    if isinstance(op, Conv):
        if not 3 <= w.ndim <= 5 or op.group < 1 or len(w) % op.group or w.shape[1] == 1:
            return None
        product = PackedConv(conv=op, weight_shape=w.shape, format=PAIRS)
        filters, groups, length = np.moveaxis(w, 1, -1), op.group, tap_length(op, w.shape)
    elif w.ndim == 2:
        product = PackedMatMul(weight_shape=w.shape, format=PAIRS)
        filters, groups, length = w.T, 1, len(w)
    else:
        return None
    # An odd tap would be read past its end, and a NaN there is not cancelled by a weight of zero.
    if length % 2 or filters[0].size < _SHALLOWEST:
        return None
    if x not in edit.notes:
        edit.notes[x] = edit.emit(Cast(to=ONNX_NUMBERS[BFLOAT16]), x, dtype=BFLOAT16, like=x)
    if isinstance(op, Conv) and edit.made_by(x, *formulas.OPERATORS):
        edit.notes[x, "alone"] = None
    weights = in_words(scope, name, filters, groups, length, BFLOAT16)
    return edit.emit(product, edit.notes[x], weights, dtype=FLOAT32)


def _read_rounded(edit: Editor, call: Call) -> str | None:
    """If a residual reads the rounded image too, the layer before need store nothing else."""
    shared = {x for x in call.inputs if (x, "alone") in edit.notes}
    if not shared:
        return None
    widen = Cast(to=ONNX_NUMBERS[FLOAT32])
    inputs = [edit.emit(widen, edit.notes[x], like=x) if x in shared else x for x in call.inputs]
    return edit.emit(call.op, *inputs)
