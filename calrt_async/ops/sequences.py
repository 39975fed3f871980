"""Sequences, which are lists of arrays, and optionals, which are a value or None."""

from typing import Any

import attrs
import numpy as np

from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import resolve_axis, single

Tensors = list[np.ndarray]

# What an array costs beside its elements. It bounds a sequence of tiny or empty tensors too.
_HEADER_BYTES = 128


class _Container(Operator):
    __slots__ = ()
    dynamic = True


@operator("SequenceEmpty", since=11)
@attrs.frozen(kw_only=True)
class SequenceEmpty(_Container):
    dtype: int = 1

    def compute(self) -> Tensors:
        return []


@operator("SequenceConstruct", since=11)
@attrs.frozen
class SequenceConstruct(_Container):
    def compute(self, *tensors: np.ndarray) -> Tensors:
        return [x.copy() for x in tensors]


@operator("SequenceInsert", since=11)
@attrs.frozen
class SequenceInsert(_Container):
    def compute(
        self, sequence: Tensors, x: np.ndarray, position: np.ndarray | None = None
    ) -> Tensors:
        result = _copied(sequence)
        if result and result[0].dtype != x.dtype:
            raise ModelError(f"cannot insert {x.dtype} into a sequence of {result[0].dtype}")
        check_size((sum(item.nbytes + _HEADER_BYTES for item in (*result, x)),))
        index = len(result) if position is None else _index(position, result, past_end=True)
        result.insert(index, x.copy())
        return result


@operator("SequenceErase", since=11)
@attrs.frozen
class SequenceErase(_Container):
    def compute(self, sequence: Tensors, position: np.ndarray | None = None) -> Tensors:
        result = _copied(sequence)
        del result[_index(np.array(-1) if position is None else position, result)]
        return result


@operator("SequenceAt", since=11)
@attrs.frozen
class SequenceAt(_Container):
    def compute(self, sequence: Tensors, position: np.ndarray) -> np.ndarray:
        return sequence[_index(position, sequence)]


@operator("SequenceLength", since=11)
@attrs.frozen
class SequenceLength(_Container):
    def compute(self, sequence: Tensors) -> np.ndarray:
        return np.array(len(sequence), np.int64)


@operator("SplitToSequence", since=11)
@attrs.frozen(kw_only=True)
class SplitToSequence(_Container):
    axis: int = 0
    keepdims: int = 1

    def compute(self, x: np.ndarray, split: np.ndarray | None = None) -> Tensors:
        axis = resolve_axis(self.axis, x.ndim)
        length = x.shape[axis]
        if split is None or split.ndim == 0:
            size = 1 if split is None else int(split)
            if size < 1:
                raise InputError(f"split is {size}; expected at least 1")
            count = -(-length // size)
            check_size((count,), _HEADER_BYTES)
            sizes = [size] * count
        else:
            sizes = split.tolist()
            if split.ndim != 1 or min(sizes, default=0) < 0 or sum(sizes) != length:
                raise InputError(f"split must be lengths that add up to {length}")
        parts = np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis) if sizes else []
        squeeze = split is None and not self.keepdims
        return [np.array(part.squeeze(axis) if squeeze else part, order="C") for part in parts]


@operator("ConcatFromSequence", since=11)
@attrs.frozen(kw_only=True)
class ConcatFromSequence(_Container):
    axis: int
    new_axis: int = 0

    def compute(self, sequence: Tensors) -> np.ndarray:
        if not sequence:
            raise InputError("an empty sequence cannot be concatenated")
        check_size((sum(x.nbytes for x in sequence),))
        join = np.stack if self.new_axis else np.concatenate
        return join(sequence, self.axis)


@operator("Optional", since=15)
@attrs.frozen(kw_only=True)
class Optional(_Container):
    type: TensorInfo | None = None

    def compute(self, value: Any = None) -> Any:
        return value


@operator("OptionalHasElement", since=15)
@attrs.frozen
class OptionalHasElement(_Container):
    def compute(self, value: Any = None) -> np.ndarray:
        return np.array(value is not None)


@operator("OptionalGetElement", since=15)
@attrs.frozen
class OptionalGetElement(_Container):
    def compute(self, value: Any) -> Any:
        if value is None:
            raise InputError("the optional is empty")
        return value


def _copied(sequence: Tensors) -> Tensors:
    if not isinstance(sequence, list):
        raise ModelError("the first input must be a sequence")
    return sequence.copy()


def _index(position: np.ndarray, sequence: Tensors, *, past_end: bool = False) -> int:
    index, length = int(single(position, "position")), len(sequence)
    if not -length <= index < length + past_end:
        raise InputError(f"position {index} is out of range for a sequence of {length} tensors")
    return index
