"""Benchmarking one model on several devices, which take turns."""

import asyncio
import contextlib
import itertools
import platform
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from time import perf_counter
from typing import Any

import attrs
import numpy as np
from llvmlite.binding import get_host_cpu_name

from calrt_async import Outputs, Runtime
from calrt_async._version import __version__
from calrt_async.bench import rates
from calrt_async.bench.contender import Contender, Entry, has_nan
from calrt_async.bench.deviation import deviation, worst
from calrt_async.bench.report import Environment, InputSummary, Report, ScenarioName, ScenarioResult
from calrt_async.bench.scenarios import Call, ClosedLoop, Poisson, Scenario
from calrt_async.bench.text import dtype_name, figure
from calrt_async.bench.turns import Key, Yardstick, take_turns
from calrt_async.bench.workload import (
    Feed,
    Prompting,
    Workload,
    batched,
    file_digest,
    values_digest,
)
from calrt_async.errors import CalrtError

WARM_UP_SHARE = 0.05
"""Of the duration."""
RELOAD_SHARE = 0.25
"""Of the duration: a device loads again while its loads have taken less than this."""
MAX_RELOADS = 4
DEFAULT_LOAD = 0.5
"""Of a device's own concurrent throughput: the Poisson rate when none is given."""
MAX_DEFAULT_RATE = 2000.0
"""Past this, the generator would measure itself."""
PATIENCE_REQUESTS = 20
"""Poisson arrivals get this many single-stream latencies, and the duration, to drain."""


@attrs.frozen(kw_only=True)
class Method:
    duration: float = 2.0
    concurrency: int = 8
    rate: float | None = None
    seed: int = 0
    sweep_concurrency: Sequence[int] = ()
    sweep_batch: Sequence[int] = ()
    rate_for_p99: float | None = None
    """The limit under which to search for the highest rate."""


@attrs.define
class Benchmark:
    """`runtime` gives the reference outputs, in float32.

    `on_stage` is told what comes next, and `on_round` how many of that stage's rounds are done.
    Neither is called while time is being taken.
    """

    runtime: Runtime
    workload: Workload | Prompting
    method: Method
    on_stage: Callable[[str], None] = lambda stage: None
    on_round: Callable[[str, int, int], None] = lambda stage, done, rounds: None
    reference_outputs: list[Outputs] = attrs.field(factory=list, init=False)
    _contenders: list[Contender] = attrs.field(factory=list, init=False)
    _yardstick: Yardstick = attrs.field(init=False)

    async def run(
        self,
        entries: Sequence[Entry],
        *,
        reference: str | None = None,
        settings: Mapping[str, dict[str, Any]] | None = None,
    ) -> Report:
        """Measure each entry. `settings` are those that all the runtimes were made with.

        A `reference` that is named must be able to run the model. Otherwise it is the default
        device or, if that cannot, the first that can.
        """
        await self._take_reference(reference)
        self._contenders = [Contender(entry, self.workload) for entry in entries]
        async with contextlib.AsyncExitStack() as stack:
            self._yardstick = Yardstick(self.runtime.threads)
            stack.callback(self._yardstick.close)
            for contender in self._contenders:
                stack.push_async_callback(contender.unload)
            await self._load()
            await self._run_scenarios()
            await self._sweep()
            if self.method.rate_for_p99 is not None:
                await self._search_rates(self.method.rate_for_p99)
        return self._report(dict(settings or {}))

    @property
    def _running(self) -> list[Contender]:
        return [x for x in self._contenders if x.result.failure is None]

    async def _take_reference(self, reference: str | None) -> None:
        if isinstance(job := self.workload, Prompting):
            return
        self.on_stage("reference outputs")
        try:
            model = await self.runtime.load(job.path, name=job.name, device=reference)
            try:
                self.reference_outputs = [await model.infer(feed) for feed in job.feeds]
            finally:
                await model.unload(cancel=True)
        except CalrtError:
            if reference is not None:
                raise

    async def _load(self) -> None:
        async def reload(contender: Contender) -> None:
            times = contender.load_times
            if sum(times[1:]) + times[-1] < RELOAD_SHARE * self.method.duration:
                await contender.load()

        async def load(contender: Contender) -> None:
            self.on_stage(f"{contender.result.label}: loading")
            await contender.load()
            await self._take_error(contender)

        for step in (load, *[reload] * MAX_RELOADS, Contender.settle_in):
            for contender in self._running:
                try:
                    await step(contender)
                except CalrtError as error:
                    contender.note(failure=str(error))
                    await contender.unload()

    async def _take_error(self, contender: Contender) -> None:
        if isinstance(job := self.workload, Prompting):
            return
        answers = [await contender.model.infer(feed) for feed in job.feeds]
        self.reference_outputs = self.reference_outputs or answers
        errors = [
            worst(deviation(got[y], expected[y]) for y in got)
            for got, expected in zip(answers, self.reference_outputs, strict=True)
        ]
        error = worst(errors)
        where = list(job.input_set)[errors.index(error)] if job.input_set else None
        contender.note(
            error=error, worst_input=where if error.severity else None, has_nan=has_nan(answers)
        )

    async def _run_scenarios(self) -> None:
        callers = self.method.concurrency
        plans: dict[str, Callable[[Contender], Awaitable[Scenario]]] = {
            "single stream": lambda x: self._closed_loop(x, "single", 1),
            f"{callers} callers": lambda x: self._closed_loop(x, "concurrent", callers),
        }
        if isinstance(self.workload, Workload) or self.method.rate:
            plans["Poisson arrivals"] = lambda x: self._poisson(x, self.method.rate)
        for stage, plan in plans.items():
            for contender, run in await self._measure(stage, self._running, plan):
                if isinstance(run, CalrtError):
                    contender.note(failure=str(run))
                else:
                    contender.note(scenarios=(*contender.result.scenarios, run))

    async def _sweep(self) -> None:
        """All points take turns with each other, or the host's drift would bend the curves."""
        method, job = self.method, self.workload
        if not self._running or not (method.sweep_concurrency or method.sweep_batch):
            return
        batches: dict[int | None, list[Feed] | None] = {None: None}
        if method.sweep_batch and isinstance(job, Workload):
            declared = self._running[0].model.inputs
            batches = {n: [batched(x, declared, n) for x in job.feeds] for n in method.sweep_batch}

        def plan(point: tuple[Contender, int | None, int]) -> Awaitable[Scenario]:
            contender, batch, callers = point
            return self._closed_loop(contender, "concurrent", callers, batches[batch])

        points = list(itertools.product(self._running, batches, method.sweep_concurrency or [1]))
        for (contender, batch, callers), run in await self._measure("sweep", points, plan):
            if isinstance(run, CalrtError):
                where = f"{callers} at a time" + (f", batch of {batch}" if batch else "")
                contender.note(gaps=(*contender.result.gaps, f"{where}: {run}"))
            else:
                contender.note(sweep=(*contender.result.sweep, attrs.evolve(run, batch=batch)))

    async def _search_rates(self, limit: float) -> None:
        trials: dict[Contender, list[ScenarioResult]] = {x: [] for x in self._running}

        def rate_of(contender: Contender) -> float:
            runs = (*contender.result.scenarios, *contender.result.sweep)
            capacity = max(run.throughput for run in runs if run.concurrency and not run.batch)
            return rates.next_rate(trials[contender], limit, capacity)

        # No rate can help a device that misses the limit on most requests when it is alone.
        hopeful = [x for x in trials if x.result.scenarios[0].latency.p50 <= limit]
        for number in range(1, rates.TRIALS + 1):
            if not hopeful:
                break
            stage = f"highest rate, trial {number} of {rates.TRIALS}"
            runs = await self._measure(stage, hopeful, lambda x: self._poisson(x, rate_of(x)))
            for contender, run in runs:
                if isinstance(run, CalrtError):
                    gap = f"{figure(rate_of(contender))} arrivals a second: {run}"
                    contender.note(gaps=(*contender.result.gaps, gap))
                    hopeful.remove(contender)
                else:
                    trials[contender].append(run)
        for contender, tried in trials.items():
            contender.note(highest_rate=rates.conclude(tried, limit))

    async def _measure(
        self, stage: str, keys: Sequence[Key], plan: Callable[[Key], Awaitable[Scenario]]
    ) -> list[tuple[Key, ScenarioResult | CalrtError]]:
        self.on_stage(stage)
        outcomes: dict[Key, ScenarioResult | CalrtError] = {}
        scenarios = {}
        for key in keys:
            try:
                scenarios[key] = await plan(key)
            except CalrtError as error:
                outcomes[key] = error
        outcomes |= await take_turns(scenarios, self._yardstick, partial(self.on_round, stage))
        for key in scenarios.keys() - outcomes.keys():
            try:
                outcomes[key] = scenarios[key].result()
            except CalrtError as error:
                outcomes[key] = error
        return [(key, outcomes[key]) for key in keys]

    async def _closed_loop(
        self,
        contender: Contender,
        name: ScenarioName,
        callers: int,
        feeds: Sequence[Feed] | None = None,
    ) -> Scenario:
        call = contender.call(feeds)
        threads = contender.entry.runtime.threads
        return ClosedLoop(
            call,
            name,
            concurrency=callers,
            duration=self.method.duration,
            wave=callers * await self._warm_up(call, min(callers, 2 * threads)),
            modelled_clock=contender.modelled_clock,
        )

    async def _poisson(self, contender: Contender, rate: float | None) -> Scenario:
        single, concurrent, *_ = contender.result.scenarios
        duration = self.method.duration
        return Poisson(
            contender.call(),
            rate=rate or min(DEFAULT_LOAD * concurrent.throughput, MAX_DEFAULT_RATE),
            duration=duration,
            patience=max(duration, 1) + PATIENCE_REQUESTS * single.latency.p50,
            seed=self.method.seed,
        )

    async def _warm_up(self, call: Call, callers: int) -> float:
        """Let each worker touch its arena, which is slow the first time. Time a request."""
        until = perf_counter() + WARM_UP_SHARE * self.method.duration
        waves = []
        while True:
            start = perf_counter()
            await asyncio.gather(*(call() for _ in range(callers)))
            waves.append(perf_counter() - start)
            if perf_counter() >= until:
                return min(waves) / callers

    def _report(self, settings: dict[str, dict[str, Any]]) -> Report:
        return Report(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            environment=_environment(self.runtime),
            settings=settings,
            duration=self.method.duration,
            reference=self.reference_outputs[0].device if self.reference_outputs else None,
            results=tuple(x.result for x in self._contenders),
            named_host_nodes=tuple(self._contenders[0].entry.host_nodes),
            **_identity(self.workload),
        )


def _identity(job: Workload | Prompting) -> dict[str, Any]:
    """The fields of a report that say what was run."""
    if isinstance(job, Prompting):
        return {
            "model": job.title,
            "model_digest": file_digest(job.path),
            "inputs": (InputSummary(name="prompt", dtype="tokens", shape=(job.prompt_tokens,)),),
            "new_tokens": job.new_tokens,
        }
    return {
        "model": job.title,
        "model_digest": file_digest(job.path, job.name),
        "inputs": tuple(_summarise(name, x) for name, x in job.feed.items()),
        "input_count": len(job.feeds),
        "inputs_digest": values_digest(job.feeds),
    }


def _summarise(name: str, value: Any) -> InputSummary:
    if isinstance(value, np.ndarray):
        return InputSummary(name=name, dtype=dtype_name(value.dtype), shape=value.shape)
    return InputSummary(name=name, dtype=None, shape=None)


def _environment(runtime: Runtime) -> Environment:
    return Environment(
        calrt_version=__version__,
        python=platform.python_version(),
        system=platform.system(),
        cpu=f"{platform.machine()} {get_host_cpu_name()}",
        threads=runtime.threads,
    )
