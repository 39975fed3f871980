"""Runs float16 and bfloat16 models on the float32 kernels, converting only at their edges."""

from collections.abc import Sequence

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Editor
from calrt_async.core.dtypes import FLOAT32, HALVES, ONNX_NUMBERS
from calrt_async.ops import (
    conv,
    einsum,
    layout,
    matmul,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
    slicing,
    softmax,
    views,
)
from calrt_async.ops.cast import Cast

COMPUTING = {
    *formulas.OPERATORS,
    conv.Conv, conv.ConvTranspose, matmul.MatMul, matmul.Gemm, recurrent.LSTM, recurrent.GRU,
    pooling.MaxPool, pooling.AveragePool, pooling.GlobalAveragePool, pooling.GlobalMaxPool,
    normalization.BatchNormalization, normalization.LayerNormalization,
    normalization.RMSNormalization, normalization.InstanceNormalization,
    normalization.GroupNormalization, softmax.Softmax, resize.Resize, einsum.Einsum,
    reductions.ReduceMean, reductions.ReduceSum, reductions.ReduceMax, reductions.ReduceMin,
} - {Cast}  # fmt: skip
MOVING = {
    views.Reshape, views.Flatten, views.Squeeze, views.Unsqueeze, layout.Transpose, layout.Expand,
    layout.Concat, layout.Split, layout.Tile, slicing.Slice, slicing.Gather, slicing.Pad,
}  # fmt: skip
_TO_FLOAT32 = Cast(to=ONNX_NUMBERS[FLOAT32])


def widen(edit: Editor, call: Call) -> Sequence[str] | None:
    """`edit.notes` maps each half that was computed in float32 to that wider twin."""
    scope, kind, twins = edit.scope, type(call.op), edit.notes
    halves = [name for name in call.inputs if scope.has_dtype(name, *HALVES)]
    if not halves:
        return None
    if call.op == _TO_FLOAT32 and halves[0] in twins:
        return [twins[halves[0]]]
    # Data that is only moved about stays as it is, unless it is wide already.
    if kind not in COMPUTING and not (kind in MOVING and any(name in twins for name in halves)):
        return None
    dtypes = [scope.dtype(name) for name in call.outputs]
    if any(dtype is None and name for dtype, name in zip(dtypes, call.outputs, strict=True)):
        return None

    inputs = [_widened(edit, name) if name in halves else name for name in call.inputs]
    results = edit.emit_many(call.op, inputs, len(dtypes), FLOAT32 if dtypes[0] in HALVES else None)
    for index, dtype in enumerate(dtypes):
        if dtype in HALVES:
            narrow = edit.emit(Cast(to=ONNX_NUMBERS[dtype]), results[index], dtype=dtype)
            twins[narrow] = results[index]
            results[index] = narrow
    return results


def _widened(edit: Editor, name: str) -> str:
    scope = edit.scope
    if name in scope.constants:
        return scope.derive((name, "widened"), lambda: scope.constants[name].astype(FLOAT32))
    if name in edit.notes:
        return edit.notes[name]
    if (name, "cast") not in edit.notes:
        edit.notes[name, "cast"] = edit.emit(_TO_FLOAT32, name, dtype=FLOAT32, like=name)
    return edit.notes[name, "cast"]
