"""A result to come, for tasks of any event loop and for plain threads."""

import asyncio
import concurrent.futures
import contextvars
import logging
import threading
from collections.abc import Callable, Generator
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from calrt_async.core.interrupts import to_the_end
from calrt_async.errors import CalrtError
from calrt_async.scheduler import relay
from calrt_async.scheduler.loops import Waiter, asyncio_callers, running_loop, running_loop_if_any

log = logging.getLogger(__name__)

T = TypeVar("T")


class CancelledError(CalrtError, concurrent.futures.CancelledError, asyncio.CancelledError):
    """The future was cancelled. Handlers of either standard `CancelledError` catch this too."""


class Future(Generic[T]):
    """The outcome of a request. It settles exactly once, and any thread or loop may wait for it.

    Await it any number of times. Cancelling the last task that awaits it cancels the request.
    """

    __slots__ = (
        "__weakref__",
        "_cancelled",
        "_done",
        "_error",
        "_listeners",
        "_lock",
        "_traceback",
        "_value",
        "_waiters",
        "_withdraw",
    )
    _value: T
    _traceback: TracebackType | None

    def __init__(self, withdraw: Callable[[], bool] | None = None) -> None:
        """`withdraw` stops the work, and says whether it did so in time. None: cannot cancel."""
        self._withdraw = withdraw
        self._lock = threading.Lock()
        self._done = False
        self._cancelled = False
        self._error: BaseException | None = None
        self._listeners: list[tuple[object, Callable[[], object]]] = []
        self._waiters: list[Waiter] = []

    def __await__(self) -> Generator[Any, Any, T]:
        if not self._done:
            # This takes no lock, since a waiter that never parks does not mind being woken.
            waiters, waiter = self._waiters, running_loop().new_waiter()
            waiters.append(waiter)
            try:
                if not self._done:
                    yield from waiter.park()
            except GeneratorExit:
                raise  # The collector may be calling, inside any lock.
            except BaseException:
                waiters.remove(waiter)
                self._cancel_unless_awaited()
                raise
        return self._outcome()

    def done(self) -> bool:
        return self._done

    def cancelled(self) -> bool:
        """Whether it was cancelled: by `cancel`, by its last waiter, or by closing."""
        return self._cancelled

    def cancel(self) -> bool:
        """Drop a queued request or stop a running one, and release the waiters at once.

        Returns False if it is too late.
        """
        to_the_end(self._cancel)
        return self._cancelled

    def result(self, timeout: float | None = None) -> T:
        """Block until done. A `TimeoutError` leaves the request running."""
        self._block(timeout)
        return self._outcome()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Block until done, and return the error that `result` would raise, if any."""
        self._block(timeout)
        return self._error

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(future)` when done, or now if it is done already.

        Added inside an event loop, it runs on that loop. Otherwise it runs on the thread that
        settles the future, and must not block. Either way it sees the caller's context variables.
        """
        call = partial(self._call_back, callback, contextvars.copy_context())
        loop = running_loop_if_any()
        if not self._listen(callback, call if loop is None else partial(loop.post, call)):
            call()

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        """Take back a callback, and return how many times it had been added."""
        return self._forget(callback)

    def __repr__(self) -> str:
        if not self._done:
            return "<Future pending>"
        if self._cancelled:
            return "<Future cancelled>"
        return "<Future finished>" if self._error is None else f"<Future failed: {self._error!r}>"

    @property
    def _asyncio_future_blocking(self) -> bool | None:
        """asyncio reads this to tell its own futures from other awaitables, which give None.

        Its functions cancel one of their own whoever else waits for it, and hide why it was
        cancelled, so we have them wrap us in a task. That leaves two gaps, which this closes.
        """
        loop, callers = running_loop_if_any(), asyncio_callers()
        if loop is None or callers.isdisjoint(("ensure_future", "_ensure_future")):
            return None
        if self._done:  # `wait_for(future, 0)` would give up before a task could fetch the result.
            return False if "wait_for" in callers else None
        # A task that is cancelled before its first step never gets to tell us.
        loop.after_new_tasks_start(self._cancel_unless_awaited)
        return None

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """For `asyncio.wait_for`. The future itself belongs to no loop."""
        return asyncio.get_running_loop()

    def _cancel_unless_awaited(self) -> None:
        if not self._waiters:
            self.cancel()

    def _cancel(self) -> None:
        withdraw = self._withdraw
        if withdraw is not None and withdraw():
            self._fail(CancelledError("the request was cancelled"), cancelled=True)

    # What follows is for the scheduler.

    def _succeed(self, value: T) -> bool:
        return self._settle(value, None, False)

    def _fail(self, error: BaseException, *, cancelled: bool = False) -> bool:
        return self._settle(None, error, cancelled)

    def _abandoned(self) -> bool:
        """Whether every waiter has been cancelled, though none has had its turn to say so."""
        waiters = [*self._waiters]
        for waiter in waiters:
            if not waiter.is_cancelled:
                return False
        return bool(waiters)

    def _disown(self, error: BaseException) -> None:
        """Fail in a forked child, where the lock's holder and the listeners do not exist."""
        self._lock = threading.Lock()
        self._listeners, self._waiters = [], []
        self._fail(error)

    def _settle(self, value: Any, error: BaseException | None, cancelled: bool) -> bool:
        with self._lock:
            if self._done:
                return False
            self._value, self._error, self._cancelled = value, error, cancelled
            self._traceback = None if error is None else error.__traceback__
            self._done = True
            self._withdraw = None
            listeners, self._listeners = self._listeners, []
        try:
            for _, notify in listeners:  # first, so that a task resumes after its own callbacks
                notify()
        finally:
            for waiter in [*self._waiters]:
                waiter.loop.post(waiter.wake)
        return True

    def _outcome(self) -> T:
        if self._error is not None:
            raise self._error.with_traceback(self._traceback)
        return self._value

    def _listen(self, key: object, notify: Callable[[], object]) -> bool:
        with self._lock:
            if not self._done:
                self._listeners.append((key, notify))
            return not self._done

    def _when_done(self, action: Callable[[], object]) -> None:
        """Like `add_done_callback`, but never by way of an event loop."""
        if not self._listen(action, action):
            action()

    def _forget(self, key: object) -> int:
        with self._lock:
            before = len(self._listeners)
            self._listeners = [each for each in self._listeners if each[0] != key]
            return before - len(self._listeners)

    def _block(self, timeout: float | None) -> None:
        gate = threading.Lock()
        gate.acquire()
        if not self._listen(gate, gate.release):
            return
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        relay.workers.give_way()
        if not gate.acquire(timeout=seconds) and self._forget(gate):
            raise TimeoutError(f"no result within {timeout} s")

    def _call_back(self, callback: Callable[[Self], object], context: contextvars.Context) -> None:
        try:
            context.run(callback, self)
        except (Exception, asyncio.CancelledError):
            log.exception("a future's done callback failed")


def result_or_cancel(future: Future[T], timeout: float | None = None) -> T:
    """Block for a result that nobody else wants: a timeout or Ctrl-C cancels the work."""
    try:
        return future.result(timeout)
    except BaseException:
        future.cancel()
        raise
