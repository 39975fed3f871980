"""What planning knows of a call's outputs, where its inputs may have open sizes or values.

Sizes keep their identity through the operators that exports compute shapes with, so that all the
layers of a network turn out alike. Any other operator is simply asked again in each replay.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.inference import can_work_out, infer, work_out
from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core.dtypes import INT64
from calrt_async.core.open_sizes import open_size
from calrt_async.core.tape import later, pinned, recorded, tape_of
from calrt_async.core.tensors import TensorType
from calrt_async.ops import elementwise
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast
from calrt_async.ops.layout import Concat, Expand, Split, Tile, Transpose
from calrt_async.ops.registry import is_built_in
from calrt_async.ops.shapes import ShapeReader
from calrt_async.ops.slicing import Gather, Slice
from calrt_async.ops.views import Flatten, Identity, Reshape, Squeeze, Unsqueeze
from calrt_async.planning.open_arrays import OpenArray, array_from, array_of, has_items, recognised

Types = Sequence[Any]

_MOVING = {
    Concat, Expand, Flatten, Gather, Identity, Reshape, Slice, Split, Squeeze, Tile, Transpose,
    Unsqueeze,
}  # fmt: skip
_ON_ITEMS: dict[type[Operator], Callable[..., Any]] = {
    Cast: lambda x: x,
    elementwise.Abs: abs,
    elementwise.Neg: operator.neg,
    elementwise.Add: operator.add,
    elementwise.Sub: operator.sub,
    elementwise.Mul: operator.mul,
    elementwise.Div: lambda a, b: a // b if (a >= 0) == (b > 0) else -(-a // b),
    elementwise.Max: lambda *numbers: max(numbers),
    elementwise.Min: lambda *numbers: min(numbers),
    elementwise.Equal: operator.eq,
    elementwise.Less: operator.lt,
    elementwise.LessOrEqual: operator.le,
    elementwise.Greater: operator.gt,
    elementwise.GreaterOrEqual: operator.ge,
    elementwise.Where: lambda holds, a, b: a if holds else b,
}


def results_of(op: Operator, inputs: Types, always: bool) -> Sequence[TensorType]:
    """Like `work_out(infer(...))`."""
    if tape_of(inputs) is None:
        return work_out(op, inputs, infer(op, inputs), always)
    if isinstance(op, ShapeReader) and is_built_in(type(op)):
        return [TensorType.of(array_of(op.read(inputs[0].shape), INT64))]
    results = _infer(op, inputs)
    if results and results[0].value is not None:
        return results
    if not can_work_out(op, inputs, results, always):
        return results
    arrays = _from_items(op, inputs, results)
    if arrays is not None:
        return [TensorType.of(array) for array in arrays]
    return _with_values(results, later(work_out, op, inputs, results, True))


def _infer(op: Operator, inputs: Types) -> Sequence[TensorType]:
    if is_built_in(type(op)) or isinstance(op, KernelOnly):  # Others were promised integers.
        with contextlib.suppress(Exception):  # A real fault is raised again just below.
            return infer(op, inputs)
    found = later(infer, op, inputs)
    pinned(later(_outline, found))
    given = [x for x in inputs if x is not None]
    sizes = [n for x in given for n in x.shape]
    sizes += [n for x in given if (items := _items(x)) is not None for n in items.flat]
    results = []
    for index, y in enumerate(recorded(found)):
        shape = []
        for axis in range(y.rank):
            size = open_size(later(_extent, found, index, axis), least=0)
            shape.append(recognised(size, (0, 1, *given[0].shape[axis : axis + 1], *sizes)))
        results.append(TensorType(y.dtype, tuple(shape)))
    has_values = results and recorded(found)[0].value is not None
    return _with_values(results, found) if has_values else results


def _from_items(op: Operator, inputs: Types, results: Types) -> list[Any] | None:
    """The outputs, if they can be computed item by item."""
    moves = type(op) in _MOVING
    count = 1 if moves and type(op) is not Concat else len(inputs)
    data, settings = [_items(x) for x in inputs[:count]], [x and x.value for x in inputs[count:]]
    if any(items is None for items in data) or tape_of(settings):
        return None
    if not all(has_items(y.dtype, y.shape) for y in results):
        return None
    if moves:
        moved = op.compute(*data, *settings)
        return [array_of(y, inputs[0].dtype) for y in (moved if type(op) is Split else [moved])]
    dtype = results[0].dtype
    if type(op) not in _ON_ITEMS or (type(op) is Cast and dtype.kind == "b"):
        return None
    items = np.asarray(np.frompyfunc(_ON_ITEMS[type(op)], count, 1)(*data), object)
    if dtype.kind != "b":
        bounds = np.iinfo(dtype)
        if not all(bounds.min <= n <= bounds.max for n in items.flat):
            return None  # numpy knows how it wraps round
    return [array_of(items, dtype)]


def _items(x: TensorType) -> np.ndarray | None:
    if isinstance(x.value, OpenArray):
        return x.value.items
    return x.value.astype(object) if x.value is not None and has_items(x.dtype, x.shape) else None


def _with_values(results: Types, found: Any) -> list[TensorType]:
    return [
        TensorType(y.dtype, y.shape, array_from(y.shape, _value, found, index))
        for index, y in enumerate(results)
    ]


def _outline(results: Types) -> list[tuple[np.dtype, int, bool]]:
    return [(y.dtype, y.rank, y.value is None) for y in results]


def _extent(results: Types, index: int, axis: int) -> int:
    return int(results[index].shape[axis])


def _value(results: Types, index: int) -> np.ndarray:
    return np.asarray(results[index].value)
