"""The limits of `calrt serve` on one connection, which an ASGI app cannot see or enforce.

uvicorn has no setting for them: its only timeout ends with a request's first byte. Beyond asyncio's
and httptools' callbacks, this relies on its `cycle`, `flow`, `url` and `on_response_complete`.
"""

import asyncio
import collections
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from calrt_async.serve import budget
from calrt_async.serve.failures import error_body

MAX_HEADER_BYTES = 64 << 10
# The parser cannot be stopped inside a piece, and a tiny request parses to 100 times its size.
_PIECE_BYTES = 16 << 10
# Reading goes on behind pipelined requests for this long, to notice a client that has left.
_READ_AHEAD_BYTES = 256 << 10


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unanswered: collections.deque[RequestResponseCycle] = collections.deque()
        self._unparsed = memoryview(b"")
        self.url = b""
        self._header_bytes = 0
        self._header_timer = _Patience()
        self._write_timer = _Patience()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any unsent byte then starts the timer. A closing transport would wait for it for ever.
        transport.set_write_buffer_limits(0)
        self._header_timer.start(self._give_up_on_headers)

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_timer.stop()
        self._write_timer.stop()
        self._unparsed = memoryview(b"")
        if self._unanswered:
            # uvicorn tells only the newest request, but it is the oldest that is running.
            self.cycle = self._unanswered[0]
            self._unanswered.clear()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer.start(self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_timer.stop()

    def data_received(self, data: bytes) -> None:
        self._unparsed = memoryview(b"".join([self._unparsed, data]) if self._unparsed else data)
        self._parse()
        if len(self._unanswered) > 1:
            self._limit_read_ahead()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._header_bytes = 0
        self._header_timer.stop()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0  # counts on after the last chunk, where trailers are headers too

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.transport.is_closing():
            return
        self._unanswered.popleft()
        if self._unanswered:
            self._parse()
            self._limit_read_ahead()
        else:
            self._header_timer.start(self._give_up_on_headers)

    def cut_off(self) -> None:
        """End the connection now, because the server is stopping. That cancels its inference."""
        if self._unanswered and not self._unanswered[0].response_started:
            message = "the server shut down before this request was done"
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, message)
        self.transport.abort()

    def _parse(self) -> None:
        """Feed the parser until a request has to wait for the one before it."""
        while self._unparsed and len(self._unanswered) < 2 and not self.transport.is_closing():
            piece, rest = self._unparsed[:_PIECE_BYTES], self._unparsed[_PIECE_BYTES:]
            self._unparsed = rest or memoryview(b"")  # an empty slice would keep its buffer
            self._header_bytes += len(piece)
            super().data_received(piece)  # type: ignore[arg-type]
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse_large_headers()

    def _limit_read_ahead(self) -> None:
        if self.transport.is_closing():
            return
        # uvicorn undoes its own pause after every answer, but not a pause that it does not know of.
        self.flow.resume_reading()
        if len(self._unparsed) > _READ_AHEAD_BYTES:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def _refuse_large_headers(self) -> None:
        if self._unanswered:  # a refusal would be taken for the answer to that request
            self.transport.abort()
        else:
            message = f"the headers are larger than the limit of {MAX_HEADER_BYTES:,} bytes"
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

    def _give_up_on_headers(self) -> None:
        if self._header_bytes:
            message = f"the headers took more than {budget.PATIENCE_SECONDS:g} seconds"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, message)
        else:
            self.transport.close()

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        if self.transport.is_closing():
            return
        path = self._unanswered[0].scope["path"] if self._unanswered else self.url.decode("latin-1")
        body = json.dumps(error_body(path, status, message))
        self.transport.write(
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
        )
        self.transport.close()


class _Patience:
    """A timer on one wait for the client."""

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def start(self, give_up: Callable[[], None]) -> None:
        self.stop()
        self._timer = asyncio.get_running_loop().call_later(budget.PATIENCE_SECONDS, give_up)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
