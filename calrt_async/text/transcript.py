"""An answer's text as its tokens come: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from calrt_async.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Transcript:
    """A token costs the same however long the answer has become."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], after: int | None) -> None:
        """`after` is the token that the answer continues, unless it starts a text of its own."""
        self.stopped = False
        """Whether a stop string has come."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._previous = after
        self._characters = _Utf8Decoder("replace")
        self._held = ""

    def add(self, token: int | None, *, last: bool) -> str:
        """The text that is now certain. The `last` call also gives up all that was held back."""
        spelling = b""
        if token is not None and not self._tokenizer.is_silent(token):
            spelling = self._tokenizer.spell(token, self._previous)
            self._previous = token
        text = self._held + self._characters.decode(spelling, last)
        if not self._stops:
            return text
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        certain = len(text) if last else min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


def _possible_start(text: str, stop: str) -> int:
    """From where the rest of `text` could grow into `stop`. Its length, if from nowhere."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
