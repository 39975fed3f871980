"""A model's regular expressions. They are RE2's, and none may take long whatever the text.

Python's own engine can backtrack for ever, holding the GIL. But it gives a token in a twentieth of
the time that a call into RE2 takes, so it gets the plain patterns on which it cannot go back.
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, Final, NamedTuple

from calrt_async.errors import InputError, ModelError
from calrt_async.ops.extras import import_extra

# One character, in the spellings that mean the same to both engines.
_ESCAPED: Final = r"\\(?:[wdWDtnr]|[ -/:-@\[-`{-~])"
_LISTED: Final = rf"(?:[^\\\[\]\-&~|^]-[^\\\[\]\-&~|^]|[^\\\[\]\-&~|^]|{_ESCAPED})"
_CHARACTER: Final = rf"(?:\[\^?{_LISTED}++\]|{_ESCAPED}|\\[sS]|[^\\\[\](){{}}.*+?|^$])"
_REPEATED: Final = r"(?:\+|\{[1-9],\})"
_RUN: Final = rf"(?P<one>{_CHARACTER})(?P=one)*{_REPEATED}|\\b(?:\\w)+{_REPEATED}\\b"
_PLAIN: Final = rf"{_RUN}|{_CHARACTER}+"
_LONGEST_PLAIN: Final = 256
_BLANKS: Final = {r"\s": r"[\t\n\f\r ]", r"\S": r"[^\t\n\f\r ]"}  # Python's also has \v

# One search is linear, but a pattern can make each of a text's searches read on to its end.
_FREE_SECONDS: Final = 1.0
_SECONDS_A_BYTE: Final = 50e-6  # twenty times what the slowest honest pattern takes
_SEARCHES_A_LOOK: Final = 16  # at the clock, which is a system call


def compile_re2(pattern: str, *, longest: bool = False) -> Any:
    re2 = import_extra("re2")
    options = re2.Options()
    options.log_errors, options.longest_match, options.never_capture = False, longest, True
    try:
        return re2.compile(pattern, options)
    except (re2.error, UnicodeEncodeError) as error:
        raise ModelError(f"{pattern!r} is not an RE2 pattern: {error}") from error


class Run(NamedTuple):
    """As many bytes of UTF-8 as follow one another, if they make enough characters."""

    members: list[bool]
    least: int


class PlainPattern:
    """A run of one kind of character, or a few in turn. No match lies inside a shorter one."""

    def __init__(self, pattern: str) -> None:
        spelt = re.sub(r"\\.", lambda escape: _BLANKS.get(escape[0], escape[0]), pattern)
        self._pattern, self._expression = pattern, re.compile(spelt, re.ASCII)

    def as_run(self, *, or_one: bool = False) -> Run | None:
        """None if it matches something else, or tells apart characters beyond ASCII."""
        is_one = or_one and re.fullmatch(_CHARACTER, self._pattern)
        if not self._pattern.isascii() or not (is_one or re.fullmatch(_RUN, self._pattern)):
            return None
        matches, enough = self._expression.match, 2 * _LONGEST_PLAIN
        members = [bool(matches(chr(code) * enough)) for code in range(256)]
        sample = chr(members.index(True)) if any(members) else ""
        return Run(members, next((n for n in range(1, enough) if matches(sample * n)), 1))

    def find_all(self, texts: list[str], least: int) -> list[list[str]]:
        """Each text's matches of at least `least` characters."""
        rows = list(map(self._expression.findall, texts))
        return rows if least == 1 else [[x for x in row if len(x) >= least] for row in rows]

    def split_all(self, rows: list[list[str]], least: int) -> list[list[str]]:
        """Each row's texts, cut at every match into pieces of at least `least` characters."""
        split = self._expression.split
        return [[x for text in row for x in split(text) if len(x) >= least] for row in rows]


class Re2Pattern:
    """Like `PlainPattern`, for any other. Of the leftmost matches it takes the longest."""

    def __init__(self, pattern: str) -> None:
        self._expression = compile_re2(pattern, longest=True)

    def find_all(self, texts: list[str], least: int) -> list[list[str]]:
        search = self._timed_search(texts)
        return [list(_matches(search, _utf8(text), least)) for text in texts]

    def split_all(self, rows: list[list[str]], least: int) -> list[list[str]]:
        search = self._timed_search([text for row in rows for text in row])
        return [
            [x for text in row for x in _gaps(search, _utf8(text)) if len(x) >= least]
            for row in rows
        ]

    def _timed_search(self, texts: list[str]) -> "_Search":
        seconds = _FREE_SECONDS + _SECONDS_A_BYTE * sum([len(_utf8(text)) + 1 for text in texts])
        deadline, searches = time.thread_time() + seconds, count()

        def search(text: bytes, start: int) -> tuple[int, int] | None:
            if next(searches) % _SEARCHES_A_LOOK == 0 and time.thread_time() > deadline:
                raise InputError(
                    f"pattern {self._expression.pattern!r} takes too long on this text"
                )
            match = self._expression.search(text, start)
            return match and match.span()

        return search


Pattern = PlainPattern | Re2Pattern
_Search = Callable[[bytes, int], tuple[int, int] | None]


def compile_pattern(pattern: str) -> Pattern:
    if len(pattern) <= _LONGEST_PLAIN and re.fullmatch(_PLAIN, pattern):
        with contextlib.suppress(re.error):  # such as a backward range, which RE2 will also refuse
            return PlainPattern(pattern)
    return Re2Pattern(pattern)


def _matches(search: _Search, text: bytes, least: int) -> Iterator[str]:
    start = 0
    while start < len(text) and (span := search(text, start)):
        token = text[span[0] : span[1]].decode(errors="replace")
        if len(token) >= least:
            yield token
        start = span[1] if len(token) >= least else _next_character(text, span[0])


def _gaps(search: _Search, text: bytes) -> Iterator[str]:
    start = 0
    while start < len(text):
        first, end = search(text, start) or (len(text), len(text))
        yield text[start:first].decode(errors="replace")
        start = end if end > first else _next_character(text, end)


def _next_character(text: bytes, place: int) -> int:
    place += 1
    while place < len(text) and text[place] & 0xC0 == 0x80:
        place += 1
    return place


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a string is not valid Unicode: {error}") from error
