"""Fills gaps in the inferred dtypes, as after a custom operator, so that rewrites go on working."""

import attrs
import numpy as np

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Editor, Scope
from calrt_async.compiler.internal_ops import INT32, UINT8
from calrt_async.compiler.passes.halves import COMPUTING, MOVING
from calrt_async.core.dtypes import FLOAT32, ONNX_DTYPES
from calrt_async.core.tensors import TensorInfo
from calrt_async.ops import elementwise, quantization
from calrt_async.ops.cast import Cast


def fill_dtypes(edit: Editor, call: Call) -> None:
    scope, name = edit.scope, call.outputs[0]
    known = scope.types.get(name, TensorInfo(name, None, None))
    if name and known.dtype is None and (dtype := _first_result(scope, call)) is not None:
        scope.types[name] = attrs.evolve(known, dtype=dtype)


def _first_result(scope: Scope, call: Call) -> np.dtype | None:
    op, given = call.op, [scope.dtype(name) for name in call.inputs if name]
    if type(op) is Cast:
        return ONNX_DTYPES.get(op.to)
    if type(op) in (quantization.ConvInteger, quantization.MatMulInteger):
        return INT32
    if type(op) is quantization.QuantizeLinear and not op.output_dtype:
        return given[2] if len(given) > 2 else UINT8
    if type(op) in MOVING or type(op) is elementwise.Pow:
        return given[0]
    # The other operators that have kernels take one float type throughout.
    if type(op) in COMPUTING and any(dtype is not None and dtype == FLOAT32 for dtype in given):
        expression = formulas.expression(op, [FLOAT32] * len(given))
        return FLOAT32 if expression is None else expression[1]
    return None
