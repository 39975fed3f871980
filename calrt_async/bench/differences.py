"""Whether two measurements differ: two devices of one report, or one device in two reports."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

import attrs

from calrt_async.bench.intervals import Estimate, typical
from calrt_async.bench.report import DeviceResult, Report, ScenarioName, ScenarioResult
from calrt_async.bench.text import percent

RATES = frozenset({"throughput", "token_rate"})
"""The figures of which more is better. The others are times."""
YARDSTICK_POWER = 0.8
"""A model's time goes with this power of the yardstick's, since it also waits for memory."""
YARDSTICK_DOUBT = 0.15
"""How far that power may be off for any one model."""
UNREST_DOUBT = 0.5
"""How far a whole run may be off on a restless host, for each unit of its yardstick's spread."""

_FOLLOWED: dict[tuple[ScenarioName, str], str] = {
    ("single", "p50"): "single-stream p50",
    ("concurrent", "throughput"): "throughput",
    ("single", "first_token"): "first token",
    ("single", "token_rate"): "token rate",
}


@attrs.frozen(kw_only=True)
class Change:
    """One figure of one device, from a report to a later one."""

    figure: str
    title: str
    before: float
    after: float
    slowdown: Estimate
    """The ratio of the times that the same work takes, with the host's part taken out."""
    host: float | None = None
    """The same ratio for the yardstick, where it was taken out."""
    remark: str = ""
    """What the figure cannot be judged without."""


def slowdown_text(change: Change) -> str:
    ratio, interval = change.slowdown.value, change.slowdown.interval
    text = f"{ratio - 1:+.0%} in time"
    if interval and change.slowdown.margin:
        text += f" ({interval.low - 1:+.0%} to {interval.high - 1:+.0%})"
    if change.host is not None:
        text += f", allowing for the host's {change.host - 1:+.0%}"
    return f"{text} ({change.remark})" if change.remark else text


def ties(runs: Sequence[tuple[str, ScenarioResult]], figure: str) -> list[list[str]]:
    """Groups of devices, of which no two can be told apart. Each such pair is in some group."""
    timed = {label: run for label, run in runs if _times(run, figure)}
    order = sorted(timed, key=lambda label: typical(_times(timed[label], figure)).value)

    def tied(one: str, other: str) -> bool:
        interval = _time_ratio(timed[one], timed[other], figure).interval
        return interval is None or interval.low <= 1 <= interval.high

    groups: list[list[str]] = []
    for pair in itertools.combinations(order, 2):
        if tied(*pair) and not any({*pair} <= {*group} for group in groups):
            group = list(pair)
            for label in order:
                if label not in group and all(tied(label, member) for member in group):
                    group.append(label)
            groups.append(sorted(group, key=order.index))
    return groups


def changes(before: DeviceResult, after: DeviceResult, *, same_host: bool) -> Iterator[Change]:
    for (name, figure), title in _FOLLOWED.items():
        old, new = before.scenario(name), after.scenario(name)
        if old is None or new is None or old.concurrency != new.concurrency:
            continue
        if old.figures.get(figure, 0) > 0 and new.figures.get(figure, 0) > 0:
            slowdown, host = _slowdown(old, new, figure, same_host)
            yield Change(
                figure=figure,
                title=title,
                before=old.figures[figure],
                after=new.figures[figure],
                slowdown=slowdown,
                host=host,
            )
    old, new = before.scenario("single"), after.scenario("single")
    if old and new and old.modelled and new.modelled:
        yield Change(
            figure="modelled",
            title="modelled time",
            before=old.modelled,
            after=new.modelled,
            slowdown=Estimate(new.modelled / old.modelled, 0.0),
            remark=_shares_text(before.device_share, after.device_share),
        )


def _shares_text(before: float | None, after: float | None) -> str:
    old, new = ("unknown" if share is None else percent(share) for share in (before, after))
    return f"{new} on device" + ("" if old == new else f", was {old}")


def same_host(one: Report, other: Report) -> bool:
    """Whether their yardsticks can be compared."""
    a, b = one.environment, other.environment
    return (a.system, a.cpu, a.threads) == (b.system, b.cpu, b.threads)


def other_work(one: Report, other: Report) -> str | None:
    """How `one` differs from `other` in what it ran. Older reports have no digests."""
    if one.model_digest and other.model_digest:
        if one.model_digest != other.model_digest:
            return f"another model ({one.model}, with other contents)"
    elif one.model != other.model:
        return f"another model ({one.model})"
    if (one.inputs, one.input_count) != (other.inputs, other.input_count):
        shapes = ", ".join(f"{x.name} {list(x.shape or ())}" for x in one.inputs)
        return f"other inputs ({one.input_count} of {shapes})"
    if one.inputs_digest and other.inputs_digest and one.inputs_digest != other.inputs_digest:
        return "other inputs (the same shapes, with other values)"
    if one.new_tokens != other.new_tokens:
        return f"answers of another length ({one.new_tokens} tokens)"
    return None


def _time_ratio(run: ScenarioResult, other: ScenarioResult, figure: str) -> Estimate:
    """How many times as long `run` takes as `other`, which took turns with it."""
    ours, theirs = _times(run, figure), _times(other, figure)
    if len(ours) == len(theirs):  # They shared their rounds, and so the state of the host.
        return typical([x / y for x, y in zip(ours, theirs, strict=True)])
    return typical(ours).over(typical(theirs))


def _slowdown(
    old: ScenarioResult, new: ScenarioResult, figure: str, same_host: bool
) -> tuple[Estimate, float | None]:
    if not (same_host and _has_yardstick(old, figure) and _has_yardstick(new, figure)):
        before, after = (
            typical(_times(run, figure) or [_time(run.figures[figure], figure)])
            for run in (old, new)
        )
        return after.over(before), None

    # A device that leaves the host idle does not slow down with it.
    share = max(min(old.host_load or 0, new.host_load or 0, 1), 0)
    power = YARDSTICK_POWER * share
    before, after = (
        typical([t / y**power for t, y in zip(_times(run, figure), _yardsticks(run), strict=True)])
        for run in (old, new)
    )
    host = typical(_yardsticks(new)).value / typical(_yardsticks(old)).value
    ratio = after.over(before)
    unrest = max(statistics.pstdev(map(math.log, _yardsticks(run))) for run in (old, new))
    doubt = share * math.hypot(YARDSTICK_DOUBT * math.log(host), UNREST_DOUBT * unrest)
    return Estimate(ratio.value, math.hypot(ratio.margin or 0, doubt)), host


def _has_yardstick(run: ScenarioResult, figure: str) -> bool:
    return len(_times(run, figure)) == len(_yardsticks(run)) == len(run.turns) > 0


def _yardsticks(run: ScenarioResult) -> list[float]:
    return [x.yardstick for x in run.turns if x.yardstick and x.yardstick > 0]


def _times(run: ScenarioResult, figure: str) -> list[float]:
    return [_time(x, figure) for turn in run.turns if (x := turn.figures.get(figure, 0)) > 0]


def _time(value: float, figure: str) -> float:
    return 1 / value if figure in RATES else value
