"""Text to token ids and back, on either generation of the `tokenizers` package."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calrt_async.errors import InputError, ModelError, UnsupportedError

LONGEST_TOKEN = 256
"""In characters. A text that cannot fit even in such tokens is not worth tokenizing."""

_LONG_TEXT = 2048
_REMEMBERED = 4096
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a visible byte as itself, and the others as letters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def tokenizers_package() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise UnsupportedError(
            "a text model needs an extra: pip install 'calrt-async[text]'"
        ) from error
    return tokenizers


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, path: Path) -> None:
        package = tokenizers_package()
        try:
            tokenizer = package.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            if hasattr(tokenizer, "compile"):  # from version 1
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except BaseException as error:  # A panic of its Rust code is no `Exception`.
            raise ModelError(f"{str(path)!r} is not a usable tokenizer: {error}") from error
        self._tokenizer = tokenizer
        # A token is decoded alone three times, and each call may hand the GIL to another thread.
        self._alone = functools.lru_cache(_REMEMBERED)(lambda token: tokenizer.decode([token]))

    @property
    def size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def id_of(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(name)

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """`framed` adds what the tokenizer puts around any text, such as a first token."""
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
            or bool(self._tokenizer.decode([token], skip_special_tokens=False))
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
        return self._tokenizer.decode([after, token])[len(self._alone(after)) :].encode()
