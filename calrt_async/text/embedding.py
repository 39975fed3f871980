"""One call of an embedder: its texts are tokenized, and then each runs as a request of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import attrs
import numpy as np

from calrt_async.errors import InputError
from calrt_async.scheduler.future import Future

if TYPE_CHECKING:
    from calrt_async.scheduler.chores import Chores
    from calrt_async.scheduler.outputs import Outputs
    from calrt_async.text.passages import PassageReader

_TOKENS_IN_A_TURN = 16_384  # After so many, other calls get the tokenizing thread.
_TOKENS_FOR_A_SLOT = 2048


@attrs.frozen(eq=False)
class Embeddings:
    vectors: np.ndarray
    """In float32, with a row for each text."""
    token_count: int
    """Of all the texts as the model saw them: with special tokens, and after any cut."""


@attrs.frozen(kw_only=True)
class Pipeline:
    """What all calls of an embedder share."""

    reader: PassageReader
    tokenizing: Chores
    submit: Callable[[np.ndarray], Future[Outputs]]
    pool: Callable[[Outputs, int], np.ndarray]
    """From a request's outputs, and the length of its prompt."""
    dimensions: int
    slots: int
    most_requests: int

    def has_room(self, requests: int, tokens: int) -> bool:
        """For a further request of one call. Another caller waits behind no more than this."""
        is_light = requests < self.slots or tokens < self.slots * _TOKENS_FOR_A_SLOT
        return is_light and requests < self.most_requests


class Embedding:
    """No event loop takes part: the thread that ends a request pools it, and submits the next."""

    def __init__(self, pipeline: Pipeline, texts: list[object], truncate: bool) -> None:
        self._pipeline, self._texts, self._truncate = pipeline, texts, truncate
        self._ids: list[np.ndarray] = []
        self._vectors = np.empty((len(texts), pipeline.dimensions), np.float32)
        self._lock = threading.Lock()
        self._waiting: list[int] = []
        self._running: dict[int, Future[Outputs] | None] = {}
        self._running_tokens = 0
        self.result: Future[Embeddings] = Future(lambda: True)
        self.result._listen(None, self._stop)

    def start(self) -> Future[Embeddings]:
        self._pipeline.tokenizing.start(partial(self._guarded, self._tokenize))
        return self.result

    def _guarded(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            if not self.result.done():
                step(*arguments)
        except BaseException as error:
            self.result._fail(error)

    def _tokenize(self) -> None:
        """All before any runs, so that a bad text costs no inference."""
        tokens = 0
        while (index := len(self._ids)) < len(self._texts):
            if tokens >= _TOKENS_IN_A_TURN or self.result.done():
                self.start()
                return
            try:
                self._ids.append(self._pipeline.reader.read(self._texts[index], self._truncate))
            except InputError as error:
                raise InputError(f"text {index}: {error}") from None
            tokens += len(self._ids[-1])
        # Equal lengths merge best. The longest go first, so that the threads end together.
        self._waiting = sorted(range(len(self._ids)), key=lambda index: len(self._ids[index]))
        self._advance()

    def _advance(self) -> None:
        while (index := self._take()) is not None:
            request = self._running[index] = self._pipeline.submit(self._ids[index])
            if not request._listen(None, partial(self._guarded, self._on_done, index, request)):
                self._collect(index, request)
            elif self.result.done():  # too late for `_stop` to have seen it
                request.cancel()
        with self._lock:
            is_complete = not (self._waiting or self._running)
        if is_complete:
            self.result._succeed(Embeddings(self._vectors, sum(map(len, self._ids))))

    def _take(self) -> int | None:
        with self._lock:
            has_room = self._pipeline.has_room(len(self._running), self._running_tokens)
            if self.result.done() or not (self._waiting and has_room):
                return None
            index = self._waiting.pop()
            self._running[index] = None
            self._running_tokens += len(self._ids[index])
            return index

    def _on_done(self, index: int, request: Future[Outputs]) -> None:
        self._collect(index, request)
        self._advance()

    def _collect(self, index: int, request: Future[Outputs]) -> None:
        prompt_length = self._pipeline.reader.prompt_length * isinstance(self._texts[index], str)
        self._vectors[index] = self._pipeline.pool(request._outcome(), prompt_length)
        with self._lock:
            del self._running[index]
            self._running_tokens -= len(self._ids[index])

    def _stop(self) -> None:
        # The last first, or each would start as the one before it is cancelled.
        for request in reversed(self._running.copy().values()):
            if request is not None:
                request.cancel()
