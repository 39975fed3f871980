"""Judging whether a device works on several requests at once, on a machine that may be busy.

Requests in flight prove nothing, since they may be queueing behind a lock. Nor does a missing gain
in speed, if the arithmetic is the host's. So there are two kinds of evidence:

- Where a request is mostly a wait for the device, several at once must end sooner than in turn.
- Elsewhere, short requests must keep ending while a long one runs, which needs no second core.

Other programs can only make things slower, so the best of several attempts counts.
"""

from __future__ import annotations

import itertools
import math
import statistics
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import pytest

from calrt_async.kit.rig import PATIENCE, Rig

if TYPE_CHECKING:
    from calrt_async import Model

_ATTEMPTS = 6
_BURST = 8
_LEAST_GAIN = 1.25  # which a device reaches by overlapping only its transfers with its compute
_VISIBLE_WAIT = 0.001  # seconds; anything less may be a thread waking up
_CERTAIN_WAIT = 0.005  # seconds; a busy machine does not add this much to every small request
_MOSTLY = 2 / 3
_STEADY = 1.5  # the median time of one request over its best, above which clocks prove nothing

_ADVICE = "let the requests overlap, or declare slots=1"


@attrs.frozen
class _Span:
    """Seconds from when the backend got the first of some requests."""

    total: float
    """Until it let go of the last."""
    waiting: float
    """The part of `total` for which this process computed nothing."""
    blocked: float
    """The same, until `calrt_submit` last returned."""


def require_overlap(rig: Rig) -> None:
    case, model = rig.load_any()
    feed = case.feed(0)
    rig.infer(case, model)
    if _waits_overlap(rig, model, feed):
        return
    long_model, long_feed, _ = rig.load_long()
    if any(_overtakes(rig, model, feed, long_model, long_feed) for _ in range(_ATTEMPTS)):
        return
    # A pipeline keeps its requests in order, and its waits may show only on long ones.
    if not _waits_overlap(rig, long_model, long_feed, only_if_certain=True):
        pytest.fail(
            f"{rig.device.name} serialises its slots: short requests stood still while a long one "
            f"ran; {_ADVICE}"
        )


def require_prompt_submit(rig: Rig) -> None:
    """Computing within the call is allowed, as a simulator must. Sleeping through it is not."""
    model, feed = rig.load_submitted()
    spans = [_time(rig, model, feed, 1) for _ in range(_ATTEMPTS)]
    blocked = min(span.blocked for span in spans)
    if _is_certain(blocked, spans):
        pytest.fail(
            f"calrt_submit held its thread for {1e3 * blocked:.0f} ms of waiting, which serialises "
            "the device's slots; return the future at once, or implement calrt_infer"
        )


def _is_certain(wait: float, spans: list[_Span]) -> bool:
    return wait >= max(_CERTAIN_WAIT, _MOSTLY * min(span.total for span in spans))


def _waits_overlap(
    rig: Rig, model: Model, feed: Mapping[str, Any], *, only_if_certain: bool = False
) -> bool:
    """False if there is too little waiting to tell. Fails the test if the waits add up."""
    alone = [_time(rig, model, feed, 1) for _ in range(_ATTEMPTS // 2)]
    together = math.inf
    for _ in range(_ATTEMPTS):
        alone.append(_time(rig, model, feed, 1))
        wait = min(span.waiting for span in alone)
        if wait < _VISIBLE_WAIT or (only_if_certain and not _is_certain(wait, alone)):
            return False
        best = min(span.total for span in alone)
        together = min(together, _time(rig, model, feed, _BURST).total)
        if _BURST * best >= _LEAST_GAIN * together:
            return True
    if not _is_certain(wait, alone):
        return False
    if statistics.median(span.total for span in alone) > _STEADY * best:
        pytest.skip("the time of one request varies too much to judge overlap")
    pytest.fail(
        f"{rig.device.name} serialises its slots: one request takes {1e3 * best:.0f} ms, and "
        f"{_BURST} at once take {1e3 * together:.0f} ms; {_ADVICE}"
    )


def _time(rig: Rig, model: Model, feed: Mapping[str, Any], count: int) -> _Span:
    """Submit `count` requests at once. The clocks are read at the hooks, to leave the core out."""
    starts: list[tuple[float, float]] = []
    returns: list[tuple[float, float]] = []
    ends: list[tuple[float, float]] = []
    rig.probe.watch(
        before=lambda _: starts.append(_clocks()),
        accepted=lambda _: returns.append(_clocks()),
        after=lambda *_: ends.append(_clocks()),
    )
    for future in [model.submit(feed) for _ in range(count)]:
        future.result(PATIENCE)
    (start, idle_at_start), (end, idle_at_end) = min(starts), max(ends)
    _, idle_at_return = max(returns or starts)
    return _Span(end - start, idle_at_end - idle_at_start, idle_at_return - idle_at_start)


def _clocks() -> tuple[float, float]:
    """The time, and a clock that stands still while this process computes."""
    now = time.perf_counter()
    return now, now - time.process_time()


def _overtakes(
    rig: Rig, model: Model, feed: Mapping[str, Any], long_model: Model, long_feed: Mapping[str, Any]
) -> bool:
    """Whether short requests, one after another, never stand still for half of a long one."""
    started = threading.Event()
    rig.probe.watch(before=lambda _: started.set())
    moments = [time.perf_counter()]
    long = long_model.submit(long_feed)
    assert started.wait(PATIENCE), "the request never reached the backend"
    while not long.done() and moments[-1] - moments[0] < PATIENCE:
        model.submit(feed).result(PATIENCE)
        moments.append(time.perf_counter())
    long.result(PATIENCE)
    moments.append(time.perf_counter())
    standstill = max(later - earlier for earlier, later in itertools.pairwise(moments))
    return standstill < (moments[-1] - moments[0]) / 2
