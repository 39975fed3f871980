"""From the texts that a caller gives an embedder to their token ids."""

import numbers
from collections.abc import Sequence

import numpy as np

from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.text.folder import Files
from calrt_async.text.tokenizer import LONGEST_TOKEN, Tokenizer

Texts = Sequence[str] | Sequence[Sequence[int]] | np.ndarray

_MOST_TOKENS = 32_768  # if the folder sets no limit


def accept_texts(texts: object) -> list[object]:
    """The quick part of the check. The list is a copy."""
    is_array = isinstance(texts, np.ndarray) and texts.ndim > 0
    if not (is_array or isinstance(texts, Sequence)) or isinstance(texts, str | bytes | bytearray):
        raise InputError(
            f"texts must be a list of strings or of lists of token ids, not {type(texts).__name__}"
        )
    return list(texts)  # type: ignore[call-overload]


def _default_prompt(files: Files) -> str:
    name = files.setting("config_sentence_transformers", "default_prompt_name")
    if name is None:
        return ""
    prompt = files.setting("config_sentence_transformers", "prompts", str(name))
    if not isinstance(prompt, str):
        raise ModelError(
            f"{files.label}: default_prompt_name {name!r:.80} is not among its prompts"
        )
    return prompt


class PassageReader:
    """Any thread may use it."""

    def __init__(self, files: Files) -> None:
        if files.setting("sentence_bert_config", "modality_config", "message"):
            raise UnsupportedError(f"{files.label} embeds through a chat template")
        limits = files.length("tokenizer_config", "model_max_length"), files.positions()
        self.max_tokens = files.length("sentence_bert_config", "max_seq_length") or min(
            filter(None, limits), default=_MOST_TOKENS
        )
        lowers = files.setting("sentence_bert_config", "do_lower_case")
        if not isinstance(lowers, bool | None):
            raise ModelError(f"{files.label}: do_lower_case must be true or false: {lowers!r:.80}")
        self._lowers = lowers
        self._keeps_end = files.setting("tokenizer_config", "truncation_side") == "left"
        self._prompt = _default_prompt(files)
        self._tokenizer = Tokenizer(files.fetch_tokenizer())
        self._frame: tuple[int, int] | None = None
        self.prompt_length = 0
        """The tokens that come before a string's own, if there is a prompt."""
        if self._prompt:
            prompt = self._cased(self._prompt[: self.max_tokens * LONGEST_TOKEN])
            ids = self._tokenizer.encode(prompt, framed=True)
            self.prompt_length = len(ids) - self._frame_of(prompt, ids)[1]

    def read(self, text: object, truncate: bool) -> np.ndarray:
        """This may take long."""
        ids = self._encode(text, truncate) if isinstance(text, str) else self._check(text, truncate)
        if not ids:
            raise InputError("it has no tokens")
        return np.array(ids, np.int64)

    def _encode(self, text: str, truncate: bool) -> list[int]:
        most = self.max_tokens * LONGEST_TOKEN
        if len(text) > most and not truncate:
            raise self._too_long(f"{len(text):,} characters")
        text = self._cased(self._prompt + text[self._kept(len(text), most)])
        ids = self._tokenizer.encode(text, framed=True)
        if len(ids) <= self.max_tokens:
            return ids
        if not truncate:
            raise self._too_long(f"{len(ids):,} tokens")
        opening, closing = self._frame_of(text, ids)
        body = ids[opening : len(ids) - closing]
        body = body[self._kept(len(body), max(self.max_tokens - opening - closing, 0))]
        return ids[:opening] + body + ids[len(ids) - closing :]

    def _check(self, ids: object, truncate: bool) -> list[int]:
        if isinstance(ids, np.ndarray):
            ids = ids.tolist()
        if not isinstance(ids, list | tuple | range):
            raise InputError(
                f"it must be a string or a list of token ids, not {type(ids).__name__}"
            )
        if len(ids) > self.max_tokens and not truncate:
            raise self._too_long(f"{len(ids):,} tokens")
        kept = list(ids[self._kept(len(ids), self.max_tokens)])
        for kind in {*map(type, kept)}:
            if kind is bool or not issubclass(kind, numbers.Integral):
                raise InputError(f"a token id must be a whole number, not {kind.__name__}")
        if kept and not 0 <= min(kept) <= max(kept) < self._tokenizer.size:
            raise InputError(f"it has a token id outside 0 to {self._tokenizer.size - 1}")
        return kept

    def _cased(self, text: str) -> str:
        return text.lower() if self._lowers else text

    def _kept(self, length: int, most: int) -> slice:
        return slice(max(length - most, 0), None) if self._keeps_end else slice(most)

    def _frame_of(self, text: str, ids: list[int]) -> tuple[int, int]:
        """How many tokens the tokenizer puts before and after a text, which is the same for all."""
        if self._frame is not None:
            return self._frame
        bare = self._tokenizer.encode(text, framed=False)
        added = len(ids) - len(bare)
        starts = (at for at in range(added, 0, -1) if ids[at : at + len(bare)] == bare)
        opening = next(starts, 0)
        if bare:
            self._frame = opening, added - opening
        return opening, added - opening

    def _too_long(self, size: str) -> InputError:
        return InputError(f"it has {size}, but the model takes at most {self.max_tokens:,} tokens")
