"""Which requests merge, and how their results are told apart again.

Those of equal shapes are joined along their first axis. Others may *mix*: they go to the backend
as steps that carry no state, of which it shares what work it can.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from calrt_async.core.steps import Carry, Step
from calrt_async.devices.request import Pausing, RunningRequest, snapshot
from calrt_async.errors import UnsupportedError

if TYPE_CHECKING:
    from calrt_async.compiler.row_independence import RowIndependence
    from calrt_async.core.graph import Graph
    from calrt_async.devices.deployment import Deployment

log = logging.getLogger(__name__)

# Larger ones gain nothing from mixing, and short requests would wait for them.
MOST_POSITIONS = 1024
MOST_POSITIONS_IN_ALL = 4096
_AMPLE_POSITIONS = 256  # from here on, a product gains little from more
_WORTH_JOINING = 4  # requests of one shape within a mixed batch, since that takes further plans


class Member(Protocol):
    """A job, as far as batching goes."""

    inputs: Sequence[Any]
    inputs_stay: bool
    batch_key: Hashable | None
    rows: int
    positions: int
    submitted: float
    due: float


Job = TypeVar("Job", bound=Member)


class Unmergeable(Exception):
    """The members of this batch have to run one by one."""


class Unmixable(UnsupportedError):
    """The members of this batch have to be sorted by shape after all."""


class Batching:
    def __init__(
        self, graph: Graph, independence: RowIndependence, max_rows: int, max_wait: float
    ) -> None:
        self.max_rows, self.max_wait, self._independence = max_rows, max_wait, independence
        self.mixes = False
        """Set if every device takes steps, and cleared for good if one refuses a mixed batch."""
        self._inputs = [info.name for info in graph.inputs]
        self._fixed_axes = [
            {axis for axis, size in enumerate(info.shape or ()) if isinstance(size, int)}
            for info in graph.inputs
        ]
        returned = tuple(dict.fromkeys(info.name for info in graph.outputs))
        self._carry = Carry(sources={}, returned=returned, batch_axes={}, settings=frozenset())

    def classify(self, job: Member) -> None:
        """Give it a key that requests of its shapes share, unless it has to run alone."""
        inputs = job.inputs
        if not all(isinstance(x, np.ndarray) and x.ndim for x in inputs):
            return
        counts = {len(x) for x in inputs}
        if len(counts) != 1 or not 0 < (rows := counts.pop()) < self.max_rows:
            return
        job.batch_key, job.rows = tuple((x.dtype, x.shape[1:]) for x in inputs), rows
        job.due = job.submitted + self.max_wait
        if self.mixes:
            job.positions = max(map(_count_positions, inputs, self._fixed_axes))

    def choose(self, head: Job, waiting: Callable[[], Iterable[Job]]) -> tuple[list[Job], bool]:
        """The batch of the first job in line, and whether it is full.

        Equal shapes merge best, so they go together if there are enough.
        """
        jobs, is_full = self._fill(job for job in waiting() if job.batch_key == head.batch_key)
        if is_full or not self.mixes or head.positions > MOST_POSITIONS:
            return jobs, is_full
        mixable = (job for job in waiting() if job.batch_key and job.positions <= MOST_POSITIONS)
        mixed, is_full = self._fill(mixable, MOST_POSITIONS_IN_ALL)
        if all(job.batch_key == head.batch_key for job in mixed):
            return jobs, is_full and mixed == jobs  # Positions limit only a batch that does mix.
        return mixed, is_full

    def _fill(self, candidates: Iterable[Job], room: float = math.inf) -> tuple[list[Job], bool]:
        jobs: list[Job] = []
        rows = 0
        for job in candidates:
            rows, room = rows + job.rows, room - job.positions
            if rows > self.max_rows or room < 0:
                return jobs, True
            jobs.append(job)
            if rows == self.max_rows:
                return jobs, True
        return jobs, False

    def gather(self, jobs: Sequence[Job]) -> list[tuple[list[Job], Sequence[Any]]]:
        """The batch as pieces, each with its jobs and their joined inputs."""
        alike: defaultdict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            alike[job.batch_key].append(job)
        pieces: list[tuple[list[Job], Sequence[Any]]] = []
        for group in alike.values():
            is_large = len(alike) == 1 or len(group) >= _WORTH_JOINING
            if is_large and self._independence.holds_for(group[0].inputs):
                columns = zip(*[job.inputs for job in group], strict=True)
                pieces.append((group, [*map(np.concatenate, columns)]))
            elif len(alike) == 1:
                raise Unmergeable
            else:
                pieces += [([j], j.inputs if j.inputs_stay else snapshot(j.inputs)) for j in group]
        return pieces

    def run(
        self,
        pieces: Sequence[tuple[list[Job], Sequence[Any]]],
        deployment: Deployment,
        request: RunningRequest,
    ) -> Pausing[dict[Job, dict[str, Any]]]:
        if len(pieces) == 1:
            ((jobs, request.inputs),) = pieces
            return _split((yield from deployment.infer(request)), jobs)
        steps = [
            Step(self._carry, dict(zip(self._inputs, x, strict=True)), None) for _, x in pieces
        ]
        try:
            reached = yield from deployment.step(request, steps)
        except UnsupportedError as error:
            log.info("only equal shapes of %r merge: %r", deployment.source.name, str(error))
            self.mixes = False
            raise Unmixable(str(error)) from None
        results: dict[Job, dict[str, Any]] = {}
        for (jobs, _), (outputs, _) in zip(pieces, reached, strict=True):
            results |= _split(outputs, jobs) if len(jobs) > 1 else {jobs[0]: outputs}
        return results


def first_share(jobs: list[Job], slots: int) -> list[Job]:
    """Of a batch for which that many slots are free. The other jobs are then due at once.

    Much of a mixed batch runs request by request, which one thread does while its helpers wait.
    """
    shares = min(slots, sum([job.positions for job in jobs]) // _AMPLE_POSITIONS)
    if shares < 2 or all(job.batch_key == jobs[0].batch_key for job in jobs):
        return jobs
    for job in jobs:
        job.due = job.submitted
    return jobs[: math.ceil(len(jobs) / shares)]


def _count_positions(x: np.ndarray, fixed_axes: set[int]) -> int:
    """For text, the tokens."""
    return math.prod([size for axis, size in enumerate(x.shape) if axis not in fixed_axes])


def _split(outputs: dict[str, Any], jobs: Sequence[Job]) -> dict[Job, dict[str, Any]]:
    """Each member's rows, copied so that no result keeps or reveals another's."""
    total = sum([job.rows for job in jobs])
    if any(_count_rows(y) != total for y in outputs.values()):
        raise Unmergeable
    parts, start = {}, 0
    for job in jobs:
        parts[job] = {name: y[start : start + job.rows].copy() for name, y in outputs.items()}
        start += job.rows
    return parts


def _count_rows(y: Any) -> int | None:
    """The only list that the proof lets through is ZipMap's, with a dictionary for each row."""
    return len(y) if isinstance(y, list) or (isinstance(y, np.ndarray) and y.ndim) else None
