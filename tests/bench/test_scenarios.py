"""The load generators, against stand-in calls whose behaviour is known. No upper time is tested."""

import asyncio
import statistics
import threading
import time
from itertools import pairwise

import pytest

from calrt_async import DeviceError, Timing
from calrt_async.bench import scenarios

ANSWER = Timing(queue=1.0, transfer=2.0, compute=3.0, modelled=4.0)


async def finish(scenario):
    for _ in range(scenario.turns):
        await scenario.take_turn()
    return scenario.result()


def test_percentiles_are_nearest_ranks():
    found = scenarios.percentiles([float(n) for n in range(200, 0, -1)])
    assert (found.p50, found.p90, found.p99, found.max) == (100, 180, 198, 200)


def test_arrivals_are_seeded_and_exponential():
    times = scenarios._arrival_times(rate=1000, duration=10, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times == scenarios._arrival_times(rate=1000, duration=10, seed=1)
    assert statistics.mean(gaps) == pytest.approx(1e-3, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(1e-3, rel=0.05)


@pytest.mark.asyncio
async def test_closed_loop_keeps_its_callers_in_flight_and_counts_every_request():
    in_flight = most = calls = 0

    async def call():
        nonlocal in_flight, most, calls
        in_flight, calls = in_flight + 1, calls + 1
        most = max(most, in_flight)
        await asyncio.sleep(0)
        in_flight -= 1
        return ANSWER

    result = await finish(
        scenarios.ClosedLoop(call, "concurrent", concurrency=5, duration=0.01, wave=1e-4)
    )
    assert (most, result.concurrency, result.requests) == (5, 5, calls)
    assert calls >= scenarios.MIN_REQUESTS
    assert (result.queue, result.transfer, result.compute, result.modelled) == (1, 2, 3, 4)
    assert len(result.turns) == scenarios.MAX_TURNS
    assert sum(turn.requests for turn in result.turns) == calls


@pytest.mark.asyncio
async def test_a_stall_is_charged_to_every_arrival_that_it_delays():
    stalls = [0.2]

    async def call():
        if stalls:
            time.sleep(stalls.pop())
        return ANSWER

    # Every arrival is due within the stall's first half, and each is answered at once after it.
    result = await finish(scenarios.Poisson(call, rate=1000, duration=0.1, patience=60, seed=0))
    assert result.requests > 50
    assert result.latency.p50 >= 0.1
    assert result.loop_lag.max >= 0.19
    assert len(result.turns) == 1  # A new turn would have forgiven the backlog.


@pytest.mark.asyncio
async def test_every_arrival_is_sent_once_however_the_turns_fall():
    async def call():
        return ANSWER

    result = await finish(scenarios.Poisson(call, rate=500, duration=0.1, patience=60, seed=3))
    assert (result.requests, result.unfinished) == (len(scenarios._arrival_times(500, 0.1, 3)), 0)


@pytest.mark.asyncio
async def test_overload_is_counted_and_does_not_hang():
    calls = 0

    async def call():
        nonlocal calls
        calls += 1
        if calls > 3:
            await asyncio.Event().wait()
        return ANSWER

    result = await finish(scenarios.Poisson(call, rate=1e6, duration=1e-9, patience=0.5, seed=0))
    assert (result.requests, result.unfinished) == (3, scenarios.MIN_REQUESTS - 3)


@pytest.mark.asyncio
async def test_a_failure_comes_out_unwrapped_and_stops_the_clock():
    async def call():
        raise DeviceError("gone")

    with pytest.raises(DeviceError, match="gone"):
        await finish(scenarios.Poisson(call, rate=1, duration=600, patience=1, seed=0))
    assert not [thread for thread in threading.enumerate() if "arrivals" in thread.name]
