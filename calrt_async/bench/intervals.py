"""Confidence intervals, with turns as the samples.

Requests that follow each other meet the same state of the host, so a thousand of them say little
more than one. All is worked out on logarithms, since noise scales a time and does not add to it.
"""

import math
import statistics
from collections.abc import Sequence

import attrs

from calrt_async.bench.report import Interval

# Student's t for 95% on both sides, from one degree of freedom up. The standard library lacks it.
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_NORMAL = statistics.NormalDist().inv_cdf(0.975)
_WIDEST = 20.0
"""Of a margin. Past this it says nothing, and could overflow."""


@attrs.frozen
class Estimate:
    value: float
    margin: float | None = None
    """Half the width of the interval of its logarithm. None if that is unknown."""

    @property
    def interval(self) -> Interval | None:
        if self.margin is None:
            return None
        factor = math.exp(min(self.margin, _WIDEST))
        return Interval(self.value / factor, self.value * factor)

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio of two independent estimates. An unknown margin adds nothing."""
        margins = [x.margin for x in (self, other) if x.margin is not None]
        return Estimate(self.value / other.value, math.hypot(*margins) if margins else None)


def student(degrees: int) -> float:
    if degrees <= len(_STUDENT):
        return _STUDENT[degrees - 1]
    z = _NORMAL  # Fisher's series, which is within 0.001 from here on
    return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)


def around(value: float, turns: Sequence[float]) -> Estimate:
    """A figure of all requests, with a margin from how far each turn's own figure lies from it.

    Short turns have a lower p99 than all requests together, which only widens the interval.
    """
    if len(turns) < 2 or min(value, *turns) <= 0:
        return Estimate(value)
    squares = sum((math.log(x) - math.log(value)) ** 2 for x in turns)
    degrees = len(turns) - 1
    return Estimate(value, student(degrees) * math.sqrt(squares / degrees / len(turns)))


def typical(turns: Sequence[float]) -> Estimate:
    """The mean without the lowest and highest fifth, with Tukey and McLaughlin's interval."""
    logs = sorted(map(math.log, turns))
    cut = len(logs) // 5
    kept = logs[cut : len(logs) - cut]
    value = math.exp(statistics.fmean(kept))
    if len(kept) < 2:
        return Estimate(value)
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    return Estimate(value, student(len(kept) - 1) * spread * math.sqrt(len(logs)) / len(kept))
