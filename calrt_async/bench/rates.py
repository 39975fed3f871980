"""Searching for the highest rate of arrivals that keeps p99 under a limit."""

from collections.abc import Sequence

from calrt_async.bench.report import RateSearch, ScenarioResult

TRIALS = 6
"""Each halves the range, so the answer is within a 64th of the device's throughput."""


def next_rate(trials: Sequence[ScenarioResult], limit: float, capacity: float) -> float:
    """No rate above `capacity` can last, however well a short trial of it would go."""
    met = [_rate(x) for x in trials if _meets(x, limit)]
    missed = [_rate(x) for x in trials if not _meets(x, limit)]
    return (max(met, default=0) + min(missed, default=capacity)) / 2


def conclude(trials: Sequence[ScenarioResult], limit: float) -> RateSearch:
    spans = [(x, x.intervals.get("p99")) for x in trials]
    under = [_rate(x) for x, p99 in spans if _meets(x, limit) and p99 and p99.high <= limit]
    over = [_rate(x) for x, p99 in spans if x.unfinished or (p99 and p99.low > limit)]
    return RateSearch(
        limit=limit,
        rate=max((_rate(x) for x in trials if _meets(x, limit)), default=None),
        surely_met=max(under, default=None),
        surely_missed=min(over, default=None),
        trials=tuple(sorted(trials, key=_rate)),
    )


def _meets(trial: ScenarioResult, limit: float) -> bool:
    return not trial.unfinished and trial.latency.p99 <= limit


def _rate(trial: ScenarioResult) -> float:
    return trial.offered_rate or 0.0
