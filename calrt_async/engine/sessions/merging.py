"""Joins steps of equal shapes along whichever axes hold the batch, where that changes no answer."""

import itertools
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from calrt_async.compiler.draft import Draft
from calrt_async.compiler.row_independence.facts import BatchAxis, Fact
from calrt_async.compiler.row_independence.proof import follow
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.engine.sessions.joins import Joins
from calrt_async.errors import UnsupportedError

Axes = tuple[int | None, ...]
"""Each tensor's batch axis. None stands for one that all rows share."""

_CACHED_PROOFS = 256
_MOST_GUESSES = 8
_FOLLOWED_ELEMENTS = 8
_MOST_BYTES = 256 << 20  # of a batch's inputs and outputs; such large steps gain nothing from it
_MOST_BRIEF_BYTES = 64 << 10  # for each step


class Unlike(UnsupportedError):
    """These very steps differ, which says nothing of the model."""


class Batch(NamedTuple):
    inputs: Sequence[Any]
    steps: int = 1
    output_axes: Axes = ()

    def by_step(self, outputs: Sequence[np.ndarray], index: int) -> np.ndarray:
        """A view of one output, with a new first axis for the steps."""
        y = outputs[index]
        if self.steps == 1:
            return y[None]
        if (axis := self.output_axes[index]) is None:
            return np.broadcast_to(y, (self.steps, *y.shape))
        before, rows, after = y.shape[:axis], y.shape[axis], y.shape[axis + 1 :]
        apart = y.reshape(*before, self.steps, rows // self.steps, *after)
        return apart.transpose(axis, *range(axis), *range(axis + 1, apart.ndim))


class _RowType(NamedTuple):
    dtype: np.dtype
    shape: Shape
    """For one row."""
    value: bytes | None


class Merger:
    def __init__(self, draft: Draft, guesses: Sequence[Axes], joins: Joins) -> None:
        """`guesses` has, for each input, what its batch axis could be, the likeliest first."""
        self._draft, self._guesses, self._joins = draft, guesses, joins
        self._proofs: dict[Hashable, list[Fact] | str] = {}

    def merge(self, steps: Sequence[Sequence[Any]], rows: int, *, briefly: bool = False) -> Batch:
        """Join steps of that many rows each, or raise `UnsupportedError`.

        `briefly`, it also refuses steps that are large, or that need a new proof.
        """
        most_bytes = _MOST_BRIEF_BYTES * len(steps) if briefly else _MOST_BYTES
        columns = list(zip(*steps, strict=True))
        if not all(map(_are_alike, columns)):
            raise Unlike("the steps' tensors differ in shape")
        options = [
            [axis for axis in guesses if _fits(column, axis, rows)]
            for column, guesses in zip(columns, self._guesses, strict=True)
        ]
        if not all(options):
            raise Unlike("an input without a batch axis differs between the steps")
        reasons = []
        for axes in itertools.islice(itertools.product(*options), _MOST_GUESSES):
            # A proof that needs no values serves them all, so that is tried first.
            for by_value in (False, True):
                types = tuple(map(_row_type, steps[0], axes, itertools.repeat(by_value)))
                if (outcome := self._proofs.get((axes, types))) is None:
                    if briefly:
                        raise UnsupportedError("the steps need a new proof")
                    if len(self._proofs) >= _CACHED_PROOFS:
                        self._proofs = {}
                    outcome = self._proofs[axes, types] = self._follow(axes, types)
                if not isinstance(outcome, str):
                    return _joined(columns, axes, outcome, rows, most_bytes, self._joins)
            reasons.append(outcome)
        raise UnsupportedError(reasons[0])

    def _follow(self, axes: Axes, types: tuple[_RowType, ...]) -> list[Fact] | str:
        """The facts about the outputs, or why rows may meet."""
        inputs = [
            Fact(_as_type(x), None if axis is None else BatchAxis(axis))
            for axis, x in zip(axes, types, strict=True)
        ]
        try:
            outputs = follow(self._draft, inputs)
        except UnsupportedError as error:
            return str(error)
        if any(y.slope is not None or not _is_row_after_row(y) for y in outputs):
            return "an output does not hold one result after another"
        return outputs


def _joined(
    columns: Sequence[Sequence[Any]],
    axes: Axes,
    outputs: list[Fact],
    rows: int,
    most_bytes: int,
    joins: Joins,
) -> Batch:
    steps = len(columns[0])
    each = sum([column[0].nbytes for column in columns] + [rows * y.type.nbytes for y in outputs])
    if steps * each > most_bytes:
        raise UnsupportedError("the batch would be too large")
    inputs = [
        column[0] if axis is None else joins.join(position, column, axis)
        for position, (column, axis) in enumerate(zip(columns, axes, strict=True))
    ]
    return Batch(inputs, steps, tuple([y.batch.axis if y.batch else None for y in outputs]))


def _are_alike(column: Sequence[Any]) -> bool:
    if set(map(type, column)) != {np.ndarray}:
        return False
    types = [*map(attrgetter("shape", "dtype"), column)]
    return types.count(types[0]) == len(types)


def _fits(column: Sequence[np.ndarray], axis: int | None, rows: int) -> bool:
    first = column[0]
    if axis is not None:
        return axis < first.ndim and first.shape[axis] == rows
    content = first.tobytes()
    return all(x.tobytes() == content for x in column)


def _row_type(x: np.ndarray, axis: int | None, by_value: bool) -> _RowType:
    if axis is not None:
        return _RowType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), None)
    is_followed = by_value and x.size <= _FOLLOWED_ELEMENTS and x.dtype.kind in "iub"
    return _RowType(x.dtype, x.shape, x.tobytes() if is_followed else None)


def _as_type(x: _RowType) -> TensorType:
    value = None if x.value is None else np.frombuffer(x.value, x.dtype).reshape(x.shape)
    return TensorType(x.dtype, x.shape, value)


def _is_row_after_row(y: Fact) -> bool:
    return y.batch is None or y.batch.inner == y.type.shape[y.batch.axis]
