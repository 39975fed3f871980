"""Runs requests of unequal shapes as one batch, by the parts of `compiler/ragged_split.py`.

A value that goes from one part to another has a block of the executor's memory, where all the
requests' tensors lie end to end. So a joint part reads in place what own parts have written.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from calrt_async.compiler.ragged_split import split_at_products
from calrt_async.core.tensors import TensorType, aligned_bytes
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import Program
from calrt_async.errors import InputError, UnsupportedError
from calrt_async.kernels.target import target
from calrt_async.kernels.team import Seat

_MANY_POSITIONS = 64


class _Part(NamedTuple):
    program: Program
    is_joint: bool
    blocks: list[str]
    """For each output. The model's own have none, as the callers keep those."""
    expiring: list[str]
    """The values that no later part reads."""


class _Value(NamedTuple):
    each: Sequence[Any]
    """By request."""
    whole: np.ndarray | None = None
    """Bytes that start with those, if they lie end to end."""


class RaggedBatcher:
    """Any thread may call it."""

    def __init__(self, program: Program) -> None:
        needed = {name for segment in program.staged.segments() for name in segment.needed}
        parts = split_at_products(program.draft, needed) or []
        last_reader = {name: draft for draft, _ in parts for name in draft.inputs}
        self._inputs = program.staged.inputs
        self._parts: list[_Part] = []
        taken: dict[str, str] = {}
        for draft, is_joint in parts:
            names = [] if draft is parts[-1].draft else draft.outputs
            free = (block for n in count() if (block := f"between {n}") not in taken.values())
            taken.update(zip(names, free, strict=False))
            expiring = [name for name in draft.inputs if last_reader[name] is draft]
            blocks = [taken[name] for name in names]
            self._parts.append(_Part(program.derive(draft), is_joint, blocks, expiring))
            for name in expiring:
                taken.pop(name, None)

    def run(
        self, requests: Sequence[Sequence[Any]], executor: Executor, seat: Seat, **watchers: Any
    ) -> list[list[Any]]:
        """Each request's outputs, in arrays of its own.

        `UnsupportedError` says that the model does not suit, whatever the requests.
        """
        if not self._parts:
            raise UnsupportedError("too little of the model's work is the same at each position")
        values = dict(zip(self._inputs, map(_Value, zip(*requests, strict=True)), strict=True))
        batch = _Batch(len(requests), executor, seat, watchers)
        try:
            for part in self._parts:
                results = batch.run(part, [values[name] for name in part.program.staged.inputs])
                for name in part.expiring:
                    del values[name]
                values.update(zip(part.program.staged.outputs, results, strict=True))
        except UnsupportedError as error:
            raise InputError(f"a request in the batch cannot run: {error}") from error
        finally:
            executor.used_bytes = sum(batch.needs.values())
        return [[y.each[index] for y in results] for index in range(len(requests))]


class _Batch:
    def __init__(self, size: int, executor: Executor, seat: Seat, watchers: dict[str, Any]) -> None:
        self._size, self._executor, self._seat, self._watchers = size, executor, seat, watchers
        self.needs: dict[str | None, int] = {}
        """The most bytes that it has used of each block, and of the arena."""

    def run(self, part: _Part, inputs: Sequence[_Value]) -> list[_Value]:
        requests = [[x.each[index] for x in inputs] for index in range(self._size)]
        if not (part.is_joint and _line_up(requests)):
            return self._run_each(part, requests)
        # Ranks stay as they are, so that constants broadcast as they do for one request.
        shapes = [x.shape[:-1] for x in inputs[0].each]
        counts, rank = [*map(math.prod, shapes)], len(shapes[0]) + 1
        together = (_rounded_up(sum(counts)), *[1] * (rank - 2))
        results = []
        for (y,), whole in self._run_each(part, [[_joined(x, together) for x in inputs]]):
            flat, start, each = y.reshape(together[0], y.shape[-1]), 0, []
            for shape, n in zip(shapes, counts, strict=True):
                each.append(flat[start : start + n].reshape(*y.shape[:-rank], *shape, y.shape[-1]))
                start += n
            results.append(_Value(each, whole))
        return results

    def _run_each(self, part: _Part, requests: Sequence[Sequence[Any]]) -> list[_Value]:
        program, segment = part.program, part.program.direct_segment
        if segment is None or segment.fallback or not part.blocks:
            outputs = [self._run_unplaced(program, inputs) for inputs in requests]
            return [*map(_Value, zip(*outputs, strict=True))]
        requests = [*map(program.sole_inputs, requests)]
        plans = [program.plan(segment, x, self._seat.raise_if_cancelled) for x in requests]
        results = []
        for index, key in enumerate(part.blocks):
            types = [plan.outputs[index] for plan in plans]
            sizes = [y.nbytes for y in types]
            spare = min(target().tile_rows * _position_bytes(types[0]), sum(sizes))
            whole = self._executor._block(key, self._need(key, sum(sizes) + spare))
            each, start = [], 0
            for y, size in zip(types, sizes, strict=True):
                each.append(np.ndarray(y.shape, y.dtype, whole, start))
                start += size
            results.append(_Value(each, whole))
        for index, (plan, inputs) in enumerate(zip(plans, requests, strict=True)):
            out = [y.each[index] for y in results]
            self._executor._run_planned(plan, inputs, out, self._seat, **self._watchers)
        self._need(None, max([plan.arena_bytes for plan in plans]))
        return results

    def _run_unplaced(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        outputs = self._executor.run_derived(program, inputs, self._seat, **self._watchers)
        self._need(None, self._executor.used_bytes)
        # What lies in a device's memory lasts only until the next run.
        return [y.copy() if type(y) is np.ndarray and y.base is not None else y for y in outputs]

    def _need(self, key: str | None, nbytes: int) -> int:
        self.needs[key] = max(self.needs.get(key, 0), nbytes)
        return nbytes


def _line_up(requests: Sequence[Sequence[Any]]) -> bool:
    """Whether the inputs of each agree in their positions, and those of all in their types."""
    kinds = set()
    for inputs in requests:
        if any(type(x) is not np.ndarray or x.ndim < 2 for x in inputs):
            return False
        if len({x.shape[:-1] for x in inputs}) > 1:
            return False
        kinds.add(tuple([(x.dtype, x.ndim, x.shape[-1]) for x in inputs]))
    return len(kinds) == 1


def _rounded_up(positions: int) -> int:
    """Nearly every batch has a new count. Whole tiles cost no more, and need far fewer plans."""
    return positions + (-positions % target().tile_rows if positions >= _MANY_POSITIONS else 0)


def _position_bytes(x: TensorType | np.ndarray) -> int:
    return math.prod(x.shape[-1:]) * x.dtype.itemsize


def _joined(x: _Value, positions: tuple[int, ...]) -> np.ndarray:
    first, whole = x.each[0], x.whole
    filled, nbytes = sum([y.nbytes for y in x.each]), positions[0] * _position_bytes(first)
    if whole is None or whole.size < nbytes:
        whole = aligned_bytes(nbytes)
        np.concatenate(x.each, axis=None, out=whole[:filled].view(first.dtype))
    # Spare positions repeat real ones. What lay there might be slow to compute on, or fail.
    whole[filled:nbytes] = whole[: nbytes - filled]
    return np.ndarray((*positions, first.shape[-1]), first.dtype, whole)
