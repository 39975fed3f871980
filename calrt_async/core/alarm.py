"""One sleeping thread for any number of deadlines."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Hashable

from calrt_async.core.interrupts import start_daemon

log = logging.getLogger(__name__)


class Alarm:
    """Calls each action, on its own thread, once its `time.monotonic()` has come.

    The thread starts on first need. `set` and `clear` wait for no lock, so they are safe inside any
    other, and under Ctrl-C.
    """

    def __init__(self, name: str) -> None:
        self._entries: dict[Hashable, tuple[float, Callable[[], object]]] = {}
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._asleep_until = math.inf
        self._started = self._stopped = False
        self._name = name
        self._thread: threading.Thread | None = None
        self._watching = threading.Lock()

    def stop(self) -> None:
        self._stopped = True
        self._wakes.put(None)
        if self._thread is not None:
            self._thread.join()
        self._entries.clear()

    def set(self, key: Hashable, deadline: float, action: Callable[[], object]) -> None:
        """Take the place of what was set under `key`. An action that is replaced may come early."""
        self._entries[key] = deadline, action
        if deadline < self._asleep_until:
            self._wakes.put(None)
        if not (self._started or self._stopped):
            start_daemon(self._name, self._watch)
            self._started = True

    def clear(self, key: Hashable) -> bool:
        """Whether that was in time to keep the action from being called."""
        return self._entries.pop(key, None) is not None

    def _watch(self) -> None:
        if not self._watching.acquire(blocking=False):  # Two first calls may each start a thread.
            return
        self._thread = threading.current_thread()
        while not self._stopped:
            self._asleep_until = math.inf  # so that whatever is set from here on leaves a wake
            self._asleep_until = self._ring_due()
            seconds = min(max(self._asleep_until - time.monotonic(), 0), threading.TIMEOUT_MAX / 2)
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=seconds)

    def _ring_due(self) -> float:
        """Return the next deadline."""
        for key, (deadline, _) in sorted(self._entries.copy().items(), key=lambda x: x[1][0]):
            if deadline > time.monotonic():
                return deadline
            try:
                if entry := self._entries.pop(key, None):
                    entry[1]()
            except BaseException:  # Every later deadline depends on this thread.
                log.exception("an action of %s failed", self._name)
        return math.inf
