"""From what a caller gives as a prompt to its token ids."""

import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from calrt_async.errors import InputError
from calrt_async.text.folder import Folder
from calrt_async.text.template import ChatTemplate
from calrt_async.text.tokenizer import Tokenizer

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray

_LONGEST_TOKEN = 256
"""In characters. A text that cannot fit even in such tokens is not worth tokenizing."""


class PromptTooLong(InputError):
    """It does not fit in the model's context."""


@attrs.frozen
class Chat:
    messages: list[dict[str, Any]]


class PromptReader:
    def __init__(self, folder: Folder, tokenizer: Tokenizer, vocabulary: int | None) -> None:
        self._label = folder.label
        self._context_length = folder.context_length
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary or tokenizer.size
        self._special_tokens = folder.special_tokens
        self._source = folder.chat_template
        self._template: ChatTemplate | None = None

    def accept(self, prompt: object) -> str | Chat | list[int]:
        """Check and copy a prompt, which is quick. Ids come back ready to use."""
        if isinstance(prompt, str):
            return prompt
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise InputError(
                "a prompt is a string, a list of messages or a list of token ids, "
                f"not {type(prompt).__name__}"
            )
        if prompt and isinstance(prompt[0], Mapping):
            return self._accept_chat(prompt)
        self._check_length(len(prompt))
        for kind in {*map(type, prompt)}:
            if kind is bool or not issubclass(kind, numbers.Integral):
                raise InputError(f"a token id must be a whole number, not {kind.__name__}")
        return self._check_ids([*map(int, prompt)])

    def encode(self, prompt: str | Chat) -> list[int]:
        """This may take long."""
        text = self.render(prompt) if isinstance(prompt, Chat) else prompt
        if self._context_length and len(text) > self._context_length * _LONGEST_TOKEN:
            raise PromptTooLong(
                f"the prompt has {len(text):,} characters, "
                f"far past the model's context of {self._context_length:,} tokens"
            )
        # A template writes the first token itself, and so may whoever has applied one by hand.
        ids = self._tokenizer.encode(text, framed=isinstance(prompt, str))
        first = self._special_tokens.get("bos_token")
        if isinstance(prompt, str) and first and ids[:2] == 2 * [self._tokenizer.id_of(first)]:
            del ids[0]
        self._check_length(len(ids))
        return self._check_ids(ids)

    def render(self, chat: Chat) -> str:
        return self.template().render(chat.messages)

    def template(self) -> ChatTemplate:
        if self._template is None:  # not at the load, which a faulty template should not fail
            self._template = ChatTemplate(self._source or "", self._special_tokens)
        return self._template

    def _accept_chat(self, messages: Sequence[Any]) -> Chat:
        if not self._source:
            raise InputError(
                f"{self._label} has no chat template, in chat_template.jinja or "
                "tokenizer_config.json, so it takes a string but no messages"
            )
        for index, message in enumerate(messages):
            for key in ("role", "content"):
                if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                    raise InputError(f"message {index} needs a string as its {key!r}")
        try:  # A template is given plain data, and none of the application's objects.
            return Chat(json.loads(json.dumps([dict(message) for message in messages])))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"messages may hold only what JSON can: {error}") from error

    def _check_length(self, length: int) -> None:
        if not length:
            raise InputError("the prompt is empty")
        if self._context_length and length >= self._context_length:
            raise PromptTooLong(
                f"the prompt has {length:,} tokens, which leaves no room for an answer "
                f"in the model's context of {self._context_length:,}"
            )

    def _check_ids(self, ids: list[int]) -> list[int]:
        for extreme in (min(ids), max(ids)):
            if not 0 <= extreme < self._vocabulary:
                raise InputError(
                    f"the token id {extreme} is outside the model's 0 to {self._vocabulary - 1}"
                )
        return ids
