"""One answer in the making."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from calrt_async.scheduler.future import Future
from calrt_async.text.chunking import Chunking
from calrt_async.text.pieces import Answer, FinishReason, Outbox, Piece
from calrt_async.text.settings import Settings
from calrt_async.text.transcript import Transcript


class Generation:
    """Others only read the outbox and wait for or cancel `answer`; the rest is the scheduler's."""

    chunking: Chunking
    prompt_length: int
    longest: float
    """The most tokens that it may reach, with the prompt."""
    _transcript: Transcript
    _ends: Collection[int]

    def __init__(self, number: int, settings: Settings, outbox: Outbox | None) -> None:
        self.number = number
        """Its place in the order of arrival."""
        self.outbox = outbox
        self.answer: Future[Answer] = Future(lambda: True)
        if outbox is not None:
            self.answer._listen(None, outbox.announce)
        self.tokens: list[int] = []
        """The prompt, and what has been generated."""
        self.state: Any = None
        self.seen = 0
        """How many of the tokens the state has seen."""
        self.reused = 0
        self.restarted_at = 0
        """Its length when a failure last made it start again."""
        self.step: Future[Any] | None = None
        self.finish_reason: FinishReason | None = None
        self.settings = settings
        self._texts: list[str] = []

    def begin(
        self, prompt: list[int], transcript: Transcript, ends: Collection[int], context: int | None
    ) -> None:
        self.tokens, self.prompt_length = prompt, len(prompt)
        self._transcript = transcript
        self._ends = () if self.settings.ignore_eos else ends
        self.longest = min(
            len(prompt) + (self.settings.max_tokens or math.inf), context or math.inf
        )

    @property
    def is_ahead_of_reader(self) -> bool:
        return self.outbox is not None and self.outbox.full

    def extend(self, logits: np.ndarray) -> None:
        token = self.settings.sampler.choose(self.settings.penalties.apply(logits))
        self.settings.penalties.note(token)
        self.tokens.append(token)
        is_end, is_full = token in self._ends, len(self.tokens) >= self.longest
        text = self._transcript.add(None if is_end else token, last=is_end or is_full)
        if is_end or self._transcript.stopped:
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"
        self._texts.append(text)
        if self.outbox is not None:
            self.outbox.put(Piece(token, text, self.finish_reason))

    def deliver(self) -> None:
        """Wake whoever waits for what `extend` has made."""
        if self.finish_reason is not None:
            text, tokens = "".join(self._texts), self.tokens[self.prompt_length :]
            answer = Answer(text, tokens, self.finish_reason, self.prompt_length, self.reused)
            self.answer._succeed(answer)
        elif self.outbox is not None:
            self.outbox.announce()
