"""The little that differs between asyncio and trio: parking a task, and waking it from a thread."""

import asyncio
import contextlib
import contextvars
import sys
import threading
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Protocol

import sniffio


class _ThisThread(threading.local):
    loop: "EventLoop | None" = None


_this_thread = _ThisThread()
_spawned: set[asyncio.Task[None]] = set()  # asyncio itself holds its tasks only weakly


class Waiter(Protocol):
    """A parked task."""

    def __await__(self) -> Generator[Any, Any, Any]: ...

    def cancelled(self) -> bool:
        """Whether the task was cancelled, even if it has yet to notice. For any thread."""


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

    def _deliver(self) -> None:
        self._notified = False
        for _ in range(len(self._mail)):
            self._mail.popleft()()

    def new_waiter(self) -> tuple[Waiter, Callable[[], None]]:
        """Something to await, and the function that ends the wait from the loop's thread."""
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

    def after_new_tasks_start(self, callback: Callable[[], None]) -> None:
        if not self._deferred:
            self.native.call_soon(self._defer_once_more)
        self._deferred.append(callback)

    def _defer_once_more(self) -> None:
        callbacks, self._deferred = self._deferred, []
        self.native.call_soon(lambda: [callback() for callback in callbacks])

    def new_waiter(self) -> tuple[Waiter, Callable[[], None]]:
        waiter = self.native.create_future()
        return waiter, lambda: None if waiter.done() else waiter.set_result(None)

    @types.coroutine
    def checkpoint(self) -> Generator[None, None, None]:
        yield  # This is all that `asyncio.sleep(0)` does.

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
        task = self.native.create_task(function())
        _spawned.add(task)
        task.add_done_callback(_spawned.discard)
        return task.cancel


class _TrioLoop(EventLoop):
    def __init__(self, token: Any) -> None:
        super().__init__(token, token.run_sync_soon)

    def new_waiter(self) -> tuple[Waiter, Callable[[], None]]:
        waiter = _TrioWaiter()
        return waiter, waiter.wake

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
    def __init__(self) -> None:
        import trio

        self._lowlevel = trio.lowlevel
        self._task = trio.lowlevel.current_task()
        self._cancelled = False

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._lowlevel.wait_task_rescheduled(self._abort).__await__()

    def cancelled(self) -> bool:
        return self._cancelled

    def wake(self) -> None:
        if not self._cancelled:
            self._lowlevel.reschedule(self._task)

    def _abort(self, _: object) -> Any:
        self._cancelled = True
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
