"""Which streams take a step, and with how many tokens. The dispatcher merges steps into batches.

It has no thread or loop of its own. Whichever thread brings an event acts on it, unless another is
at work and so takes it over. The worker that ends a step thus samples, and submits the next.
"""

import bisect
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import attrs

from calrt_async.errors import ClosedError, DeviceError, InputError
from calrt_async.scheduler.chores import Chores
from calrt_async.scheduler.future import Future
from calrt_async.scheduler.outputs import Outputs
from calrt_async.text.cache import Cache
from calrt_async.text.decoder import Decoder
from calrt_async.text.generation import Generation

MAX_RUNNING = 128
PROMPT_BUDGET = 256
"""The prompt tokens that may be under way at once, over all streams."""
SHARED_CHUNK = 128
"""The most that one prompt takes at a time while other streams run."""
_HEADROOM = 32
"""Positions that a newcomer must be able to grow by, or it would soon be preempted."""

_by_arrival = attrgetter("number")


class TokenScheduler:
    def __init__(self, decoder: Decoder, cache_bytes: int) -> None:
        self._decoder = decoder
        self._chunking = decoder.chunking
        self._cache = Cache(cache_bytes, decoder.nbytes)
        self._waiting: list[Generation] = []
        self._running: set[Generation] = set()
        self._paused: set[Generation] = set()
        self._prompts: deque[Generation] = deque()
        """Running streams that wait for their next chunk's turn."""
        self._chunks: dict[Generation, int] = {}
        """The sizes of those under way."""
        self._undelivered: deque[Generation] = deque()
        self._batch: object = None
        self._still_to_end = 0
        """How many more steps of that batch are about to be settled."""
        self._events: deque[Callable[[], object]] = deque()
        self._working = threading.Lock()
        self._chores = Chores("calrt-text", 1)

    @property
    def running(self) -> int:
        """How many streams need no place in the queue, as they take steps or await their reader."""
        return len(self._running) + len(self._paused)

    def add(self, generation: Generation) -> None:
        """It leaves again when its answer is settled, by whomever."""
        self._tell(self._enter, generation)

    def resume(self, generation: Generation) -> None:
        self._tell(self._unpause, generation)

    def drop_spares(self) -> None:
        self._tell(self._cache.drop_spares)

    def _tell(self, event: Callable[..., object], *arguments: object) -> None:
        """For an application's thread, which must neither be held up nor bring Ctrl-C in here."""
        self._events.append(partial(event, *arguments))
        with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is ending.
            self._chores.start(self._work)

    def _step_ended(self, generation: Generation, step: Future[Outputs], count: int) -> None:
        if step._error is not None:  # as when an application closes the runtime
            self._tell(self._advance, generation, step, count)
        else:
            self._events.append(partial(self._advance, generation, step, count))
            self._work()

    def _answer_settled(self, generation: Generation) -> None:
        if generation.answer._error is not None:
            self._tell(self._remove, generation)

    def _work(self) -> None:
        while self._events and self._working.acquire(blocking=False):
            try:
                while self._events:
                    self._events.popleft()()
                self._admit()
                self._feed_prompts()
                # A reader that wakes competes for the GIL, so the whole batch goes on first.
                if self._still_to_end <= 0 or not self._running:
                    self._deliver()
            except Exception as error:  # such as a MemoryError, which must leave nobody waiting
                for generation in (*self._running, *self._waiting, *self._undelivered):
                    generation.answer._fail(error)
            finally:
                self._working.release()

    # All that follows is called by the one thread that is at work.

    def _deliver(self) -> None:
        while self._undelivered:
            self._undelivered.popleft().deliver()

    def _count_off(self, outputs: Outputs) -> None:
        batch, size = self._decoder.batch_of(outputs)
        if batch is not self._batch:
            self._deliver()  # if the last one had a member that was cancelled, and so never ended
            self._batch, self._still_to_end = batch, size
        self._still_to_end -= 1

    def _enter(self, generation: Generation) -> None:
        generation.chunking = self._chunking
        if generation.answer._listen(self, partial(self._answer_settled, generation)):
            self._wait(generation)

    def _wait(self, generation: Generation) -> None:
        bisect.insort(self._waiting, generation, key=_by_arrival)

    def _unpause(self, generation: Generation) -> None:
        if generation in self._paused:
            self._paused.remove(generation)
            self._wait(generation)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < MAX_RUNNING:
            generation = self._waiting[0]
            length = len(generation.tokens)
            if self._cache.nbytes(length) > self._cache.limit:
                self._fail(generation, self._too_long(length))
                continue
            wanted = int(min(length + _HEADROOM, generation.longest - 1))
            if self._running and not self._cache.fits(wanted):
                return
            self._running.add(self._waiting.pop(0))
            # The last token is always fed, as its logits are needed.
            suits = partial(generation.chunking.suits, length=length)
            start = self._cache.best_start(generation, generation.tokens[:-1], suits)
            is_useful = generation.chunking.is_worth_reusing(start[0], length)
            generation.seen, generation.state = start if is_useful else (0, None)
            if length == generation.prompt_length:
                generation.reused = generation.seen
            self._proceed(generation)

    def _proceed(self, generation: Generation) -> None:
        length = len(generation.tokens)
        while not self._cache.reserve(generation, length):
            if self._cache.nbytes(length) > self._cache.limit:
                self._fail(generation, self._too_long(length))
                return
            # The oldest never gives way, so some stream always gets to its end.
            youngest = max(self._running, key=_by_arrival)
            self._start_again(youngest)
            if youngest is generation:
                return
        if length - generation.seen == 1:
            self._submit(generation, 1)
        else:
            self._prompts.append(generation)

    def _feed_prompts(self) -> None:
        while self._prompts:
            generation = self._prompts[0]
            most = PROMPT_BUDGET if len(self._running) == 1 else SHARED_CHUNK
            count = generation.chunking.next_count(generation.seen, len(generation.tokens), most)
            if self._chunks and sum(self._chunks.values()) + count > PROMPT_BUDGET:
                return
            self._chunks[self._prompts.popleft()] = count
            self._submit(generation, count)

    def _submit(self, generation: Generation, count: int) -> None:
        seen = generation.seen
        try:
            step = self._decoder.step(
                generation.tokens[seen : seen + count], seen, generation.state
            )
        except Exception as error:
            step = Future()
            step._fail(error)
        generation.step = step
        if not step._listen(self, ended := partial(self._step_ended, generation, step, count)):
            ended()

    def _advance(self, generation: Generation, step: Future[Outputs], count: int) -> None:
        if step._error is None:
            self._count_off(step._value)
        if step is not generation.step:
            return
        if generation.answer.done():  # Ctrl-C may have kept the news of that from us.
            self._remove(generation)
            return
        generation.step = None
        self._chunks.pop(generation, None)
        if step._error is not None:
            self._step_failed(generation, step._error, count)
            return
        outputs = step._value
        generation.state, generation.seen = outputs._state, generation.seen + count
        if generation.seen < len(generation.tokens):
            self._proceed(generation)
            return
        try:
            generation.extend(self._decoder.last_logits(outputs))
        except Exception as error:
            self._fail(generation, error)
            return
        self._undelivered.append(generation)
        if not generation.chunking.takes_chunks:  # It has shown what the others need.
            self._chunking = generation.chunking
        if generation.finish_reason is not None:
            self._stop(generation)
            self._cache.keep(generation.tokens[:-1], outputs._state)
        elif generation.is_ahead_of_reader:
            self._stop(generation)
            self._cache.set_aside(generation, generation.tokens[:-1], outputs._state)
            self._paused.add(generation)
        elif generation.chunking.suits(generation.seen, len(generation.tokens)):
            self._proceed(generation)
        else:
            self._start_again(generation)

    def _step_failed(self, generation: Generation, error: BaseException, count: int) -> None:
        """A device may have lost the states, or be full of spare ones. Tokens can remake them."""
        length = len(generation.tokens)
        if isinstance(error, DeviceError | ClosedError) and generation.restarted_at != length:
            generation.restarted_at = length
            self._cache.drop_spares()
            self._start_again(generation)
        elif isinstance(error, InputError) and generation.seen and count > 1:
            # Some graphs make a mask that fits only a whole prompt or a single token.
            generation.chunking = attrs.evolve(generation.chunking, takes_chunks=False)
            self._start_again(generation)
        else:
            self._fail(generation, error)

    def _start_again(self, generation: Generation) -> None:
        self._stop(generation)
        self._wait(generation)

    def _stop(self, generation: Generation) -> None:
        """End its step, and take its state and its memory from it."""
        step, generation.step, generation.state = generation.step, None, None
        if step is not None:
            step._forget(self)
            step.cancel()
        self._running.discard(generation)
        self._chunks.pop(generation, None)
        if generation in self._prompts:
            self._prompts.remove(generation)
        self._cache.release(generation)

    def _remove(self, generation: Generation) -> None:
        self._stop(generation)
        self._paused.discard(generation)
        index = bisect.bisect_left(self._waiting, generation.number, key=_by_arrival)
        if self._waiting[index : index + 1] == [generation]:
            del self._waiting[index]

    def _fail(self, generation: Generation, error: BaseException) -> None:
        self._remove(generation)
        generation.answer._fail(error)

    def _too_long(self, length: int) -> InputError:
        return InputError(
            f"a stream of {length:,} tokens needs {self._cache.nbytes(length):,} bytes of cache; "
            f"the generator's cache_bytes is {self._cache.limit:,}"
        )
