"""Patterns of load, measured a turn at a time: closed loops of callers, and Poisson arrivals."""

import asyncio
import contextlib
import math
import random
import statistics
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from time import perf_counter, process_time
from typing import NamedTuple

import attrs
import numpy as np

from calrt_async import Timing
from calrt_async.bench.intervals import around
from calrt_async.bench.report import Percentiles, ScenarioName, ScenarioResult, Turn
from calrt_async.errors import DeviceError

MIN_REQUESTS = 10
"""A slow model runs past the duration until it has this many."""
MAX_REQUESTS = 100_000
"""A scenario ends early at this many, which bounds its memory."""
MIN_TURNS = 3
MAX_TURNS = 20
WAVES = 4
"""A turn should hold this many requests from each caller, since its first meet an empty queue."""
LAG_TICK = 0.002


class Tokens(NamedTuple):
    """What a generator's answer shows, in the place of a request's `Timing`."""

    first: float
    rate: float


Call = Callable[[], Awaitable[Timing | Tokens]]


def percentiles(samples: Sequence[float]) -> Percentiles:
    """By nearest rank, so that each is a time that really occurred."""
    ranked = np.percentile(samples, [50, 90, 99, 100], method="inverted_cdf").tolist()
    return Percentiles(p50=ranked[0], p90=ranked[1], p99=ranked[2], max=ranked[3])


class Scenario:
    """One pattern of load on one device. `take_turn` is to be called `turns` times."""

    turns: int

    def __init__(self, call: Call) -> None:
        self._call = call
        self._records: list[_Record] = []

    async def take_turn(self) -> None:
        raise NotImplementedError

    def result(self) -> ScenarioResult:
        raise NotImplementedError

    def note_yardstick(self, seconds: float) -> None:
        """What it took around the turn that has just ended."""
        if self._records and self._records[-1].yardstick is None:
            self._records[-1].yardstick = seconds

    def _summary(self, name: ScenarioName) -> ScenarioResult:
        records = [record for record in self._records if record.samples["latency"]]
        whole = _Record.joined(records).result(name)
        turns = tuple(
            Turn(requests=run.requests, figures=run.figures, yardstick=record.yardstick)
            for record in records
            for run in [record.result(name)]
        )
        intervals = {
            figure: interval
            for figure, value in whole.figures.items()
            if (interval := around(value, [turn.figures[figure] for turn in turns]).interval)
        }
        return attrs.evolve(whole, turns=turns, intervals=intervals)


class ClosedLoop(Scenario):
    """Each caller sends its next request when the last has been answered.

    `wave` is about how long it takes to answer every caller once. `modelled_clock` reads the time
    that a simulator has been busy.
    """

    def __init__(
        self,
        call: Call,
        name: ScenarioName,
        *,
        concurrency: int,
        duration: float,
        wave: float,
        modelled_clock: Callable[[], float | None] = lambda: None,
    ) -> None:
        super().__init__(call)
        self._name, self._concurrency, self._time_left = name, concurrency, duration
        self._requests = 0
        self._modelled_clock, self._modelled_busy = modelled_clock, 0.0
        waves = 1 if concurrency == 1 else WAVES
        self.turns = _turn_count(duration / (waves * wave))

    async def take_turn(self) -> None:
        turns_left = self.turns - len(self._records)
        share = self._time_left / turns_left
        least = max(math.ceil((MIN_REQUESTS - self._requests) / turns_left), self._concurrency)
        most = max((MAX_REQUESTS - self._requests) // turns_left, least)
        busy_before = self._modelled_clock()
        self._records.append(record := _Record())
        sent = 0

        async def caller() -> None:
            nonlocal sent
            while sent < least or (sent < most and perf_counter() < record.start + share):
                sent += 1
                await record.request(self._call, since=perf_counter())

        async with record.running() as tasks:
            for _ in range(self._concurrency):
                tasks.create_task(caller())
        self._requests += sent
        self._time_left -= record.seconds
        if busy_before is not None:
            self._modelled_busy += (self._modelled_clock() or busy_before) - busy_before

    def result(self) -> ScenarioResult:
        run = attrs.evolve(self._summary(self._name), concurrency=self._concurrency)
        if not run.modelled:
            return run
        # Without a clock, nothing says that requests overlap. With one, only the callers' can.
        if self._modelled_busy <= 0:
            return attrs.evolve(run, modelled_throughput=1 / run.modelled)
        rate = min(run.requests / self._modelled_busy, self._concurrency / run.modelled)
        return attrs.evolve(run, modelled_throughput=rate)


class Poisson(Scenario):
    """Requests arrive at random, whether or not earlier ones have been answered.

    Latency counts from the scheduled arrival, so a stall shows in every request that it delays.
    A turn ends only before an arrival that would find the device idle, so no backlog is forgiven.
    Requests still open `patience` seconds after the last arrival are cancelled.
    """

    def __init__(
        self, call: Call, *, rate: float, duration: float, patience: float, seed: int
    ) -> None:
        super().__init__(call)
        self._rate, self._patience = rate, patience
        self._arrivals = _arrival_times(rate, duration, seed)
        self._sent = 0
        self.turns = _turn_count(len(self._arrivals) / WAVES)

    async def take_turn(self) -> None:
        arrivals = self._arrivals[self._sent :]
        if not arrivals:
            return
        share = math.ceil(len(arrivals) / (self.turns - len(self._records)))
        self._records.append(record := _Record())
        sent = 0
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(arrivals[-1] - arrivals[0] + self._patience),
                record.running() as tasks,
                contextlib.aclosing(_paced(arrivals, record.start - arrivals[0])) as schedule,
            ):
                async for arrival in schedule:
                    if sent >= share and record.was_idle(arrival, sent):
                        record.end = arrival
                        break
                    sent += 1
                    tasks.create_task(record.request(self._call, since=arrival))
            self._sent += sent
            return
        self._sent = len(self._arrivals)

    def result(self) -> ScenarioResult:
        if not any(record.samples["latency"] for record in self._records):
            raise DeviceError(f"none of {self._sent} Poisson arrivals was answered in time")
        run = self._summary("poisson")
        return attrs.evolve(run, offered_rate=self._rate, unfinished=self._sent - run.requests)


def _turn_count(room: float) -> int:
    return int(min(max(room, MIN_TURNS), MAX_TURNS))


def _arrival_times(rate: float, duration: float, seed: int) -> list[float]:
    generator = random.Random(seed)
    times = [0.0]
    while len(times) < MAX_REQUESTS:
        following = times[-1] + generator.expovariate(rate)
        if following > duration and len(times) >= MIN_REQUESTS:
            break
        times.append(following)
    return times


async def _paced(times: Sequence[float], origin: float) -> AsyncGenerator[float]:
    """Yield each time, counted from `origin` on `perf_counter`, when it has come.

    A thread keeps the time and wakes the loop, as a socket would. The loop's own timers are up to
    a millisecond late, which would be charged to the device.
    """
    loop = asyncio.get_running_loop()
    due: asyncio.Queue[float] = asyncio.Queue()
    stopped = threading.Event()

    def keep_time() -> None:
        for moment in (origin + x for x in times):
            if stopped.wait(max(moment - perf_counter(), 0)):
                return
            loop.call_soon_threadsafe(due.put_nowait, moment)

    clock = threading.Thread(target=keep_time, name="calrt-bench-arrivals", daemon=True)
    clock.start()
    try:
        for _ in times:
            yield await due.get()
    finally:
        stopped.set()
        clock.join()


class _Record:
    """What was observed in one turn."""

    def __init__(self) -> None:
        self.start = self.end = perf_counter()
        self.yardstick: float | None = None
        self._cpu_seconds = 0.0
        # Plain floats, which give the garbage collector no reason to pause the loop.
        self.samples: dict[str, list[float]] = defaultdict(list)

    @classmethod
    def joined(cls, records: Sequence["_Record"]) -> "_Record":
        whole = cls()
        whole.start, whole.end = 0.0, sum(record.seconds for record in records)
        for record in records:
            whole._cpu_seconds += record._cpu_seconds
            for name, values in record.samples.items():
                whole.samples[name] += values
        return whole

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def was_idle(self, moment: float, sent: int) -> bool:
        return len(self.samples["latency"]) == sent and self.end <= moment

    async def request(self, call: Call, *, since: float) -> None:
        answer = await call()
        self.end = perf_counter()
        samples = self.samples
        samples["latency"].append(self.end - since)
        if isinstance(answer, Tokens):
            samples["first_token"].append(answer.first)
            samples["token_rate"].append(answer.rate)
            return
        samples["queue"].append(answer.queue)
        samples["transfer"].append(answer.transfer)
        samples["compute"].append(answer.compute)
        if answer.modelled is not None:
            samples["modelled"].append(answer.modelled)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.TaskGroup]:
        """Watch the event loop until the group's tasks end. The first failure ends them all."""
        loop = asyncio.get_running_loop()
        lags, cpu_start = self.samples["lag"], process_time()
        timer: asyncio.TimerHandle

        def tick(due: float) -> None:
            nonlocal timer
            lags.append(max(loop.time() - due, 0))
            following = loop.time() + LAG_TICK
            timer = loop.call_at(following, tick, following)

        timer = loop.call_at(loop.time(), tick, loop.time())
        try:
            async with asyncio.TaskGroup() as tasks:
                yield tasks
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            timer.cancel()
            self._cpu_seconds = process_time() - cpu_start
            # A loop that was blocked to the very end has not run its last tick.
            lags.append(max(loop.time() - timer.when(), 0))

    def result(self, name: ScenarioName) -> ScenarioResult:
        samples = self.samples
        requests = len(samples["latency"])
        return ScenarioResult(
            name=name,
            requests=requests,
            throughput=requests / self.seconds,
            latency=percentiles(samples["latency"]),
            queue=sum(samples["queue"]) / requests,
            transfer=sum(samples["transfer"]) / requests,
            compute=sum(samples["compute"]) / requests,
            modelled=statistics.fmean(x) if (x := samples["modelled"]) else None,
            loop_lag=percentiles(samples["lag"]),
            first_token=statistics.median(x) if (x := samples["first_token"]) else None,
            token_rate=statistics.median(x) if (x := samples["token_rate"]) else None,
            host_load=self._cpu_seconds / self.seconds,
        )
