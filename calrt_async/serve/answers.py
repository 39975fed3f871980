"""Holding and sending answers within limits on memory and time."""

import contextlib
from collections.abc import Iterable

import anyio
import anyio.lowlevel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from calrt_async.serve import budget
from calrt_async.serve.failures import CLIENT_LEFT

ANSWER_BYTES_HELD = 512 << 20
SMALL_ANSWER_BYTES = 64 << 10
"""No more than a connection buffers anyway, so such an answer is neither counted nor refused."""
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would collect the events
]


class HeldAnswers:
    """Counts each answer from when its outputs exist until its client has taken it."""

    def __init__(self) -> None:
        self._budget = budget.Budget(ANSWER_BYTES_HELD, "data for answers")
        # So that one answer of any size fits, and leaves room for ordinary ones, but two never do.
        self._largest_share = ANSWER_BYTES_HELD * 3 // 4

    def hold(self, request: Request, size: int) -> None:
        share = min(size, self._largest_share) if size > SMALL_ANSWER_BYTES else 0
        self._budget.hold(request, share)

    def release(self, request: Request) -> None:
        self._budget.release(request)


class PacedResponse(Response):
    """Goes out a step at a time, and is left unfinished if the client falls behind.

    An ASGI server takes a message of any size into its own buffer, out of our sight. It is the
    next message that it makes wait until the client has read.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if len(self.body) <= SMALL_ANSWER_BYTES:
            await super().__call__(scope, receive, send)
            return

        async def send_step(message: Message) -> None:
            await send(message)
            patience.deadline = anyio.current_time() + budget.PATIENCE_SECONDS
            await anyio.lowlevel.checkpoint()  # a fast client never makes `send` wait

        with anyio.move_on_after(budget.PATIENCE_SECONDS) as patience:
            head = {"status": self.status_code, "headers": self.raw_headers}
            await send_step({"type": "http.response.start", **head})
            for start in range(0, len(self.body), budget.STEP_BYTES):
                step = self.body[start : start + budget.STEP_BYTES]
                await send_step({"type": "http.response.body", "body": step, "more_body": True})
            await send({"type": "http.response.body", "body": b""})


class EventStream:
    """Server-sent events, from any number of tasks. The first ones start the response."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._turn: anyio.Lock | None = None

    @property
    def started(self) -> bool:
        return self._turn is not None

    async def send(self, events: Iterable[bytes], *, more: bool = True) -> None:
        """Raises `ClientDisconnect` if the client has left, or falls behind for too long."""
        body = b"".join([b"data: %b\n\n" % event for event in events])
        is_first, self._turn = self._turn is None, self._turn or anyio.Lock(fast_acquire=True)
        # Some servers raise an `OSError` for a client that has left.
        with anyio.move_on_after(budget.PATIENCE_SECONDS), contextlib.suppress(OSError):
            async with self._turn:
                if is_first:
                    head = {"status": 200, "headers": [*_EVENT_HEADERS]}
                    await self._send({"type": "http.response.start", **head})
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
            return
        raise ClientDisconnect

    async def end(self, last: Response) -> None:
        if last.status_code != CLIENT_LEFT:
            with contextlib.suppress(ClientDisconnect):
                await self.send([bytes(last.body)], more=False)
