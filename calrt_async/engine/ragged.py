"""Runs requests of unequal shapes as one batch, by the parts of `compiler/ragged_split.py`.

A value that goes from one part to another has a block of the executor's memory, where all the
requests' tensors lie end to end. So a joint part reads in place what own parts have written.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np

from calrt_async.compiler.ragged_split import split_at_products
from calrt_async.compiler.stages import Segment
from calrt_async.core.tensors import TensorType, address_of
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import Program
from calrt_async.engine.splice import Splice
from calrt_async.errors import InputError, UnsupportedError
from calrt_async.kernels.team import Seat


class _Part(NamedTuple):
    program: Program
    is_joint: bool
    blocks: list[str]
    """For each output. The model's own have none, as the callers keep those."""
    expiring: list[str]
    """The values that no later part reads."""


class _Apart:
    """A value for each request, as it came from the caller or from a part's own run."""

    def __init__(self, each: Sequence[Any]) -> None:
        self.each = self.types = [np.asarray(x) if isinstance(x, np.generic) else x for x in each]

    @property
    def addresses(self) -> list[int]:
        if not all(type(x) is np.ndarray and x.flags.c_contiguous for x in self.each):
            raise InputError("a plan's inputs must be C-contiguous arrays")
        return [address_of(x) for x in self.each]


class _EndToEnd:
    """A tensor for each request, from the start of a block. Arrays are made only on demand."""

    def __init__(self, types: Sequence[TensorType], block: np.ndarray, starts: list[int]) -> None:
        """`starts` also has where the last tensor ends."""
        self.types, self.block, self.starts = types, block, starts

    @property
    def addresses(self) -> list[int]:
        first = address_of(self.block)
        return [first + start for start in self.starts[:-1]]

    @cached_property
    def each(self) -> list[np.ndarray]:
        pairs = zip(self.types, self.starts, strict=False)
        return [np.ndarray(x.shape, x.dtype, self.block, start) for x, start in pairs]


_Value = _Apart | _EndToEnd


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
        columns = map(_Apart, zip(*requests, strict=True))
        values: dict[str, _Value] = dict(zip(self._inputs, columns, strict=True))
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
    """Plans are put off until something needs their results, which is usually the last part."""

    def __init__(self, size: int, executor: Executor, seat: Seat, watchers: dict[str, Any]) -> None:
        self._size, self._executor, self._seat = size, executor, seat
        self._on_work, self._on_step = watchers.get("on_work"), watchers.get("on_step")
        self._pending = Splice()
        self._pending_inputs: list[object] = []
        """It knows them only by address, so this keeps them alive."""
        self._blocks: dict[str, np.ndarray] = {}
        self.needs: dict[str | None, int] = {}
        """The most bytes that it has used of each block, and of the arena."""

    def run(self, part: _Part, inputs: Sequence[_Value]) -> Sequence[_Value]:
        program, segment = part.program, part.program.direct_segment
        if segment is None or segment.fallback or not part.blocks:
            self._catch_up()
            requests = _by_request([x.each for x in inputs], self._size)
            outputs = [self._run_unplaced(program, given) for given in requests]
            return [*map(_Apart, zip(*outputs, strict=True))]
        inputs = program.sole_inputs(inputs)
        if not (part.is_joint and _line_up(inputs)):
            return self._run_each(part, segment, inputs, self._size)
        # Ranks stay as they are, so that constants broadcast as they do for one request.
        shapes = [x.shape[:-1] for x in inputs[0].types]
        firsts, rank = [*accumulate(map(math.prod, shapes), initial=0)], len(shapes[0]) + 1
        together = (firsts[-1], *[1] * (rank - 2))
        results = []
        for joined in self._run_each(part, segment, [_joined(x, together) for x in inputs], 1):
            (y,) = joined.types
            before, width = y.shape[:-rank], y.shape[-1]
            types = [TensorType(y.dtype, (*before, *shape, width)) for shape in shapes]
            starts = [first * width * y.dtype.itemsize for first in firsts]
            results.append(_EndToEnd(types, joined.block, starts))
        return results

    def _run_each(
        self, part: _Part, segment: Segment, inputs: Sequence[_Value], size: int
    ) -> list[_EndToEnd]:
        if segment.keyed:
            self._catch_up()
        keys = _by_request([x.each if segment.keyed else x.types for x in inputs], size)
        plans = [part.program.plan(segment, key, self._seat.raise_if_cancelled) for key in keys]
        outputs = zip(*[plan.outputs for plan in plans], strict=True)
        results = [*map(self._lay_out, part.blocks, outputs)]
        self._need(None, max([plan.arena_bytes for plan in plans]))
        has_numpy_steps = any(plan.nanoseconds == math.inf for plan in plans)
        if has_numpy_steps or self._on_step:
            self._catch_up()
            for index, plan in enumerate(plans):
                given, out = ([x.each[index] for x in values] for values in (inputs, results))
                self._executor._run_planned(
                    plan, given, out, self._seat, self._on_work, self._on_step
                )
            return results
        self._pending_inputs += [x.block if isinstance(x, _EndToEnd) else x.each for x in inputs]
        tensors = zip(*[x.addresses for x in (*inputs, *results)], strict=True)
        for plan, addresses in zip(plans, tensors, strict=True):
            if plan.nodes:
                self._pending.add(plan, addresses)
        return results

    def _catch_up(self) -> None:
        pending = self._pending
        if pending.plans:
            arena_bytes = max([plan.arena_bytes for plan in pending.plans])
            pending.run(*self._executor._arena_and_weights(arena_bytes), self._seat)
        if self._on_work:
            for plan in pending.plans:
                self._on_work(plan)
        self._pending, self._pending_inputs = Splice(), []

    def _lay_out(self, key: str, types: Sequence[TensorType]) -> _EndToEnd:
        starts = [*accumulate([x.nbytes for x in types], initial=0)]
        if key in self._blocks and self._blocks[key].size < starts[-1]:
            self._catch_up()  # The block is about to make way for a larger one.
        block = self._blocks[key] = self._executor._block(key, self._need(key, starts[-1]))
        return _EndToEnd(types, block, starts)

    def _run_unplaced(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        outputs = self._executor.run_derived(
            program, inputs, self._seat, on_work=self._on_work, on_step=self._on_step
        )
        self._need(None, self._executor.used_bytes)
        # What lies in a device's memory lasts only until the next run.
        return [y.copy() if type(y) is np.ndarray and y.base is not None else y for y in outputs]

    def _need(self, key: str | None, nbytes: int) -> int:
        self.needs[key] = max(self.needs.get(key, 0), nbytes)
        return nbytes


def _by_request(columns: Sequence[Sequence[Any]], size: int) -> Iterable[Sequence[Any]]:
    return zip(*columns, strict=True) if columns else [()] * size


def _line_up(inputs: Sequence[_Value]) -> bool:
    """Whether each request's inputs agree in their positions, and all requests in their types."""
    positions = [x.shape[:-1] for x in inputs[0].types]
    if len(set(map(len, positions))) > 1 or not positions[0]:
        return False
    return all(
        [x.shape[:-1] for x in value.types] == positions
        and len({(x.dtype, x.shape[-1]) for x in value.types}) == 1
        for value in inputs
    )


def _joined(x: _Value, positions: tuple[int, ...]) -> _EndToEnd:
    """All requests' positions as one tensor."""
    joined = TensorType(x.types[0].dtype, (*positions, x.types[0].shape[-1]))
    block = x.block if isinstance(x, _EndToEnd) else np.concatenate(x.each, axis=None)
    return _EndToEnd([joined], block, [0, joined.nbytes])
