"""One row of a benchmark: a device with its settings, and the model that is loaded on it."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import attrs
import numpy as np

from calrt_async import Generator, Model, Outputs, Runtime, Timing
from calrt_async.bench.host_memory import Growth
from calrt_async.bench.intervals import typical
from calrt_async.bench.report import DeviceResult, Loading
from calrt_async.bench.scenarios import Call, Tokens
from calrt_async.bench.workload import Feed, Prompting, Workload
from calrt_async.core.arguments import Precision
from calrt_async.devices.placement import HOST, share_of_request
from calrt_async.errors import CalrtError

_PROMPT_IDS = range(32)  # which any vocabulary has


@attrs.frozen
class Entry:
    """What is to be measured: a device or a pool of a runtime, and how to load on it."""

    runtime: Runtime
    device: str
    variant: str = ""
    precision: Precision = "float32"
    max_batch: int | None = None
    host_nodes: Sequence[str] = ()


class Contender:
    def __init__(self, entry: Entry, workload: Workload | Prompting) -> None:
        self.entry, self._workload = entry, workload
        self._loaded: Model | Generator | None = None
        self._prompts = random.Random(0)
        self.load_times: list[float] = []
        self._members = [
            x for x in entry.runtime.devices() if entry.device in (x.name, x.name.split(":")[0])
        ]
        precision: str = self._members[0].precision
        if precision == "float32" != entry.precision:
            precision = f"{entry.precision} allowed"
        self.result = DeviceResult(
            device=entry.device,
            variant=entry.variant,
            simulated=self._members[0].simulated,
            precision=precision,
        )

    def note(self, **fields: Any) -> None:
        self.result = attrs.evolve(self.result, **fields)

    async def load(self) -> None:
        """Load afresh, and note the time."""
        await self.unload()
        entry, job = self.entry, self._workload
        start = perf_counter()
        if isinstance(job, Prompting):
            self._loaded = await entry.runtime.load_generator(
                job.folder, file=job.file, device=entry.device, precision=entry.precision
            )
        else:
            self._loaded = await entry.runtime.load(
                job.path,
                name=job.name,
                device=entry.device,
                precision=entry.precision,
                max_batch=entry.max_batch,
                host_nodes=entry.host_nodes,
            )
        self.load_times.append(perf_counter() - start)

    async def unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            await (loaded.unload(cancel=True) if isinstance(loaded, Model) else loaded.unload())

    async def settle_in(self) -> None:
        """Load for the last time, run each input, and note what all that took."""
        await self.unload()
        await asyncio.sleep(0)  # The loop still holds on to what it has just resumed us with.
        growth = Growth()
        await self.load()
        call = self.call()
        for _ in self._workload.feeds if isinstance(self._workload, Workload) else [None]:
            await call()
        seconds = typical(self.load_times[1:])  # The first may have compiled kernels.
        self.note(
            loading=Loading(
                seconds=seconds.value,
                interval=seconds.interval,
                host_bytes=growth.bytes(),
                device_bytes=self._device_bytes(),
            ),
            host_nodes=sum(node.device == HOST for node in self.model.placement),
            device_share=self._device_share(),
        )

    @property
    def model(self) -> Model:
        assert self._loaded is not None
        return self._loaded if isinstance(self._loaded, Model) else self._loaded._model

    def call(self, feeds: Sequence[Feed] | None = None) -> Call:
        """Makes one request each time, with the next of `feeds` or of the workload's own."""
        if isinstance(self._workload, Prompting):
            return self._generate
        model, inputs = self.model, itertools.cycle(feeds or self._workload.feeds)

        async def infer() -> Timing:
            return (await model.infer(next(inputs))).timing

        return infer

    def modelled_clock(self) -> float | None:
        """The mean of its simulators' clocks, had all requests so far been queued at once."""
        try:
            devices = [self.entry.runtime.device(x.name) for x in self._members]
            return sum(x.simulator.stats().modelled_pipelined_time for x in devices) / len(devices)
        except (CalrtError, AttributeError):  # Another plugin's simulator need not keep one.
            return None

    async def _generate(self) -> Tokens:
        job, generator = self._workload, self._loaded
        assert isinstance(job, Prompting) and isinstance(generator, Generator)
        # A new prompt each time, or the cache of the last one would answer it.
        prompt = self._prompts.choices(_PROMPT_IDS, k=job.prompt_tokens)
        start = perf_counter()
        stream = generator.stream(prompt, max_tokens=job.new_tokens, ignore_eos=True)
        async with contextlib.aclosing(stream):
            times = [perf_counter() async for _ in stream]
        return Tokens(times[0] - start, (len(times) - 1) / max(times[-1] - times[0], 1e-9))

    def _device_share(self) -> float | None:
        placement = self.model.placement
        if isinstance(self._workload, Prompting):
            return None if any(node.device == HOST for node in placement) else 1.0
        shares = [share_of_request(placement, feed) for feed in self._workload.feeds]
        return None if None in shares else min(x for x in shares if x is not None)

    def _device_bytes(self) -> int | None:
        try:
            peaks = [self.entry.runtime.device(x.name).memory().peak for x in self._members]
        except CalrtError:
            return None
        return max(peaks) or None


def has_nan(value: Any) -> bool:
    if isinstance(value, Outputs | dict):
        return has_nan(list(value.values()))
    if isinstance(value, list):
        return any(map(has_nan, value))
    return bool(np.any(value != value))
