"""`infer` without a runtime of one's own."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from calrt_async.api.runtime import Runtime, thread_budget
from calrt_async.errors import InputError

if TYPE_CHECKING:
    from calrt_async.api.model import Model
    from calrt_async.devices.catalog import DeviceChoice
    from calrt_async.scheduler.future import Future
    from calrt_async.scheduler.outputs import Outputs

MAX_MODELS = 32


async def infer(source: Any, inputs: Any, *, device: DeviceChoice = None) -> Outputs:
    """Run one request on a runtime that the whole process shares.

    The 32 models that were used last stay loaded. A file that has changed is loaded again.
    """
    model = await _shared.model(source, device)
    return await model.infer(inputs)


def infer_sync(source: Any, inputs: Any, *, device: DeviceChoice = None) -> Outputs:
    """Like `infer`, but blocking."""
    return _shared.model(source, device).result().infer_sync(inputs)


def default_runtime() -> Runtime:
    """The runtime that the process shares. A forked child gets one of its own."""
    return _shared.runtime()


def set_default_threads(threads: int | None) -> None:
    """Choose that runtime's budget before its first use. A forked child inherits the choice."""
    _shared.set_threads(threads)


class _SharedModels:
    def __init__(self) -> None:
        self._threads: int | None = None
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._runtime: Runtime | None = None
        self._loads: OrderedDict[Hashable, tuple[object, Future[Model]]] = OrderedDict()

    def runtime(self) -> Runtime:
        with self._lock:
            if self._runtime is None:
                self._runtime = Runtime(threads=self._threads)
            return self._runtime

    def set_threads(self, threads: int | None) -> None:
        budget = thread_budget(threads)
        with self._lock:
            if self._runtime is not None and self._runtime.threads != budget:
                raise InputError(
                    f"the shared runtime has started with {self._runtime.threads} threads; "
                    "set their number before the first model is loaded"
                )
            self._threads = threads

    def model(self, source: Any, device: DeviceChoice) -> Future[Model]:
        """The one load of this model, which no single caller can cancel for the others."""
        source, identity, version = _identify(source)
        if isinstance(device, Iterable) and not isinstance(device, str):
            device = tuple(device)
        key = (identity, repr(device).lower())
        with self._lock:
            loaded_version, load = self._loads.get(key, (None, None))
            if load is None or version != loaded_version or (load.done() and load.exception()):
                runtime = self.runtime()
                chore = partial(runtime._load, source, device=device)
                load = runtime._supervisor.start_load(chore, cancellable=False)
                self._loads[key] = version, load
            self._loads.move_to_end(key)
            if len(self._loads) > MAX_MODELS:
                self._loads.popitem(last=False)  # The model unloads itself when its users are done.
            return load


def _identify(source: Any) -> tuple[Any, Hashable, object]:
    """The source in a form that cannot change, what tells it from others, and its version."""
    if isinstance(source, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):  # The loader words these.
            status = os.stat(source)
            version = (status.st_ino, status.st_size, status.st_mtime_ns)
            return os.path.join(os.getcwd(), source), os.path.abspath(source), version
    elif isinstance(source, bytearray | memoryview):
        source = bytes(source)
    elif hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    return source, source if isinstance(source, Hashable) else object(), None


_shared = _SharedModels()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.forget)
