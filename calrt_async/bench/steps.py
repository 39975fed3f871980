"""Where a request's time goes, step by step, from the runtime's tracing."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from calrt_async import Model, Runtime
from calrt_async.devices.placement import share_of_request

MICROSECOND = 1e-6


@attrs.frozen(kw_only=True)
class StepTime:
    """One step's totals in one request. A step in a loop has several `calls`."""

    name: str
    kind: str
    calls: int
    seconds: float
    flops: int
    bytes: int
    modelled: float | None = None
    """Its part of the request's modelled time; None on a real device, and on the host."""


@attrs.frozen(kw_only=True)
class Profile:
    device: str
    runs: int
    compute: float
    """The median compute time of a request that is not traced."""
    modelled: float | None
    """The mean of the traced requests. The steps' modelled times, if any, add up to it."""
    device_share: float | None
    steps: tuple[StepTime, ...]
    """In running order, each with its median time."""


class _Step(NamedTuple):
    name: str
    kind: str
    flops: int
    bytes: int
    is_modelled: bool


def profile_steps(runtime: Runtime, model: Model, feed: Mapping[str, Any], runs: int) -> Profile:
    outputs = model.infer_sync(feed)
    computes = []
    times: dict[_Step, list[float]] = defaultdict(list)
    calls: Counter[_Step] = Counter()
    modelled: dict[_Step, float] = defaultdict(float)
    totals = []
    for _ in range(runs):
        computes.append(model.infer_sync(feed).timing.compute)
        with runtime.trace() as trace:
            total = model.infer_sync(feed).timing.modelled
        totals += [] if total is None else [total]
        for step, events in _by_step(trace.events).items():
            times[step].append(sum(event["dur"] for event in events) * MICROSECOND)
            calls[step] = len(events)
            modelled[step] += sum(event["args"].get("modelled_us", 0) for event in events)
    steps = [
        StepTime(
            name=step.name,
            kind=step.kind,
            calls=calls[step],
            seconds=statistics.median(seconds),
            flops=step.flops * calls[step],
            bytes=step.bytes * calls[step],
            modelled=modelled[step] * MICROSECOND / runs if step.is_modelled else None,
        )
        for step, seconds in times.items()
    ]
    total = statistics.fmean(totals) if totals else None
    return Profile(
        device=outputs.device,
        runs=runs,
        compute=statistics.median(computes),
        modelled=total,
        device_share=share_of_request(model.placement, feed),
        steps=(*steps, *_remainder(steps, total)),
    )


def _remainder(steps: Iterable[StepTime], total: float | None) -> list[StepTime]:
    """A row for the modelled time that a backend has put down to none of its steps."""
    itemised = modelled_total(steps)
    if total is None or itemised is None or math.isclose(total, itemised, rel_tol=1e-6):
        return []
    rest = total - itemised
    return [
        StepTime(
            name="(no step)", kind="other", calls=1, seconds=0.0, flops=0, bytes=0, modelled=rest
        )
    ]


def modelled_total(steps: Iterable[StepTime]) -> float | None:
    times = [step.modelled for step in steps if step.modelled is not None]
    return sum(times) if times else None


def totals_by_kind(steps: Iterable[StepTime]) -> list[StepTime]:
    kinds: dict[str, list[StepTime]] = defaultdict(list)
    for step in steps:
        kinds[step.kind].append(step)
    return [
        StepTime(
            name="",
            kind=kind,
            calls=sum(step.calls for step in members),
            seconds=sum(step.seconds for step in members),
            flops=sum(step.flops for step in members),
            bytes=sum(step.bytes for step in members),
            modelled=modelled_total(members),
        )
        for kind, members in kinds.items()
    ]


def _by_step(events: Iterable[Mapping[str, Any]]) -> dict[_Step, list[Mapping[str, Any]]]:
    grouped = defaultdict(list)
    for event in events:
        if event.get("cat") == "step":
            facts = event["args"]
            work = facts["kind"], facts["flops"], facts["bytes"]
            grouped[_Step(event["name"], *work, "modelled_us" in facts)].append(event)
    return grouped
