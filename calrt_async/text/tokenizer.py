"""Text to token ids and back, on either generation of the `tokenizers` package."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from calrt_async.core.extras import needing_extra
from calrt_async.errors import CalrtError, InputError, ModelError

LONGEST_TOKEN = 256
"""In characters. A text that cannot fit even in such tokens is not worth tokenizing."""

_LONG_TEXT = 2048
_REMEMBERED = 4096
_MOST_TOKENS = 10**7
_LARGE_NUMBER = re.compile(r":\s*[0-9]{8}")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a visible byte as itself, and the others as letters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def tokenizers_package() -> Any:
    with needing_extra("text", "a text model"):
        import tokenizers
    return tokenizers


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tokenizer = tokenizer = _guarded(path, _build, tokenizers_package(), path)
        self._decode = decode = partial(_guarded, path, tokenizer.decode)
        # A token is decoded alone three times, and each call may hand the GIL to another thread.
        self._alone = lru_cache(_REMEMBERED)(lambda token: decode([token]))

    @cached_property
    def size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def id_of(self, name: str) -> int | None:
        return _guarded(self._path, self._tokenizer.token_to_id, name)

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """`framed` adds what the tokenizer puts around any text, such as a first token."""
        return _guarded(self._path, self._encode, text, framed)

    def _encode(self, text: str, framed: bool) -> list[int]:
        try:
            text.encode()  # for its message about a lone surrogate
            if len(text) < _LONG_TEXT:
                return self._tokenizer.encode(text, add_special_tokens=framed).ids
            # Before version 1, only a batch lets go of the GIL.
            return self._tokenizer.encode_batch([text], add_special_tokens=framed)[0].ids
        except Exception as error:
            raise InputError(f"the text cannot be tokenized: {error}") from error

    def is_silent(self, token: int) -> bool:
        """Whether decoding skips it: a special token, or an id that only pads the model's table."""
        return not self._alone(token) and (
            self._tokenizer.id_to_token(token) is None
            or bool(self._decode([token], skip_special_tokens=False))
        )

    def last_spoken(self, tokens: Sequence[int]) -> int | None:
        return next((token for token in reversed(tokens) if not self.is_silent(token)), None)

    def spell(self, token: int, after: int | None) -> bytes:
        """The UTF-8 that a token adds to the text, which may be a part of a character.

        `after` is the last token that was not silent. Blanks between words depend on it.
        """
        alone = self._alone(token)
        is_fragment = "\ufffd" in alone
        name = self._tokenizer.id_to_token(token) if is_fragment or len(alone) <= 1 else ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            if is_fragment or after is not None:
                return bytes.fromhex(byte[1])
        elif is_fragment and all(letter in _BYTE_OF_LETTER for letter in name):
            return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        if after is None:
            return alone.encode()
        return self._decode([after, token])[len(self._alone(after)) :].encode()


def _guarded(path: Path, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Some faults of a file show only in use, as a panic of Rust code, which is no `Exception`."""
    try:
        return function(*arguments, **options)
    except (CalrtError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise ModelError(f"{str(path)!r} is not a usable tokenizer: {error}") from error


def _build(package: Any, path: Path) -> Any:
    text = path.read_text(encoding="utf-8-sig")
    _check_ids(text)
    tokenizer = package.Tokenizer.from_str(text)
    if hasattr(tokenizer, "compile"):  # from version 1
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _check_ids(text: str) -> None:
    """The package sizes tables by the highest id, and ends the process if memory runs out."""
    if not _LARGE_NUMBER.search(text):  # which spares nearly every file a second parse
        return
    saved = json.loads(text)
    vocabulary = saved["model"].get("vocab")
    ids = [*vocabulary.values()] if isinstance(vocabulary, dict) else []
    ids += [token["id"] for token in saved.get("added_tokens") or ()]
    if max(ids, default=0) >= _MOST_TOKENS:
        raise ValueError(f"it has the token id {max(ids):,}; ids must be under {_MOST_TOKENS:,}")
