"""The reader's end of an answer."""

from collections.abc import AsyncIterator, Callable, Iterator

from calrt_async.scheduler.future import CancelledError, Future
from calrt_async.scheduler.loops import running_loop
from calrt_async.scheduler.supervisor import when_dropped
from calrt_async.text.pieces import Answer, Outbox, Piece


class Stream(AsyncIterator[Piece], Iterator[Piece]):
    """The pieces of one answer, for `async for` on any loop, or for a blocking `for`.

    The work stops when the loop over it is left early, when a task that waits for a piece is
    cancelled, and when it is closed or dropped. An error comes after the pieces before it.
    """

    def __init__(
        self,
        answer: Future[Answer],
        outbox: Outbox,
        resume: Callable[[], None],
        check_open: Callable[[], None],
    ) -> None:
        self._answer = answer
        self._outbox = outbox
        self._resume = resume
        self._check_open = check_open  # It also holds the generator, which unloads when dropped.
        self._closed = False
        _cancel_when_dropped(self, answer)

    def __aiter__(self) -> AsyncIterator[Piece]:
        return _Loop(self)

    def __iter__(self) -> Iterator[Piece]:
        return _Loop(self)

    async def __anext__(self) -> Piece:
        try:
            if self._outbox.pieces:
                await running_loop().checkpoint()
            while isinstance(found := self._take(), Future):
                await found
        except GeneratorExit:
            raise  # The collector may be calling, inside any lock.
        except BaseException:
            self.close()
            raise
        if found is None:
            raise StopAsyncIteration
        return found

    def __next__(self) -> Piece:
        try:
            while isinstance(found := self._take(), Future):
                found.result()
        except BaseException:
            self.close()
            raise
        if found is None:
            raise StopIteration
        return found

    def close(self) -> None:
        """Stop the work and free its cache. No more pieces come. Any thread may call this."""
        self._closed = True
        self._answer.cancel()

    async def aclose(self) -> None:
        """The same, for `contextlib.aclosing`."""
        self.close()

    def _take(self) -> Piece | Future[None] | None:
        """The next piece, or what to wait for, or None at the end."""
        outbox = self._outbox
        news, has_ended = outbox.news, self._answer.done()
        if self._closed or (has_ended and isinstance(self._answer._error, CancelledError)):
            return None
        if outbox.pieces:
            piece = outbox.pieces.popleft()
            if outbox.has_room_again():
                self._resume()
            return piece
        if not has_ended:
            self._check_open()  # In a forked child, no news would ever come.
            return news
        self._answer.result()
        return None


class _Loop(AsyncIterator[Piece], Iterator[Piece]):
    """Only a `for` holds this, so a `break` drops it even if the stream itself has a name."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        _cancel_when_dropped(self, stream._answer)

    async def __anext__(self) -> Piece:
        return await self._stream.__anext__()

    def __next__(self) -> Piece:
        return self._stream.__next__()


def _cancel_when_dropped(reader: object, answer: Future[Answer]) -> None:
    finalizer = when_dropped(reader, answer.cancel)
    if not answer._listen(None, finalizer.detach):
        finalizer.detach()
