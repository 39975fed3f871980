"""OpenAI's answers, whole and in chunks, apart from any HTTP machinery."""

import base64
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from calrt_async import Answer, Embeddings, Piece
from calrt_async.serve import tensor_data
from calrt_async.serve.documents import LONGEST_JSON_NUMBER, json_object

# In ASCII, since some clients end an event's line at any character that Unicode calls a break.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def usage_of(answers: Sequence[Answer], draws: int) -> dict[str, Any]:
    """A prompt counts once, however many answers were drawn for it."""
    prompt = sum(answer.prompt_length for answer in answers[::draws])
    cached = sum(answer.reused_length for answer in answers[::draws])
    completion = sum(len(answer.tokens) for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


class CompletionReply:
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, include_usage: bool) -> None:
        identity = f"{self._PREFIX}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._chunk_head: dict[str, Any] = self._head | {"object": self._CHUNK}
        if include_usage:
            self._chunk_head["usage"] = None

    def whole(self, answers: Sequence[Answer], usage: dict[str, Any]) -> bytes:
        choices = [
            _choice(index, self._text(answer.text), answer.finish_reason)
            for index, answer in enumerate(answers)
        ]
        fields = {"object": self._WHOLE, "choices": choices, "usage": usage}
        return _encode(self._head | fields).encode()

    def opening(self, index: int) -> list[bytes]:
        """The chunks that come before a choice's text."""
        return []

    def chunks(self, index: int, piece: Piece) -> list[bytes]:
        if not piece.text and not piece.finish_reason:
            return []
        return [self._chunk(index, {"text": piece.text}, piece.finish_reason)]

    def usage_chunk(self, usage: dict[str, Any]) -> bytes:
        return _encode(self._chunk_head | {"choices": [], "usage": usage}).encode()

    def _text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _chunk(self, index: int, content: dict[str, Any], reason: str | None = None) -> bytes:
        return _encode(self._chunk_head | {"choices": [_choice(index, content, reason)]}).encode()


class ChatReply(CompletionReply):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> list[bytes]:
        return [self._chunk(index, {"delta": {"role": "assistant", "content": ""}})]

    def chunks(self, index: int, piece: Piece) -> list[bytes]:
        chunks = [self._chunk(index, {"delta": {"content": piece.text}})] if piece.text else []
        if piece.finish_reason:
            chunks.append(self._chunk(index, {"delta": {}}, piece.finish_reason))
        return chunks

    def _text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}


def _choice(index: int, content: dict[str, Any], reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def embeddings_bytes(embeddings: Embeddings, form: str) -> int:
    """The most that the vectors and their encoded form take together."""
    vectors = embeddings.vectors
    return vectors.nbytes + vectors.size * (LONGEST_JSON_NUMBER if form == "float" else 6)


def embeddings_reply(model: str, embeddings: Embeddings, form: str) -> bytes:
    entries = []
    for index, vector in enumerate(embeddings.vectors):
        if form == "float":
            text = tensor_data.to_json(vector)
        else:
            text = b'"%b"' % base64.b64encode(tensor_data.to_binary(vector))
        entries.append(json_object({"object": "embedding", "index": index}, b"embedding", text))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), embeddings.token_count)
    head = {"object": "list", "model": model, "usage": usage}
    return json_object(head, b"data", b"[%b]" % b",".join(entries))
