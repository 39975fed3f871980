"""Benchmarking one model on several devices, one after another."""

import asyncio
import contextlib
import platform
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from time import perf_counter
from typing import Any

import attrs
import numpy as np
from llvmlite.binding import get_host_cpu_name

from calrt_async import Model, Outputs, Runtime
from calrt_async._version import __version__
from calrt_async.bench import scenarios
from calrt_async.bench.deviation import deviation, worst
from calrt_async.bench.report import (
    DeviceResult,
    Environment,
    InputSummary,
    Report,
    ScenarioResult,
)
from calrt_async.bench.text import dtype_name
from calrt_async.bench.workload import Workload
from calrt_async.core.arguments import Precision
from calrt_async.devices.placement import HOST
from calrt_async.errors import CalrtError

WARM_UP_SHARE = 0.1
"""Of the duration."""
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
    precision: Precision = "float32"
    """Of the measured loads. The reference runs in float32."""


@attrs.define
class Benchmark:
    """`on_stage` is told what comes next. It is never called while time is being taken."""

    runtime: Runtime
    workload: Workload
    method: Method
    on_stage: Callable[[str], None] = lambda stage: None
    reference_outputs: Outputs | None = attrs.field(default=None, init=False)

    async def run(
        self,
        devices: Sequence[str],
        *,
        reference: str | None = None,
        settings: Mapping[str, dict[str, Any]] | None = None,
    ) -> Report:
        """Measure each device or pool. `settings` are those that the runtime was made with.

        A `reference` that is named must be able to run the model. Otherwise it is the default
        device or, if that cannot, the first that can.
        """
        self.on_stage("reference outputs")
        try:
            async with self._loaded(reference, "float32") as model:
                self.reference_outputs = await model.infer(self.workload.feed)
        except CalrtError:
            if reference is not None:
                raise
        results = [await self._measure(device) for device in devices]
        return Report(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=self.workload.title,
            inputs=tuple(_summarise(name, x) for name, x in self.workload.feed.items()),
            environment=_environment(self.runtime),
            settings=dict(settings or {}),
            duration=self.method.duration,
            reference=None if self.reference_outputs is None else self.reference_outputs.device,
            results=tuple(results),
        )

    async def _measure(self, device: str) -> DeviceResult:
        info = next(x for x in self.runtime.devices() if device in (x.name, x.name.split(":")[0]))
        precision: str = info.precision
        if precision == "float32" != self.method.precision:
            precision = f"{self.method.precision} allowed"
        result = DeviceResult(device=device, simulated=info.simulated, precision=precision)
        self.on_stage(f"{device}: loading")
        try:
            async with self._loaded(device, self.method.precision) as model:
                outputs = await model.infer(self.workload.feed)
                if self.reference_outputs is None:
                    self.reference_outputs = outputs
                result = attrs.evolve(
                    result,
                    host_nodes=sum(node.device == HOST for node in model.placement),
                    error=worst(deviation(outputs[y], self.reference_outputs[y]) for y in outputs),
                )
                async for scenario in self._scenarios(device, model):
                    result = attrs.evolve(result, scenarios=(*result.scenarios, scenario))
        except CalrtError as error:
            return attrs.evolve(result, failure=str(error))
        return result

    async def _scenarios(self, device: str, model: Model) -> AsyncIterator[ScenarioResult]:
        call = partial(model.infer, self.workload.feed)
        duration, concurrency = self.method.duration, self.method.concurrency

        self.on_stage(f"{device}: single stream")
        await self._warm_up(call, callers=1)
        single = await scenarios.closed_loop(call, "single", concurrency=1, duration=duration)
        yield single

        self.on_stage(f"{device}: {concurrency} callers")
        await self._warm_up(call, callers=concurrency)
        concurrent = await scenarios.closed_loop(
            call, "concurrent", concurrency=concurrency, duration=duration
        )
        yield concurrent

        self.on_stage(f"{device}: Poisson arrivals")
        yield await scenarios.poisson(
            call,
            rate=self.method.rate or min(DEFAULT_LOAD * concurrent.throughput, MAX_DEFAULT_RATE),
            duration=duration,
            patience=max(duration, 1) + PATIENCE_REQUESTS * single.latency.p50,
            seed=self.method.seed,
        )

    async def _warm_up(self, call: scenarios.Call, *, callers: int) -> None:
        """Let each worker touch its arena, which is slow the first time."""
        until = perf_counter() + WARM_UP_SHARE * self.method.duration
        while True:
            await asyncio.gather(*(call() for _ in range(min(callers, 2 * self.runtime.threads))))
            if perf_counter() >= until:
                return

    @contextlib.asynccontextmanager
    async def _loaded(self, device: str | None, precision: Precision) -> AsyncIterator[Model]:
        model = await self.runtime.load(
            self.workload.path, name=self.workload.name, device=device, precision=precision
        )
        try:
            yield model
        finally:
            await model.unload(cancel=True)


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
