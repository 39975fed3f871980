"""A loaded text generator."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from calrt_async.core.arguments import whole_number
from calrt_async.core.collector import return_freed_memory
from calrt_async.core.graph import ModelSource
from calrt_async.errors import ClosedError, InputError, UnsupportedError
from calrt_async.scheduler.chores import Chores
from calrt_async.scheduler.future import Future
from calrt_async.text.decoder import Decoder, Signature
from calrt_async.text.folder import Folder
from calrt_async.text.generation import Generation
from calrt_async.text.last_position import with_last_logits
from calrt_async.text.pieces import Answer, Outbox
from calrt_async.text.prompts import Chat, Prompt, PromptReader
from calrt_async.text.scheduler import TokenScheduler
from calrt_async.text.settings import SettingArguments, Settings
from calrt_async.text.stream import Stream
from calrt_async.text.tokenizer import Tokenizer, tokenizers_package
from calrt_async.text.transcript import Transcript

if TYPE_CHECKING:
    from calrt_async.api.model import Model
    from calrt_async.scheduler.stats import Stats

_MAX_CONCURRENT_PROMPTS = 4


class Generator:
    """A language model with its tokenizer. `Runtime.load_generator` makes it.

    Any thread and any event loop may use it, and all their streams are batched together. It stays
    loaded until `unload`, until its runtime closes, or until nothing refers to it or its streams.
    """

    def __init__(
        self,
        model: Model,
        signature: Signature,
        folder: Folder,
        tokenizer: Tokenizer,
        cache_bytes: int,
        queue_size: int,
    ) -> None:
        try:
            stepper = model._stepper(signature.pairs)
        except InputError as error:
            raise UnsupportedError(
                f"{folder.file!r} takes no cache, as in `past_key_values.*`; export it with one"
            ) from error
        self._model = model
        self._queue_size = queue_size
        self._scheduler = TokenScheduler(Decoder(stepper, signature), cache_bytes)
        self._tokenizer = tokenizer
        self._prompts = PromptReader(folder, tokenizer, signature.vocabulary)
        self._context_length = folder.context_length
        self._ends = {*folder.end_tokens}
        if (end := tokenizer.id_of(folder.special_tokens.get("eos_token", ""))) is not None:
            self._ends.add(end)
        self._numbers = itertools.count()
        self._unfinished: set[Future[Answer]] = set()
        self._tokenizing = Chores("calrt-tokenize", _MAX_CONCURRENT_PROMPTS)

    @property
    def name(self) -> str:
        """That of its folder or repository."""
        return self._model.name

    @property
    def context_length(self) -> int | None:
        """The most tokens in a prompt and its answer together, if the folder says."""
        return self._context_length

    @property
    def closed(self) -> bool:
        return self._model.closed

    @property
    def ready(self) -> bool:
        """Whether it is loaded, and has a device that is not lost."""
        return self._model.ready

    @property
    def queue_full(self) -> bool:
        """Whether `queue_size` answers wait to begin. More may; this is for shedding load."""
        return self._waiting_and_running()[0] >= self._queue_size

    def stream(self, prompt: Prompt, **settings: Unpack[SettingArguments]) -> Stream:
        """Start an answer, and return the stream of its pieces.

        Bad arguments raise `InputError` here. What only tokenizing can find, such as a text that
        is too long, is raised in the place of the first piece.

        Args:
            prompt: A string to continue, a list of `{"role", "content"}` messages, or token ids.
            max_tokens: The most to generate. By default, until the context is full.
            temperature: 0 takes the likeliest token. That is the default, unless `top_k`, `top_p`
                or `seed` is given; then it is 1.
            top_k: Draw among so many of the likeliest tokens.
            top_p: Draw among the fewest whose probabilities add up to this.
            presence_penalty: From -2 to 2. Taken off the logit of each token in the answer so far.
            frequency_penalty: The same, for each time that the token has come.
            seed: Makes the draws repeatable.
            stop: Strings that end the answer, and are left out of it.
            ignore_eos: Go on past the model's end tokens.
        """
        generation = self._new(settings, outbox := Outbox())
        resume = partial(self._scheduler.resume, generation)
        stream = Stream(generation.answer, outbox, resume, self._check_open)
        with _cancelling_on_error(generation):
            self._start(generation, prompt)
        return stream

    async def generate(self, prompt: Prompt, **settings: Unpack[SettingArguments]) -> Answer:
        """The whole answer, with the arguments of `stream`. Cancelling the call stops the work."""
        with _cancelling_on_error(generation := self._new(settings, None)):
            answer = self._start(generation, prompt)
        return await answer

    def generate_sync(
        self, prompt: Prompt, *, timeout: float | None = None, **settings: Unpack[SettingArguments]
    ) -> Answer:
        """Like `generate`, but blocking. A timeout (`TimeoutError`) or Ctrl-C stops the work."""
        with _cancelling_on_error(generation := self._new(settings, None)):
            return self._start(generation, prompt).result(timeout)

    def stats(self) -> Stats:
        """Those of its model, to which each token and each chunk of a prompt is a request."""
        return self._model.stats()

    def unload(self) -> Future[None]:
        """End unfinished answers with `ClosedError`, and free the model and the caches.

        Await the future, or call its `result`, to wait until the model's memory is free.
        """
        unloading = self._model.unload(cancel=True)
        self._end_answers()
        return unloading

    def __repr__(self) -> str:
        return repr(self._model).replace("Model", "Generator", 1)

    def _waiting_and_running(self) -> tuple[int, int]:
        unfinished = len(self._unfinished)
        running = min(self._scheduler.running, unfinished)  # It hears of a cancellation later.
        return unfinished - running, running

    def _end_answers(self) -> None:
        """For when the model has been closed, which streams without a step would not notice."""
        for answer in self._unfinished.copy():
            answer._fail(ClosedError(self._model._queue.closed))
        self._scheduler.drop_spares()

    def _new(self, settings: SettingArguments, outbox: Outbox | None) -> Generation:
        return Generation(next(self._numbers), Settings(**settings), outbox)

    def _start(self, generation: Generation, prompt: Prompt) -> Future[Answer]:
        self._check_open()
        accepted, answer = self._prompts.accept(prompt), generation.answer
        answer._listen(None, partial(self._unfinished.discard, answer))
        self._unfinished.add(answer)
        self._check_open()  # again, or it could slip in behind `_end_answers`
        if isinstance(accepted, list):
            self._begin(generation, accepted)
        else:
            self._tokenizing.start(partial(self._begin, generation, accepted))
        return answer

    def _begin(self, generation: Generation, prompt: str | Chat | list[int]) -> None:
        if generation.answer.done():
            return
        try:
            ids = prompt if isinstance(prompt, list) else self._prompts.encode(prompt)
            after = None if isinstance(prompt, Chat) else self._tokenizer.last_spoken(ids)
        except Exception as error:
            generation.answer._fail(error)
            return
        transcript = Transcript(self._tokenizer, generation.settings.stops, after)
        generation.begin(ids, transcript, self._ends, self._context_length)
        self._scheduler.add(generation)

    def _check_open(self) -> None:
        self._model._dispatcher.check_open(self._model._queue)


@contextlib.contextmanager
def _cancelling_on_error(generation: Generation) -> Iterator[None]:
    try:
        yield
    except BaseException:
        generation.answer.cancel()
        raise


def load_generator(
    source: str | os.PathLike[str],
    file: str | os.PathLike[str] | None,
    cache_bytes: Any,
    queue_size: Any,
    read: Callable[[Path, str], ModelSource],
    load: Callable[[ModelSource], Model],
) -> Generator:
    cache_bytes = whole_number("cache_bytes", cache_bytes)
    queue_size = whole_number("queue_size", queue_size)
    tokenizers_package()  # before any download
    folder = Folder(source, file)
    tokenizing = Chores("calrt-load").start(partial(Tokenizer, folder.tokenizer))
    decoder = read(folder.model, folder.name)
    signature = Signature(decoder.graph, folder.tensor_names)
    model = load(with_last_logits(decoder, signature.logits))
    try:
        return Generator(model, signature, folder, tokenizing.result(), cache_bytes, queue_size)
    except BaseException:
        model.unload()
        raise
    finally:
        return_freed_memory()  # Building a tokenizer leaves tens of MiB free in its thread's heap.
