"""Threads for slow chores, such as loads and clean-up, which take no worker."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from calrt_async.core.interrupts import start_daemon
from calrt_async.scheduler.future import Future

T = TypeVar("T")


class Chores:
    """Runs functions on at most `limit` threads, which end as soon as nothing is left to do.

    They are daemons, unlike an executor's, so that a long compilation cannot hold up exit.
    """

    def __init__(self, name: str, limit: float = math.inf) -> None:
        self._name = name
        self._limit = limit
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.RLock()  # Ctrl-C can strike inside a Condition's own `with`.
        self._thread_ended = threading.Condition(self._lock)
        self.pending: set[Future[Any]] = set()

    def start(self, chore: Callable[[], T], *, cancellable: bool = False) -> Future[T]:
        """A cancelled chore that has begun runs to its end, and its result is dropped."""
        future: Future[T] = Future((lambda: True) if cancellable else None)
        with self._lock:
            if len(self._threads) < self._limit:
                self._threads.add(start_daemon(self._name, self._work))
            self.pending.add(future)
            self._queue.append((future, chore))
        return future

    def wait(self, timeout: float) -> bool:
        """Block until no chore is left, and return whether that came in time."""
        with self._lock:
            return self._thread_ended.wait_for(lambda: not self._threads, timeout)

    def _work(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        with self._lock:
            if not self._queue:
                self._threads.discard(threading.current_thread())
                self._thread_ended.notify_all()
                return False
            future, chore = self._queue.popleft()
        try:
            if not future.done():
                future._succeed(chore())
        except BaseException as error:
            future._fail(error)
        self.pending.discard(future)
        return True
