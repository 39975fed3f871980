"""Rules that leave only standard operators: identities, constant folding and common twins."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.draft import Call, Editor
from calrt_async.compiler.failures import raise_for
from calrt_async.compiler.inference import infer
from calrt_async.core import limits
from calrt_async.core.dtypes import ONNX_DTYPES, ONNX_NUMBERS
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, evaluate
from calrt_async.ops.cast import Cast, CastLike
from calrt_async.ops.control import If, branch_for
from calrt_async.ops.layout import Concat
from calrt_async.ops.quantization import DequantizeLinear
from calrt_async.ops.registry import is_built_in
from calrt_async.ops.views import Dropout, Identity

_TWIN_BYTES = 256  # constants up to this size are compared by content


def drop_identities(edit: Editor, call: Call) -> str | None:
    op, scope = call.op, edit.scope
    if type(op) is Dropout:
        training = call.inputs[2] if len(call.inputs) > 2 else ""
        idle = not training or scope.scalar(training) is False
        return call.inputs[0] if idle and not any(map(edit.is_used, call.outputs[1:])) else None
    if type(op) is Concat and len(call.inputs) == 1:
        rank = len(scope.shape(call.inputs[0]) or ())
        return call.inputs[0] if -rank <= op.axis < rank else None
    same_type = type(op) is Cast and op.to in ONNX_DTYPES
    if same_type and scope.has_dtype(call.inputs[0], ONNX_DTYPES[op.to]):  # type: ignore[attr-defined]
        return call.inputs[0]
    return call.inputs[0] if type(op) is Identity else None


def settle_casts(edit: Editor, call: Call) -> str | None:
    """CastLike reads only a type, so once that is known it can be folded and fused as a Cast."""
    op = call.op
    if type(op) is not CastLike or (dtype := edit.scope.dtype(call.inputs[1])) is None:
        return None
    if edit.scope.has_dtype(call.inputs[0], dtype):
        return call.inputs[0]
    cast = Cast(to=ONNX_NUMBERS[dtype], saturate=op.saturate, round_mode=op.round_mode)
    return edit.emit(cast, call.inputs[0], dtype=dtype)


def fold_portably(edit: Editor, call: Call) -> Sequence[str] | None:
    """Fold, but keep quantized weights as they are stored."""
    return None if type(call.op) is DequantizeLinear else fold(edit, call)


def fold(edit: Editor, call: Call) -> Sequence[str] | None:
    op, scope = call.op, edit.scope
    if type(op) is If and scope.scalar(call.inputs[0]) is not None:
        branch = call.bodies[branch_for(scope.constants[call.inputs[0]])]
        for inner in branch.calls:
            edit.keep(inner)
        return branch.outputs
    if op.dynamic or not op.pure or not is_built_in(type(op)):
        return None
    if any(name not in scope.constants for name in call.inputs if name):
        return None
    try:
        results = _evaluate(edit, op, [scope.constants.get(name) for name in call.inputs])
    except Exception as error:
        if edit.nested:  # the branch may never run
            return None
        raise_for(call.node, error, ModelError)
    if len(results) < len(call.outputs) or not all(isinstance(y, np.ndarray) for y in results):
        return None
    scope.constants.update(
        (name, y) for name, y in zip(call.outputs, results, strict=False) if name
    )
    return call.outputs


def _evaluate(edit: Editor, op: Operator, inputs: list[np.ndarray | None]) -> tuple[Any, ...]:
    for result in infer(op, [None if x is None else TensorType.of(x) for x in inputs]):
        growth = result.nbytes - sum(x.nbytes for x in inputs if x is not None)
        edit.scope.folded_bytes += max(growth, 0)
    if edit.scope.folded_bytes > limits.MAX_BYTES:
        raise ModelError(f"folded constants need more than the limit of {limits.MAX_BYTES:,} bytes")
    return evaluate(op, inputs)


def merge_twins(edit: Editor, call: Call) -> Sequence[str] | None:
    if call.bodies or not call.op.pure or not is_built_in(type(call.op)):
        return None
    attributes = tuple((key, _content(x)) for key, x in sorted(call.node.attributes.items()))
    inputs = tuple(_content(edit.scope.constants.get(name, name)) for name in call.inputs)
    key = (type(call.op), call.node.opset, attributes, inputs, tuple(map(bool, call.outputs)))
    twin = edit.notes.setdefault(key, call)
    return None if twin is call else twin.outputs


def _content(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        small = value.nbytes <= _TWIN_BYTES and not value.dtype.hasobject
        return (value.dtype, value.shape, value.tobytes()) if small else id(value)
    return tuple(map(_content, value)) if isinstance(value, tuple | list) else repr(value)
