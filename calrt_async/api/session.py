"""A run of requests in which each starts from the state that the last one left."""

from __future__ import annotations

import threading
import time
import traceback
from collections import deque
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from calrt_async.core.arguments import finite_number
from calrt_async.errors import ClosedError
from calrt_async.scheduler.future import Future

if TYPE_CHECKING:
    from calrt_async.scheduler.outputs import Outputs
    from calrt_async.scheduler.step_queue import PinnedState
    from calrt_async.scheduler.steps import Stepper


class _Turn:
    """A place in a session's line."""

    __slots__ = ("future",)
    future: Future[None]
    """Made only if it has to wait. It settles when all before it have left."""


class _Wipe(_Turn):
    """One that drops the state, and leaves at once."""

    __slots__ = ()

    def __init__(self) -> None:
        self.future = Future()


class Session:
    """A model's state, and the steps that advance it. `Model.session` makes it.

    Steps run in the order of the calls, from any thread or event loop. One that raises, also by
    being cancelled, leaves the state as it was. Dropping the session frees the state.
    """

    def __init__(self, model: object, stepper: Stepper) -> None:
        self._model = model  # It unloads when it is dropped.
        self._stepper = stepper
        self._state: PinnedState | None = None
        self._line: deque[_Turn] = deque()
        self._lock = threading.Lock()
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    async def infer(self, inputs: Any, *, priority: float = 0) -> Outputs:
        """Run one step. Feeding a state input sets it; the others come from the last step.

        The outputs that feed the state are left out, unless the model has no others.
        """
        values = self._stepper.check(inputs)
        if type(priority) is not int:
            priority = finite_number("priority", priority)
        turn = _Turn()
        try:
            if not self._join(turn):
                await turn.future
            return self._commit(await self._stepper.run(values, self._state, priority))
        except BaseException as error:
            _forget_states(error)
            raise
        finally:
            self._leave(turn)

    def infer_sync(
        self, inputs: Any, *, priority: float = 0, timeout: float | None = None
    ) -> Outputs:
        """Like `infer`, but blocking. A timeout (`TimeoutError`) or Ctrl-C cancels the step."""
        values = self._stepper.check(inputs)
        if type(priority) is not int:
            priority = finite_number("priority", priority)
        turn, start = _Turn(), time.monotonic()
        try:
            if not self._join(turn):
                turn.future.result(timeout)
                timeout = timeout and timeout - (time.monotonic() - start)
            return self._commit(self._stepper.run_blocking(values, self._state, priority, timeout))
        except BaseException as error:
            _forget_states(error)
            raise
        finally:
            self._leave(turn)

    def reset(self) -> Future[None]:
        """Go back to the start, after the steps that have been called already.

        Later steps need not wait for the future, which settles once the state is dropped.
        """
        return self._wipe(closing=False)

    def close(self) -> Future[None]:
        """Refuse new steps, and drop the state after those that have been called already."""
        return self._wipe(closing=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        closing = self.close()
        if kind is None:
            await closing

    def __repr__(self) -> str:
        return f"<Session of {self._model!r}{' (closed)' * self._closed}>"

    def _commit(self, outputs: Outputs) -> Outputs:
        """Only the caller does this: a result can be ready and its task be cancelled even so."""
        self._state, outputs._state = outputs._state, None
        return outputs

    def _wipe(self, *, closing: bool) -> Future[None]:
        wipe = _Wipe()
        if self._join(wipe, closing=closing):
            self._leave(wipe)
        return wipe.future

    def _join(self, turn: _Turn, *, closing: bool = False) -> bool:
        """Whether it is this one's turn at once."""
        with self._lock:
            if self._closed and not closing:
                raise ClosedError("the session is closed")
            self._closed |= closing
            if self._line:
                turn.future = Future()
            self._line.append(turn)
            return len(self._line) == 1

    def _leave(self, turn: _Turn) -> None:
        line = self._line
        while True:
            if type(turn) is _Wipe:
                self._state = None
                turn.future._succeed(None)
            with self._lock:
                was_first = bool(line) and line[0] is turn
                if was_first or turn in line:
                    line.remove(turn)
                if not (was_first and line):
                    return
                turn = line[0]
            if type(turn) is not _Wipe:
                turn.future._succeed(None)
                return


def _forget_states(error: BaseException | None) -> None:
    """The frames of a traceback would keep device memory for as long as the error is kept."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
