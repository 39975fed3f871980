"""The runtime: the entry to devices and models."""

from __future__ import annotations

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, Unpack

from calrt_async.api.device import Device
from calrt_async.api.load_arguments import EmbedderArguments, GeneratorArguments, LoadArguments
from calrt_async.core.arguments import Precision, finite_number, precision_of, whole_number
from calrt_async.core.atomic_files import atomic_writer
from calrt_async.core.collector import collecting_seldom
from calrt_async.core.cpu_budget import available_cpus
from calrt_async.devices.manager import DeviceManager
from calrt_async.errors import InputError
from calrt_async.scheduler.batching import Batching
from calrt_async.scheduler.future import Future, result_or_cancel
from calrt_async.scheduler.queues import QueueOptions
from calrt_async.scheduler.supervisor import PATIENCE, Supervisor, when_dropped
from calrt_async.scheduler.tracing import Trace

if TYPE_CHECKING:
    from calrt_async.api.embedder import Embedder
    from calrt_async.api.generator import Generator
    from calrt_async.api.model import Model
    from calrt_async.backend.types import DeviceInfo
    from calrt_async.devices.catalog import DeviceChoice
    from calrt_async.devices.plugins import PluginProblem
    from calrt_async.ops.base import Operator
    from calrt_async.ops.registry import OperatorInfo
    from calrt_async.scheduler.stats import Stats

log = logging.getLogger("calrt_async.runtime")

MAX_THREADS = 1024


def thread_budget(threads: int | None) -> int:
    if threads is None:
        return min(available_cpus(), MAX_THREADS)
    return whole_number("threads", threads, most=MAX_THREADS)


class Runtime:
    """Owns the threads, devices and models. Any thread and any event loop may use it.

    Leaving its `with` or `async with` block finishes the accepted requests; leaving on an
    exception cancels them. Later calls raise `ClosedError`.

    Args:
        threads: The one budget for all models. By default, the CPUs that the process may use.
        options: Each backend's settings, under its name.
        plugins: Modules or objects with hooks, in addition to the installed plugins.
        operators: Custom operator classes.
        entry_points: Whether to use the installed plugins.
    """

    def __init__(
        self,
        *,
        threads: int | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        plugins: Iterable[object] = (),
        operators: Iterable[type[Operator]] = (),
        entry_points: bool = True,
    ) -> None:
        self._threads = thread_budget(threads)
        if not isinstance(options, Mapping | None):
            raise InputError(f"options must map backend names to settings, not be {options!r}")
        self._manager = DeviceManager(
            threads=self._threads,
            options=options or {},
            plugins=plugins,
            operators=operators,
            entry_points=entry_points,
        )
        if options:
            self._manager.catalog()  # Bad settings should fail here, and not at the first load.
        self._supervisor = Supervisor(self._threads, self._manager)
        self._devices: weakref.WeakValueDictionary[object, Device] = weakref.WeakValueDictionary()
        self._configured: set[Device] = set()
        """Devices that hold models, and so have to last as long as the runtime."""
        self._generators: set[weakref.ref[Generator]] = set()
        when_dropped(self, self._supervisor.close)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def closed(self) -> bool:
        return self._supervisor.closed is not None

    def devices(self) -> list[DeviceInfo]:
        """Every backend's devices, without opening them. The default one comes first."""
        self._supervisor.check_open()
        return list(self._manager.catalog().devices)

    def plugin_problems(self) -> list[PluginProblem]:
        """The plugins that were left out, each with the reason."""
        self._supervisor.check_open()
        return list(self._manager.catalog().plugins.problems)

    def operators(self) -> tuple[OperatorInfo, ...]:
        """The operators that models may use, built-in and custom."""
        self._supervisor.check_open()
        return self._manager.operators().describe()

    def device(
        self, name: str | None = None, *, type: str | None = None, path: str | None = None
    ) -> Device:
        """Open the first device of this name or backend, type and path; else the default one."""
        self._supervisor.check_open()
        device = self._manager.open(self._manager.catalog().find(name, type, path))
        return self._devices.setdefault(
            device, Device(device, self._supervisor, self._load, self._configured)
        )

    async def load(self, source: Any, **options: Unpack[LoadArguments]) -> Model:
        """Read and compile a model, off the event loop, and put it on its devices.

        Args:
            source: A path or an `hf://` address (ONNX or calbin), bytes, an `onnx.ModelProto` or
                a `Calbin`.
            name: Which model of a calbin.
            device: A backend (all its devices, as a pool), one device, or a list of either.
            queue_size: How many requests may wait; 1,024 by default.
            max_batch: Merge concurrent requests into batches of up to this many rows. Raises
                `UnsupportedError`, with the reason, if that could change an answer.
            max_wait: The seconds that a request waits for a batch to fill; 0.002 by default.
            grace_period: The seconds for which requests wait for a lost device to return, if the
                model has no other; 0.5 by default.
            strict: Refuse a model of which some nodes would fall back to the host.
            host_nodes: Nodes to run on the host in float32, even if `strict`, by name or by a
                pattern such as "/head/*". One that matches no node raises `InputError`.
            disable: Compiler optimisations to leave out.
            expose: Intermediate tensors to return as further outputs, or True for all.
            precision: "bfloat16" allows products with constant weights in that type, where the
                device is faster so. Sums stay float32, which is the default throughout.
        """
        return await self._supervisor.start_load(partial(self._load, source, **options))

    def load_sync(self, source: Any, **options: Unpack[LoadArguments]) -> Model:
        """Like `load`, but blocking."""
        return result_or_cancel(self._supervisor.start_load(partial(self._load, source, **options)))

    async def load_generator(
        self, source: str | os.PathLike[str], **options: Unpack[GeneratorArguments]
    ) -> Generator:
        """Load a language model with its tokenizer and chat template, off the event loop.

        Args:
            source: A folder, or `hf://OWNER/REPO[@REVISION]`.
            file: The model's path within it, if it holds several.
            device: As for `load`.
            precision: As for `load`.
            cache_bytes: The most memory for the caches of all streams; 4 GiB by default.
            queue_size: How many answers wait before `queue_full` says so; 1,024 by default.
        """
        return await self._supervisor.start_load(partial(self._load_generator, source, **options))

    def load_generator_sync(
        self, source: str | os.PathLike[str], **options: Unpack[GeneratorArguments]
    ) -> Generator:
        """Like `load_generator`, but blocking."""
        load = partial(self._load_generator, source, **options)
        return result_or_cancel(self._supervisor.start_load(load))

    async def load_embedder(
        self, source: str | os.PathLike[str], **options: Unpack[EmbedderArguments]
    ) -> Embedder:
        """Load a text encoder with its tokenizer and pooling, off the event loop.

        Args:
            source: A folder, or `hf://OWNER/REPO[@REVISION]`.
            file: The model's path within it, if it holds several.
            pooling: In place of what the folder says: "mean", "cls", "max", "lasttoken",
                "weightedmean", "mean_sqrt_len_tokens", or a list of them to join.
            normalize: Whether to scale each vector to length one, in place of what it says.
            device: As for `load`.
            precision: As for `load`.
            queue_size: As for `load`. Each text is a request.
            max_batch: The most texts in a batch; 16 by default. A model that cannot be batched
                takes them singly.
            max_wait: As for `load`, but 0 by default.
        """
        return await self._supervisor.start_load(partial(self._load_embedder, source, **options))

    def load_embedder_sync(
        self, source: str | os.PathLike[str], **options: Unpack[EmbedderArguments]
    ) -> Embedder:
        """Like `load_embedder`, but blocking."""
        load = partial(self._load_embedder, source, **options)
        return result_or_cancel(self._supervisor.start_load(load))

    def stats(self) -> Stats:
        """Counts, queue depth and latencies over all models."""
        return self._supervisor.stats()

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str] | None = None) -> Iterator[Trace]:
        """Record requests and their steps within the block, and write them for Perfetto.

        The file is written even if the block raises, since that is when a trace is most wanted.
        """
        self._supervisor.check_open()
        outcomes = self._supervisor.dispatcher.outcomes
        if outcomes.trace is not None:
            raise InputError("the runtime is being traced already")
        if path is not None and not Path(path).parent.is_dir():
            raise InputError(f"cannot write {str(path)!r}: its folder does not exist")
        trace = outcomes.trace = Trace()
        try:
            yield trace
        finally:
            outcomes.trace = None
            if path is not None:
                with atomic_writer(Path(path)) as file:
                    trace._write(file)

    def close(self, *, cancel: bool = False) -> None:
        """Finish or `cancel` the accepted requests, and release everything. Ctrl-C cancels."""
        closing = self._start_closing(cancel)
        try:
            closing.result(PATIENCE if cancel else None)
        except TimeoutError:
            log.info("the runtime goes on closing in the background")
        except BaseException:
            self._supervisor.close(cancel=True)
            raise

    async def aclose(self, *, cancel: bool = False) -> None:
        """Like `close`, without blocking. Being cancelled cancels the requests."""
        closing = self._start_closing(cancel)
        if cancel:
            import anyio

            # Shielded, so that a cancelled scope neither skips this nor hides the user's exception.
            with anyio.move_on_after(PATIENCE, shield=True):
                await closing
            return
        try:
            await closing
        except BaseException:
            self._supervisor.close(cancel=True)
            raise

    def __enter__(self) -> Self:
        self._supervisor.check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close(cancel=kind is not None)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is GeneratorExit:
            self.close(cancel=True)  # A coroutine that is being discarded can await nothing.
        else:
            await self.aclose(cancel=kind is not None)

    def __repr__(self) -> str:
        return f"<Runtime with {self._threads} threads{' (closed)' * self.closed}>"

    def _start_closing(self, cancel: bool) -> Future[None]:
        closing = self._supervisor.close(cancel=cancel)
        for reference in self._generators.copy():
            if generator := reference():
                generator._end_answers()
        return closing

    @collecting_seldom()
    def _load_generator(
        self,
        source: str | os.PathLike[str],
        *,
        file: str | os.PathLike[str] | None = None,
        device: DeviceChoice = None,
        cache_bytes: int = 4 << 30,
        queue_size: int = 1024,
        precision: Precision = "float32",
    ) -> Generator:
        from calrt_async.api.generator import load_generator

        self._manager.catalog().select(device)  # A misspelt one should not cost a download.
        read = partial(self._manager.read, expose=())
        load = partial(self._load, device=device, precision=precision_of(precision))
        generator = load_generator(source, file, cache_bytes, queue_size, read, load)
        self._generators.add(weakref.ref(generator, self._generators.discard))
        return generator

    @collecting_seldom()
    def _load_embedder(
        self,
        source: str | os.PathLike[str],
        *,
        file: str | os.PathLike[str] | None = None,
        pooling: str | Sequence[str] | None = None,
        normalize: bool | None = None,
        device: DeviceChoice = None,
        precision: Precision = "float32",
        queue_size: int = 1024,
        max_batch: int | None = None,
        max_wait: float = 0.0,
    ) -> Embedder:
        from calrt_async.api.embedder import load_embedder

        self._manager.catalog().select(device)  # A misspelt one should not cost a download.
        read = partial(self._manager.read, expose=())
        load = partial(
            self._load,
            device=device,
            precision=precision_of(precision),
            queue_size=queue_size,
            max_wait=max_wait,
        )
        return load_embedder(source, file, pooling, normalize, max_batch, read, load)

    @collecting_seldom()
    def _load(
        self,
        source: Any,
        *,
        name: str | None = None,
        device: DeviceChoice = None,
        queue_size: int = 1024,
        max_batch: int | None = None,
        max_wait: float = 0.002,
        grace_period: float = 0.5,
        strict: bool = False,
        host_nodes: Collection[str] = (),
        disable: Collection[str] = (),
        expose: Collection[str] | bool = (),
        precision: Precision = "float32",
    ) -> Model:
        from calrt_async.api.model import Model  # Imported here, on a loader's thread.

        start = time.perf_counter()
        queue_size = whole_number("queue_size", queue_size)
        max_batch = 1 if max_batch is None else whole_number("max_batch", max_batch)
        max_wait = finite_number("max_wait", max_wait, least=0)
        grace_period = finite_number("grace_period", grace_period, least=0)
        precision = precision_of(precision)
        devices = self._manager.catalog().select(device)
        model = self._manager.read(source, name, expose)
        batching = None
        if max_batch > 1:
            from calrt_async.compiler.row_independence import RowIndependence

            independence = RowIndependence(model.graph, self._manager.operators())
            batching = Batching(model.graph, independence, max_batch, max_wait)
        deployments = self._manager.deploy(
            model,
            devices,
            disable=disable,
            strict=strict,
            host_nodes=host_nodes,
            precision=precision,
        )
        if batching is not None:
            batching.mixes = all(each.takes_steps for each in deployments)
        options = QueueOptions(capacity=queue_size, batching=batching, grace_period=grace_period)
        queues = self._supervisor.add_model(model.name, deployments, options)
        loaded = Model(self, self._supervisor, queues)
        log.info("loaded %r in %.2f s", loaded, time.perf_counter() - start)
        return loaded
