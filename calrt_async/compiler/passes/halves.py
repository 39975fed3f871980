"""Runs float16 and bfloat16 models on the float32 kernels, rounding only where that shows."""

from collections.abc import Sequence

import attrs

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Draft, Editor, Scope, Watch
from calrt_async.compiler.passes import matrices
from calrt_async.core.dtypes import FLOAT32, HALVES, ONNX_NUMBERS
from calrt_async.core.tensors import TensorInfo
from calrt_async.ops import (
    block_quantization,
    conv,
    cumulative,
    detection,
    einsum,
    elementwise,
    layout,
    matmul,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
    rotary,
    sampling,
    slicing,
    softmax,
    views,
)
from calrt_async.ops.cast import Cast
from calrt_async.ops.shapes import ShapeReader

COMPUTING = {
    *formulas.OPERATORS,
    conv.Conv, conv.ConvTranspose, matmul.MatMul, matmul.Gemm,
    recurrent.RNN, recurrent.GRU, recurrent.LSTM,
    block_quantization.MatMulNBits, block_quantization.GatherBlockQuantized,
    block_quantization.MatMulBnb4,
    pooling.MaxPool, pooling.AveragePool, pooling.GlobalAveragePool, pooling.GlobalMaxPool,
    normalization.BatchNormalization, normalization.LayerNormalization,
    normalization.RMSNormalization, normalization.InstanceNormalization,
    normalization.GroupNormalization, softmax.Softmax, softmax.LogSoftmax,
    resize.Resize, einsum.Einsum,
    reductions.ReduceMean, reductions.ReduceSum, reductions.ReduceMax, reductions.ReduceMin,
    reductions.ReduceL1, reductions.ReduceL2, reductions.ReduceSumSquare,
    reductions.ReduceLogSumExp, normalization.LpNormalization, cumulative.CumSum,
    sampling.GridSample, sampling.DeformConv, detection.RoiAlign,
    rotary.RotaryEmbedding, rotary.ContribRotaryEmbedding,
} - {Cast}  # fmt: skip
MOVING = {
    views.Reshape, views.Flatten, views.Squeeze, views.Unsqueeze, layout.Transpose, layout.Expand,
    layout.Concat, layout.Split, layout.Tile, slicing.Slice, slicing.Gather, slicing.Pad,
}  # fmt: skip
_PASSING = {
    *formulas.OPERATORS, resize.Resize, pooling.MaxPool, pooling.GlobalMaxPool,
    reductions.ReduceMax, reductions.ReduceMin,
} - {elementwise.Div, elementwise.Reciprocal}  # fmt: skip
"""These often pass an input on unchanged, as a mask does, and a later node may compare the two."""
_TO_FLOAT32 = Cast(to=ONNX_NUMBERS[FLOAT32])


def find_rounded(draft: Draft) -> set[str]:
    """Values that no reader may take in float32, because one sees or depends on their rounding."""
    rounded = {name for name, watch in draft.scope.watched.items() if watch >= Watch.ZEROS}
    bodies = [body for call in draft.walk() for body in call.bodies.values()]
    computed_on = {name for body in bodies for name in body.outputs}

    def visit(graph: Draft) -> None:
        rounded.update(graph.outputs)
        for call in reversed(graph.calls):
            for body in call.bodies.values():
                visit(body)
            if isinstance(call.op, ShapeReader):
                continue
            kind, is_computed_on = type(call.op), not computed_on.isdisjoint(call.outputs)
            if is_computed_on or not (kind in MOVING or kind is Cast):
                computed_on.update(call.reads)
            passes_on = kind in MOVING or (kind in _PASSING and is_computed_on)
            is_rounded = not rounded.isdisjoint(call.outputs)
            if (passes_on and is_rounded) or not _can_widen(graph.scope, call):
                rounded.update(call.reads)

    visit(draft)
    return rounded


def _can_widen(scope: Scope, call: Call) -> bool:
    is_typed = all(scope.dtype(name) is not None for name in call.outputs if name)
    return is_typed and (type(call.op) in COMPUTING or type(call.op) in MOVING)


@attrs.frozen
class Widener:
    rounded: set[str]
    packs: bool
    """Whether a product's constant matrix is packed here, which spares a float32 copy of it."""

    def __call__(self, edit: Editor, call: Call) -> Sequence[str] | None:
        """`edit.notes` maps a half to the unrounded twin that all its readers take instead."""
        scope, twins = edit.scope, edit.notes
        halves = [name for name in call.inputs if scope.has_dtype(name, *HALVES)]
        if not halves or not _can_widen(scope, call):
            return None
        # Data that is only moved about stays as it is, unless it is wide already.
        if type(call.op) in MOVING and not any(name in twins for name in halves):
            return None

        if self.packs and _has_matrix(scope, call):
            results = [matrices.multiply(edit, _widened(edit, call.inputs[0]), call.inputs[1])]
        else:
            inputs = [_widened(edit, name) if name in halves else name for name in call.inputs]
            results = edit.emit_many(call.op, inputs, len(call.outputs))
        for index, (name, wide) in enumerate(zip(call.outputs, results, strict=True)):
            dtype = scope.dtype(name)
            is_half = dtype is not None and dtype in HALVES
            scope.types[wide] = TensorInfo(wide, FLOAT32 if is_half else dtype, scope.shape(name))
            if dtype is not None and is_half:
                results[index] = edit.emit(Cast(to=ONNX_NUMBERS[dtype]), wide, like=name)
                if name not in self.rounded:
                    twins[results[index]] = wide
        return results


def _has_matrix(scope: Scope, call: Call) -> bool:
    if type(call.op) is not matmul.MatMul or (w := scope.constants.get(call.inputs[1])) is None:
        return False
    return w.ndim == 2 and w.size > 0 and scope.has_dtype(call.inputs[0], w.dtype)


def _widened(edit: Editor, name: str) -> str:
    scope = edit.scope
    if name in scope.constants:
        return scope.derive((name, "widened"), lambda: scope.constants[name].astype(FLOAT32))
    if name in edit.notes:
        return edit.notes[name]
    if (name, "cast") not in edit.notes:
        edit.notes[name, "cast"] = edit.emit(_TO_FLOAT32, name, dtype=FLOAT32, like=name)
    return edit.notes[name, "cast"]
