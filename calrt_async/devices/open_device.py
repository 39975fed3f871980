"""An open device, and the rules for who may use it when."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol, get_args

from calrt_async.backend.types import DeviceInfo, MemoryUsage, PowerMode
from calrt_async.devices.hooks import Hook, Hooks
from calrt_async.errors import (
    CalrtError,
    ClosedError,
    DeviceLostError,
    InputError,
    UnsupportedError,
)

log = logging.getLogger(__name__)


class Occupant(Protocol):
    """A `Deployment`, as its device sees it."""

    def release(self) -> None: ...
    def close(self) -> None: ...


class OpenDevice:
    """The core's side of one device. It is also the `Host` that the plugin is given.

    Loss, reset and close all go the same way: `suspend` bars new users at once, and `clear`
    releases the models when the old users have left. Requests are not users in this sense:
    whoever runs them starts none during a suspension, and lets running ones end before `clear`.
    """

    def __init__(self, info: DeviceInfo, hooks: Hooks, threads: int) -> None:
        self.info = info
        self.name = info.name
        self.hooks = hooks
        self.threads = threads
        self.handle: Any = None
        self.power_mode: PowerMode = "balance"
        self.lost = False
        self.lost_at = 0.0
        """The `time.monotonic()` of its last loss."""
        self.closed = False
        self.suspensions: set[object] = set()
        self.generation = 0
        """Changes whenever the contents of device memory are lost."""
        self.deployments: set[Occupant] = set()
        self.on_loss: Callable[[object], None] = self.clear
        """Called with the suspension that a loss began. It must lead to a `clear`."""
        self.on_return: Callable[[], None] = lambda: None
        self._users: set[object] = set()
        self._gate = threading.RLock()  # Ctrl-C can strike inside a Condition's own `with`.
        self._changed = threading.Condition(self._gate)
        self._clearing = threading.Lock()

    def open(self, settings: Mapping[str, Any]) -> None:
        self.handle = self.hooks.open(self.info, settings, self)

    def device_lost(self, generation: int | None = None) -> None:
        """With `generation`, the news is ignored if the device was lost or reset since then."""
        with self._gate:
            if self.lost or self.closed or generation not in (None, self.generation):
                return
            self.lost_at, self.lost = time.monotonic(), True
            self.suspend(suspension := object(), wipe=True)
        log.warning("%s was lost", self.name)
        self.on_loss(suspension)

    def device_returned(self) -> None:
        if self.lost:
            self.lost = False
            log.info("%s is back", self.name)
            self.on_return()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep resets out for the length of the block. Does not nest, also not in a request."""
        self.check_usable()
        user = object()
        try:
            with self._gate:
                self._changed.wait_for(lambda: not self.suspensions or self.lost or self.closed)
                self.check_usable()
                self._users.add(user)
            yield
        finally:
            with self._gate:
                self._users.discard(user)
                self._changed.notify_all()

    def check_usable(self) -> None:
        if self.closed:
            raise ClosedError(f"{self.name} is closed")
        if self.lost:
            raise DeviceLostError(f"{self.name} was lost")

    def suspend(self, suspension: object, *, wipe: bool) -> None:
        with self._gate:
            self.suspensions.add(suspension)
            if wipe:
                self.generation += 1
            self._changed.notify_all()

    def clear(
        self, suspension: object, *, reset: bool = False, stuck: Collection[Occupant] = ()
    ) -> None:
        """End one suspension: release every model, and perhaps reset the device itself.

        The device may still be reading the weights of `stuck` models, whose requests it has not let
        go of. So a reset comes before their release, and without one they stay.
        """
        try:
            with self._alone():
                for deployment in self.deployments.difference(stuck):
                    deployment.release()
                if reset and not self.closed:
                    self._reset()
                    for deployment in stuck:
                        deployment.release()
        finally:
            with self._gate:
                self.suspensions.discard(suspension)
                self._changed.notify_all()

    def close(self) -> None:
        with self._gate:
            if self.closed:
                return
            self.closed = True
            self._changed.notify_all()
        with self._alone():
            for deployment in list(self.deployments):
                deployment.close()
            if self.hooks.close:
                with logging_failure():
                    self.hooks.close(self.handle)

    def require(self, name: str) -> Hook:
        """An optional hook that the caller cannot do without."""
        hook = getattr(self.hooks, name)
        if hook is None:
            raise UnsupportedError(f"{self.name} does not implement calrt_{name}")
        return hook

    def free(self, address: int) -> None:
        """Never waits for a reset, so that a finalizer or a worker may call it."""
        with logging_failure():
            self.require("free")(self.handle, address)

    def memory_usage(self) -> MemoryUsage:
        return self._use("memory_usage")

    def set_power_mode(self, mode: str) -> None:
        modes = get_args(PowerMode)
        chosen = next((each for each in modes if each == str(mode).strip().lower()), None)
        if chosen is None:
            raise InputError(f"the power mode is {' or '.join(map(repr, modes))}, not {mode!r}")
        self._use("set_power_mode", chosen)
        self.power_mode = chosen

    def _use(self, hook: str, *arguments: Any) -> Any:
        with self.in_use():
            return self.require(hook)(self.handle, *arguments)

    def _reset(self) -> None:
        if self.hooks.reset:
            self.hooks.reset(self.handle)
        self.power_mode = "balance"
        self.device_returned()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        # The gate is not held while hooks run, because a plugin may report a loss at any time.
        with self._clearing:
            with self._gate:
                self._changed.wait_for(lambda: not self._users)
            yield


@contextlib.contextmanager
def logging_failure() -> Iterator[None]:
    """For clean-up, which has to go on whatever a plugin does."""
    try:
        yield
    except DeviceLostError:
        pass  # What was to be given back went with the device.
    except CalrtError:
        log.exception("a plugin failed to clean up")
