"""Reading request bodies within limits on size, memory and time."""

import contextlib
import zlib
from collections.abc import AsyncIterator
from http import HTTPStatus

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from calrt_async.errors import InputError
from calrt_async.serve import budget

MAX_BODY_BYTES = 64 << 20
LARGEST_BODIES_HELD = 8
"""All requests in progress may together hold this many times the limit on one body."""


def length_header(request: Request, name: str) -> int | None:
    text = request.headers.get(name)
    if text is None:
        return None
    if not (text.isdecimal() and len(text) <= 20):
        raise InputError(f"the header {name} should be a number of bytes, not {text!r}")
    return int(text)


class BodyReader:
    """Counts the bytes that have really arrived, so that a declared length reserves nothing."""

    def __init__(self, limit: int) -> None:
        if limit < 1:
            raise InputError(f"max_body_bytes must be positive, not {limit}")
        self._limit = limit
        self._budget = budget.Budget(limit * LARGEST_BODIES_HELD, "request data")

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Give the decompressed body, which counts as held until the block ends."""
        self._check_size(length_header(request, "Content-Length") or 0)
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                f"Content-Encoding {encoding!r} is not supported; use gzip, deflate or none",
            )
        try:
            body = await self._receive(request)
            if encoding != "identity":
                body = await anyio.to_thread.run_sync(self._inflate, body)
                self.hold(request, len(body))
            yield body
        finally:
            self._budget.release(request)

    async def _receive(self, request: Request) -> bytes:
        chunks, size, renewed_at = [], 0, 0
        with anyio.move_on_after(budget.PATIENCE_SECONDS) as patience:
            async for chunk in request.stream():
                size += len(chunk)
                self.hold(request, size)
                chunks.append(chunk)
                # A body that holds next to nothing yet may come as slowly as it likes.
                if size < budget.STEP_BYTES or size - renewed_at >= budget.STEP_BYTES:
                    patience.deadline = anyio.current_time() + budget.PATIENCE_SECONDS
                    renewed_at = size
            return b"".join(chunks)
        raise HTTPException(
            HTTPStatus.REQUEST_TIMEOUT,
            f"too little of the body came in {budget.PATIENCE_SECONDS:g} seconds",
        )

    def _inflate(self, body: bytes) -> bytes:
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
        try:
            inflated = inflater.decompress(body, self._limit + 1)
        except zlib.error as error:
            raise InputError(f"the compressed body is damaged: {error}") from None
        self._check_size(len(inflated))
        if not inflater.eof:
            raise InputError("the compressed body is cut short")
        return inflated

    def hold(self, request: Request, size: int) -> None:
        """Within `read`, count the body as being of this size."""
        self._check_size(size)
        self._budget.hold(request, size)

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"the body is larger than the limit of {self._limit:,} bytes")
