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
import numpy as np
import pytest

from calrt_async.kit.rig import PATIENCE, Rig

if TYPE_CHECKING:
    from calrt_async import Model

_ATTEMPTS = 6
_BURST = 8
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 50
_SAMPLING_SECONDS = 0.3
_LEAST_GAIN = 1.25  # which a device reaches by overlapping only its transfers with its compute
_VISIBLE_WAIT = 0.0004  # seconds; anything less may be a thread waking up
_CERTAIN_WAIT = 0.005  # seconds; a busy machine does not add this much to every small request
_MOSTLY = 2 / 3
_STEADY = 1.5  # the median time of one request over its best, above which clocks prove nothing

_ADVICE = "let the requests overlap, or declare slots=1"


@attrs.frozen
class _Span:
    """Seconds from when the backend got the first of some requests."""

    total: float
    """Until it let go of the last."""
    computing: float
    """The CPU time of this process meanwhile."""
    blocked: float
    """Until `calrt_submit` last returned, less the CPU time."""


def require_overlap(rig: Rig) -> None:
    case, model = rig.load_any()
    feed = case.feed(0)
    rig.infer(case, model)
    alone = _time_alone(rig, model, feed)
    if _wait(alone) >= _VISIBLE_WAIT and _waits_overlap(rig, model, feed, alone):
        return
    long_model, long_feed, _ = rig.load_long()
    if any(_overtakes(rig, model, feed, long_model, long_feed) for _ in range(_ATTEMPTS)):
        return
    # A pipeline keeps its requests in order, and its waits may show only on long ones.
    long = _time_alone(rig, long_model, long_feed)
    if _is_certain(_wait(long), long) and _waits_overlap(rig, long_model, long_feed, long):
        return
    if rig.probe.submits and _wait(alone) >= _VISIBLE_WAIT:
        # A simulator may overlap its latency, and do its arithmetic on one completion thread.
        pytest.skip("the device's latency is too short to judge overlap")
    pytest.fail(
        f"{rig.device.name} serialises its slots: short requests stood still while a long one "
        f"ran; {_ADVICE}"
    )


def require_prompt_submit(rig: Rig) -> None:
    """Computing within the call is allowed, as a simulator must. Sleeping through it is not."""
    model, feed = rig.load_submitted()
    spans = _time_alone(rig, model, feed)
    blocked = min(span.blocked for span in spans)
    if _is_certain(blocked, spans):
        pytest.fail(
            f"calrt_submit held its thread for {1e3 * blocked:.0f} ms of waiting, which serialises "
            "the device's slots; return the future at once, or implement calrt_infer"
        )


def _wait(spans: list[_Span]) -> float:
    """For how long an undisturbed request leaves the host with nothing to do."""
    return min(span.total for span in spans) - min(span.computing for span in spans)


def _is_certain(wait: float, spans: list[_Span]) -> bool:
    return wait >= max(_CERTAIN_WAIT, _MOSTLY * min(span.total for span in spans))


def _waits_overlap(rig: Rig, model: Model, feed: Mapping[str, Any], alone: list[_Span]) -> bool:
    """False if there is too little waiting to tell. Fails the test if the waits add up.

    It adds to `alone` as it goes, so that both kinds of time meet the same load.
    """
    together = math.inf
    for _ in range(_ATTEMPTS):
        alone.append(_time(rig, model, feed, 1))
        best = min(span.total for span in alone)
        together = min(together, _time(rig, model, feed, _BURST).total)
        if _BURST * best >= _LEAST_GAIN * together:
            return True
    if not _is_certain(_wait(alone), alone):
        return False
    if statistics.median(span.total for span in alone) > _STEADY * best:
        pytest.skip("the time of one request varies too much to judge overlap")
    pytest.fail(
        f"{rig.device.name} serialises its slots: one request takes {1e3 * best:.0f} ms, and "
        f"{_BURST} at once take {1e3 * together:.0f} ms; {_ADVICE}"
    )


def _time_alone(rig: Rig, model: Model, feed: Mapping[str, Any]) -> list[_Span]:
    """The quicker the request, the more samples it takes to get one that nothing disturbed."""
    spans = [_time(rig, model, feed, 1) for _ in range(_FEWEST_SAMPLES)]
    while len(spans) < min(_MOST_SAMPLES, _SAMPLING_SECONDS / min(span.total for span in spans)):
        spans.append(_time(rig, model, feed, 1))
    return spans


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
    total, computing = np.subtract(max(ends), min(starts))
    in_call, computing_in_call = np.subtract(max(returns or starts), min(starts))
    return _Span(total, computing, blocked=in_call - computing_in_call)


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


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
