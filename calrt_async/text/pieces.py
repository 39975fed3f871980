"""What a generator gives, and the line on which it travels to the reader."""

from collections import deque
from typing import Literal

import attrs

from calrt_async.scheduler.future import Future

FinishReason = Literal["stop", "length"]

MAX_UNREAD = 256
"""A stream whose reader is so many pieces behind pauses, until half of them have been read."""


@attrs.frozen
class Piece:
    """One token of an answer."""

    token: int
    text: str
    """What is now certain of the text. It may be empty, or include what earlier tokens spelt."""
    finish_reason: FinishReason | None
    """Only the last piece has one."""


@attrs.frozen
class Answer:
    text: str
    tokens: list[int]
    """All that were generated, including the one that ended the answer."""
    finish_reason: FinishReason
    """ "stop" for an end token or a stop string; "length" for `max_tokens` or a full context."""
    prompt_length: int
    """In tokens."""
    reused_length: int
    """How many of those were not computed again, since an earlier answer had left their cache."""


class Outbox:
    """Pieces from the scheduler to a reader. Neither takes a lock, or waits for the other."""

    def __init__(self) -> None:
        self.pieces: deque[Piece] = deque()
        self.full = False
        self.news: Future[None] = Future()
        """Settles at the next change. Take it before looking for one."""

    def put(self, piece: Piece) -> None:
        # Set first, so that the reader is sure to see it once it has taken this piece.
        if len(self.pieces) + 1 >= MAX_UNREAD:
            self.full = True
        self.pieces.append(piece)

    def has_room_again(self) -> bool:
        """For the reader, after each piece. If so, it has to tell the scheduler."""
        if self.full and len(self.pieces) <= MAX_UNREAD // 2:
            self.full = False
            return True
        return False

    def announce(self) -> None:
        news, self.news = self.news, Future()
        news._succeed(None)
