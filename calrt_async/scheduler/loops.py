"""The little that differs between asyncio and trio: parking a task, and waking it from a thread."""

import asyncio
import contextlib
import contextvars
import sys
import threading
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, Protocol

import sniffio

from calrt_async.scheduler import relay

INLINE_TIME_PER_TURN = 0.002
"""Seconds of brief requests that one turn of an event loop runs itself; workers get the rest."""

HANDOVER_TIME = 30e-6
"""About what it costs a loop to have a worker run a request. Only time past this counts."""


class _ThisThread(threading.local):
    loop: "EventLoop | None" = None


_this_thread = _ThisThread()
_spawned: set[asyncio.Task[None]] = set()  # asyncio itself holds its tasks only weakly


class Waiter(Protocol):
    """A task that waits for another thread."""

    loop: "EventLoop"
    is_cancelled: bool
    """Whether the task was cancelled, even if it has yet to notice. For any thread."""

    def park(self) -> Iterable[Any]:
        """What the task yields from in order to wait."""

    def wake(self) -> None:
        """End the wait, if there is one. For `loop.post`."""


class EventLoop:
    """A running event loop, as other threads reach it."""

    def __init__(self, native: Any, call_from_thread: Callable[[Callable[[], None]], Any]) -> None:
        self.native = native
        self.inline_time = 0.0
        """What the requests that ran on this loop's thread have taken in its present turn."""
        self._call_from_thread = call_from_thread
        self._mail: deque[Callable[[], None]] = deque()
        self._notified = False

    def post(self, callback: Callable[[], None]) -> None:
        """Have the loop call `callback`. One wake-up serves all that is posted until it comes."""
        self._mail.append(callback)
        if not self._notified:
            self._notified = True
            try:
                self._call_from_thread(self._deliver)
            except RuntimeError:  # The loop has ended, and its tasks with it.
                self._notified = False
                self._mail.clear()
        else:
            relay.loops.announce()

    def _deliver(self) -> None:
        self._notified = False
        mail = self._mail
        try:
            for _ in range(len(mail)):
                mail.popleft()()
        except BaseException:  # such as a task's `SystemExit`, after which the loop may run again
            self._call_from_thread(self._deliver)
            raise

    def new_waiter(self) -> Waiter:
        """One for the present task."""
        raise NotImplementedError

    def after_new_tasks_start(self, callback: Callable[[], None]) -> None:
        """Call back once the tasks that are made in this turn have had their first step."""
        raise NotImplementedError

    def checkpoint(self) -> Awaitable[None]:
        """Let other tasks run, and notice a cancellation."""
        raise NotImplementedError

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
        """Start a background task, which must not raise. Return the function that cancels it."""
        raise NotImplementedError


class _AsyncioLoop(EventLoop):
    def __init__(self, native: asyncio.AbstractEventLoop) -> None:
        super().__init__(native, native.call_soon_threadsafe)
        self._deferred: list[Callable[[], None]] = []
        self._will_spin = False

    def after_new_tasks_start(self, callback: Callable[[], None]) -> None:
        if not self._deferred:
            self.native.call_soon(self._defer_once_more)
        self._deferred.append(callback)

    def _defer_once_more(self) -> None:
        callbacks, self._deferred = self._deferred, []
        self.native.call_soon(lambda: [callback() for callback in callbacks])

    def new_waiter(self) -> Waiter:
        if not self._will_spin:
            if relay.loops.is_worth_it():
                self.native.call_soon(self._spin)  # after the tasks that are ready
                self._will_spin = True
            else:
                relay.workers.give_way()
        return _AsyncioWaiter(self)

    def _spin(self) -> None:
        self._will_spin = False
        if not self._notified:
            try:
                self._notified = True  # so that nobody wakes a loop that is awake
                relay.loops.spin(relay.workers, lambda: not self._mail)
            finally:
                self._deliver()

    @types.coroutine
    def checkpoint(self) -> Generator[None, None, None]:
        yield  # This is all that `asyncio.sleep(0)` does.

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
        task = self.native.create_task(function())
        _spawned.add(task)
        task.add_done_callback(_spawned.discard)
        return task.cancel


class _AsyncioWaiter:
    """As much of a future as a task asks for. Unlike asyncio's own, it resumes the task at once.

    The wake-up is a callback of the loop already, so a second would only cost another turn.
    """

    __slots__ = (
        "_asyncio_future_blocking",
        "_context",
        "_loop",
        "_message",
        "_resume",
        "is_cancelled",
        "loop",
    )

    def __init__(self, loop: EventLoop) -> None:
        self.loop, self._loop = loop, loop.native
        self._asyncio_future_blocking, self.is_cancelled = True, False
        self._resume: Callable[[object], None] | None = None

    def park(self) -> Iterable[Any]:
        return (self,)

    def wake(self) -> None:
        resume, self._resume = self._resume, None
        if resume is not None:
            self._context.run(resume, self)

    # What follows is for the task.

    def add_done_callback(
        self, resume: Callable[[object], None], *, context: contextvars.Context
    ) -> None:
        self._resume, self._context = resume, context

    def cancel(self, msg: object = None) -> bool:
        resume, self._resume = self._resume, None
        if resume is None:
            return False
        self.is_cancelled, self._message = True, () if msg is None else (msg,)
        self._loop.call_soon(resume, self, context=self._context)
        return True

    def done(self) -> bool:
        return self._resume is None

    def result(self) -> None:
        if self.is_cancelled:
            raise asyncio.CancelledError(*self._message)


class _TrioLoop(EventLoop):
    def __init__(self, token: Any) -> None:
        super().__init__(token, token.run_sync_soon)

    def new_waiter(self) -> Waiter:
        relay.workers.give_way()
        return _TrioWaiter(self)

    def checkpoint(self) -> Awaitable[None]:
        import trio

        return trio.lowlevel.checkpoint()

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
        import trio

        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                await function()

        trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())
        return scope.cancel


class _TrioWaiter:
    def __init__(self, loop: EventLoop) -> None:
        import trio

        self.loop, self.is_cancelled = loop, False
        self._lowlevel = trio.lowlevel
        self._parked: Any = None

    def park(self) -> Iterable[Any]:
        self._parked = self._lowlevel.current_task()
        return self._lowlevel.wait_task_rescheduled(self._abort).__await__()

    def wake(self) -> None:
        task, self._parked = self._parked, None
        if task is not None:
            self._lowlevel.reschedule(task)

    def _abort(self, _: object) -> Any:
        self.is_cancelled, self._parked = True, None
        return self._lowlevel.Abort.SUCCEEDED


def running_loop() -> EventLoop:
    """The loop that the caller runs in. Raises RuntimeError if there is none."""
    kind: Callable[[Any], EventLoop]
    native: Any
    if sniffio.thread_local.name == "trio":
        import trio

        kind, native = _TrioLoop, trio.lowlevel.current_trio_token()
    else:
        kind, native = _AsyncioLoop, asyncio.get_running_loop()
    loop = _this_thread.loop
    if loop is None or loop.native is not native:
        loop = _this_thread.loop = kind(native)
    return loop


def running_loop_if_any() -> EventLoop | None:
    with contextlib.suppress(RuntimeError):
        return running_loop()
    return None


def asyncio_callers() -> set[str]:
    """The names of asyncio's functions through which the caller was just reached."""
    names, frame = set(), sys._getframe(1).f_back
    while frame is not None and frame.f_globals.get("__package__") == "asyncio":
        names.add(frame.f_code.co_name)
        frame = frame.f_back
    return names
