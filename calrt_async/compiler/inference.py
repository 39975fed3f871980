"""What can be known of a call's outputs before it runs: their types, and sometimes their values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core import limits
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator
from calrt_async.ops.control import If

WORKED_OUT_BYTES = 64 << 10
"""Larger results are computed in each run, even if planning could know them."""


def static_among(op: Operator | type[Operator], inputs: Sequence[Any]) -> list[Any]:
    """Those of the given inputs that must be known by value, for the output shapes to be known."""
    positions = (0,) if op is If or type(op) is If else op.static_inputs
    return [inputs[index] for index in positions if index < len(inputs) and inputs[index]]


def infer(op: Operator, inputs: Sequence[TensorType | None]) -> Sequence[TensorType]:
    op.check(*inputs)
    results = op.infer_types(*inputs)
    for y in results:
        limits.check_size(y.shape, y.dtype.itemsize)
    return results


def work_out(
    op: Operator, inputs: Sequence[TensorType | None], results: Sequence[TensorType], always: bool
) -> Sequence[TensorType]:
    """`results`, with their values if those can be known and are small or `always` wanted."""
    if results and results[0].value is not None:
        return [TensorType.of(np.asarray(y.value)) for y in results]
    if not can_work_out(op, inputs, results, always):
        return results
    computed = op.compute(*[x and x.value for x in inputs])
    outputs = [np.asarray(y) for y in (computed if isinstance(computed, tuple) else (computed,))]
    require_as_inferred(outputs, results)
    return [TensorType.of(y) for y in outputs]


def can_work_out(
    op: Operator, inputs: Sequence[TensorType | None], results: Sequence[TensorType], always: bool
) -> bool:
    for x in inputs:
        if x is not None and x.value is None:
            return False
    if not op.pure or isinstance(op, KernelOnly):
        return False
    return always or all(y.nbytes <= WORKED_OUT_BYTES for y in results)


def require_as_inferred(outputs: Sequence[np.ndarray], results: Sequence[Any]) -> None:
    for y, result in zip(outputs, results, strict=False):
        if y.shape != result.shape or y.dtype != result.dtype:
            raise ModelError(
                f"it computed {y.dtype} {list(y.shape)}, but had inferred "
                f"{result.dtype} {list(result.shape)}"
            )
    if len(outputs) < len(results):
        raise ModelError(f"it computed {len(outputs)} outputs, but had inferred {len(results)}")
