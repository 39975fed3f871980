"""Steps of a decoder whose cache stays in pages: a prelude for each, and one body for all."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.cache_split import CacheSplit
from calrt_async.compiler.stages import Segment
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.steps import Carry, Step
from calrt_async.core.tensors import address_of
from calrt_async.engine.program import Program
from calrt_async.engine.sessions.cache import Cache, Pager
from calrt_async.engine.sessions.carrier import Carrier, Result, Tensors
from calrt_async.engine.sessions.merging import Unlike
from calrt_async.engine.sessions.storage import DeviceStorage, Kept
from calrt_async.errors import InputError
from calrt_async.kernels.pages import MaskRecord, RowRecord
from calrt_async.ops.control import NoPlan

Run = Callable[[Program, Sequence[Any]], list[Any]]


class Misfit(InputError):
    """A step does not suit the pages. On plain tensors it either runs, or fails with a reason."""


class Paged(Tensors):
    """A `State` with a cache, and whatever other tensors the model carries."""

    __slots__ = ("cache", "paging")

    def __init__(self, paging: "Paging", cache: Cache, kept: Mapping[str, Kept]) -> None:
        super().__init__(paging.carrier, kept)
        self.paging, self.cache = paging, cache

    def read(self, name: str) -> np.ndarray:
        part = self.paging.split.parts.get(name)
        return super().read(name) if part is None else self.cache.read(part)

    def batch_key(self, inputs: Mapping[str, Any]) -> Hashable | None:
        names = [name for name in self.carrier.names if name in inputs]
        key = self.carrier.carry.key_of(inputs, names or inputs)
        return None if key is None else (key, self.shapes, len(self.cache.rows))

    def prefix(self, positions: int) -> "Paged | None":
        if self.kept or not 0 <= positions <= self.cache.length:
            return None
        return Paged(self.paging, self.cache.prefix(positions), {})


class Paging:
    def __init__(
        self, program: Program, split: CacheSplit, carry: Carry, storage: DeviceStorage
    ) -> None:
        self.split, self._pager = split, Pager(storage, split.page_bytes)
        self._prelude, body = program.derive(split.prelude), program.derive(split.body)
        self._body, self._prelude_inputs = body, split.prelude.inputs
        self.carrier = Carrier(carry, storage, body.inputs, body.outputs, lambda: split.body)
        self._tables = {name: len(MaskRecord._fields) for name in split.masks.values()}
        self._tables[split.rows] = len(RowRecord._fields)
        self.has_run = False

    def step(self, steps: Sequence[Step], run: Run, checkpoint: Callable[[], None]) -> list[Result]:
        caches = [*map(self._cache_of, steps)]
        known = [self._run_prelude(*each, run) for each in zip(steps, caches, strict=True)]
        names = self.carrier.names
        values = [[own[name] for name in names] for own in known]
        try:
            batch = self.carrier.gather(values, len(caches[0].rows))
        except Unlike as error:  # It may come from their lengths, so later ones can try again.
            raise Misfit(str(error)) from error
        fresh = self._count_fresh(batch.inputs, checkpoint)
        records: dict[str, list[Any]] = {name: [] for name in self._tables}
        grown = [self._grow(*each, fresh, records) for each in zip(caches, known, strict=True)]
        for name, rows in records.items():
            batch.inputs[names.index(name)][...] = rows
        shares = self.carrier.share(steps, batch, run(self._body, batch.inputs))
        self.has_run = True
        return [
            (ys, Paged(self, cache, kept)) for (ys, kept), cache in zip(shares, grown, strict=True)
        ]

    def _cache_of(self, step: Step) -> Cache:
        state, parts = self.carrier.own_state(step), self.split.parts
        if type(state) is Paged and parts.keys().isdisjoint(step.inputs):
            return state.cache
        tensors = {part: step.value(name) for name, part in parts.items()}
        rows, _, length = (*next(iter(tensors.values())).shape, 0, 0, 0)[:3]
        for part, x in tensors.items():
            depth = part.depth if length else (0, *x.shape)[-1]
            if x.shape != (rows, part.groups, length, depth) or x.dtype != part.dtype or not rows:
                raise Misfit("the tensors of the cache differ in size")
        return self._pager.filled(tensors, rows, length)

    def _run_prelude(self, step: Step, cache: Cache, run: Run) -> dict[str, Any]:
        """All that the body reads of one step, with blank tables."""
        split, rows = self.split, len(cache.rows)
        known = _Known(step)
        if any(np.shape(known[name])[:1] != (rows,) for name in split.per_row):
            raise Misfit("a mask and the cache differ in their rows")
        for name, part in split.outlines.items():
            known[name] = np.empty((rows, part.groups, cache.length, part.depth, 0), part.dtype)
        for name, words in self._tables.items():
            known[name] = np.empty((rows, words), np.int64)
        if split.prelude.outputs:
            results = run(self._prelude, [known[name] for name in self._prelude_inputs])
            for name, y in zip(split.prelude.outputs, results, strict=True):
                # The executor's next run may write to the same memory.
                known[name] = y.copy() if isinstance(y, np.ndarray) and y.base is not None else y
        return known

    def _count_fresh(self, inputs: Sequence[Any], checkpoint: Callable[[], None]) -> int:
        segment: Segment | None = self._body.sole_segment
        if segment is None:
            raise Misfit("the shapes inside the model depend on its data")
        try:
            plan = self._body.plan(segment, self._body.sole_inputs(inputs), checkpoint)
        except (InputError, NoPlan) as error:
            raise Misfit(str(error)) from error
        if fresh := plan.outputs[segment.outputs.index(self.split.growth)].shape[2]:
            return fresh
        raise Misfit("the step has no new position")

    def _grow(
        self, cache: Cache, known: Mapping[str, Any], fresh: int, records: dict[str, list[Any]]
    ) -> Cache:
        """Make room for a step's new positions, and add its rows' records. Kernels trust those."""
        split = self.split
        if split.lengths:
            lengths, total = known[split.lengths], known[split.total]
            if lengths.shape != (len(cache.rows),) or total.size != 1 or total.item() < fresh:
                raise Misfit("the lengths do not suit the cache")
            lengths, total = lengths.tolist(), max(total.item(), cache.length)
        else:
            total = cache.length + fresh
            lengths = [total] * len(cache.rows)
        for mask, table in split.masks.items():
            shape = len(cache.rows), fresh, total
            records[table] += _mask_records(known[mask], *shape, mask in split.sliced_masks)
        rows = []
        for row, length in zip(cache.rows, lengths, strict=True):
            start = max(length - fresh, 0)
            if not 0 < length <= total or start > row.end:
                raise Misfit("a length is past the end of its row")
            rows.append(grown := self._pager.extended(row, start, fresh))
            record = RowRecord(pages=address_of(grown.addresses), start=start, length=length)
            records[split.rows].append(record)
        return Cache(tuple(rows), total)


class _Known(dict[str, Any]):
    """Values by name. The model's own inputs are fetched when they are first wanted."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __missing__(self, name: str) -> Any:
        return self._step.value(name)


def _mask_records(
    mask: np.ndarray, rows: int, queries: int, keys: int, may_be_wider: bool
) -> list[MaskRecord]:
    if mask.dtype != FLOAT32 or mask.ndim > 4:
        raise Misfit("the mask is not float32 of up to four axes")
    own_rows, heads, own_queries, width = (1, 1, 1, 1, *mask.shape)[-4:]
    is_wide_enough = width >= keys if may_be_wider else width == keys
    if own_rows not in (1, rows) or own_queries not in (1, queries) or not is_wide_enough:
        raise Misfit("the mask does not suit the cache")
    line, address = 4 * width, address_of(mask)
    head = line * own_queries
    return [
        MaskRecord(
            address=address + (row * head * heads if own_rows > 1 else 0),
            heads=heads,
            head_stride=head if heads > 1 else 0,
            query_stride=line if own_queries > 1 else 0,
        )
        for row in range(rows)
    ]
