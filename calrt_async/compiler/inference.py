"""What can be known of a call's outputs before it runs: their types, and sometimes their values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core import limits
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator

WORKED_OUT_BYTES = 64 << 10
"""Larger results are computed in each run, even if planning could know them."""


def infer(op: Operator, inputs: Sequence[TensorType | None]) -> tuple[TensorType, ...]:
    op.check(*inputs)
    results = op.infer_types(*inputs)
    for y in results:
        limits.check_size(y.shape, y.dtype.itemsize)
    return results


def work_out(
    op: Operator, inputs: Sequence[TensorType | None], results: Sequence[TensorType], always: bool
) -> Sequence[np.ndarray] | None:
    """The outputs, if they can be known before the run and are small or `always` wanted."""
    if results and results[0].value is not None:
        return [np.asarray(y.value) for y in results]
    arrays = []
    for x in inputs:
        if x is not None and x.value is None:
            return None
        arrays.append(x and x.value)
    if not op.pure or isinstance(op, KernelOnly):
        return None
    if not always and max(y.nbytes for y in results) > WORKED_OUT_BYTES:
        return None
    computed = op.compute(*arrays)
    outputs = [np.asarray(y) for y in (computed if isinstance(computed, tuple) else (computed,))]
    require_as_inferred(outputs, results)
    return outputs


def require_as_inferred(outputs: Sequence[np.ndarray], results: Sequence[Any]) -> None:
    for y, result in zip(outputs, results, strict=False):
        if y.shape != result.shape or y.dtype != result.dtype:
            raise ModelError(
                f"it computed {y.dtype} {list(y.shape)}, but had inferred "
                f"{result.dtype} {list(result.shape)}"
            )
    if len(outputs) < len(results):
        raise ModelError(f"it computed {len(outputs)} outputs, but had inferred {len(results)}")
