"""What clients of OpenAI's API ask for. A field is honoured, means the default, or is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from calrt_async.serve.documents import first_fault
from calrt_async.serve.failures import Refusal
from calrt_async.text.prompts import Prompt
from calrt_async.text.settings import MAX_STOP_LENGTH, MAX_STOPS, SettingArguments

MAX_CHOICES = 128
MAX_INPUTS = 2048
MAX_MESSAGES = 10_000

_ANYTHING = None
_Defaults = Mapping[str, tuple[Any, ...] | None]
_Count = Annotated[int, Field(ge=1, lt=1 << 63)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Object(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    inert: ClassVar[_Defaults] = {}
    """Fields that we do not act on, each with the values at which it asks for nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_inert_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {key: value for key, value in given.items() if not cls._is_inert(key, value)}
        known = cls.model_fields
        for key in [key for key in fields if key not in known][1:]:
            del fields[key]  # One is enough for a refusal, and pydantic would describe them all.
        return fields

    @classmethod
    def _is_inert(cls, key: str, value: Any) -> bool:
        allowed = cls.inert.get(key, ())
        if value is None or allowed is _ANYTHING:
            return True
        # `logprobs` of 0 asks for something, though it equals False.
        return any(value == x and isinstance(value, bool) == isinstance(x, bool) for x in allowed)

    @classmethod
    def read(cls, document: Any) -> Self:
        try:
            return cls.model_validate(document)
        except pydantic.ValidationError as error:
            way, problem = first_fault(error)
            is_extra = error.errors(include_input=False)[0]["type"] == "extra_forbidden"
        param = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in way).removeprefix(".")
        if is_extra:
            message = f"this server cannot honour {param!r} as given; leave it out"
            raise Refusal(message, param=param, code="unsupported_parameter")
        raise Refusal(f"{param}: {problem}", param=param)


def _as_sequences(given: Any) -> list[str | list[int]]:
    """The four forms of a prompt, or of an input to embed, as a list of texts or of their ids."""
    is_one = isinstance(given, str) or (given and _are_ids(given))
    sequences = [given] if is_one else given
    if not isinstance(sequences, list) or not all(type(x) is str or _are_ids(x) for x in sequences):
        raise ValueError("Input should be a string, an array of token ids, or an array of either")
    if not 0 < len(sequences) <= MAX_INPUTS:
        raise ValueError(f"Input should have 1 to {MAX_INPUTS:,} items, not {len(sequences):,}")
    return sequences


def _are_ids(given: Any) -> bool:
    return isinstance(given, list) and {*map(type, given)} <= {int}


_Sequences = Annotated[list[str | list[int]], pydantic.PlainValidator(_as_sequences)]


class _StreamOptions(_Object):
    inert: ClassVar[_Defaults] = {
        "include_obfuscation": (False,),
        "continuous_usage_stats": (False,),
    }
    include_usage: bool = False


class TextRequest(_Object):
    """What a chat and a completion have in common."""

    inert: ClassVar[_Defaults] = {
        "user": _ANYTHING,
        "logit_bias": ({},),
        "logprobs": (False,),
        "response_format": ({"type": "text"},),
        "min_p": (0,),
        "repetition_penalty": (1,),
    }
    prompt_field: ClassVar[str]

    model: str
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS, fail_fast=True),
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    ] = []
    # These two are not OpenAI's, but other servers take them, and benchmarks send them.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 63)] = 0
    ignore_eos: bool = False

    def choices(self) -> list[tuple[Prompt, SettingArguments]]:
        """What to generate for each choice of the answer, in order."""
        prompts = self._prompts()
        if len(prompts) * self.n > MAX_CHOICES:
            message = f"the prompts, times n, are more than the limit of {MAX_CHOICES} choices"
            raise Refusal(message, param=self.prompt_field)
        return [(prompt, self._settings(draw)) for prompt in prompts for draw in range(self.n)]

    def _settings(self, draw: int) -> SettingArguments:
        return SettingArguments(
            max_tokens=self._most_tokens(),
            temperature=self.temperature if self.top_p else 0,  # The least nucleus is one token.
            top_k=self.top_k if self.top_k > 0 else None,
            top_p=self.top_p or None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed is None else self.seed % (1 << 64) + (draw << 64),
            stop=[each for each in self.stop if each],
            ignore_eos=self.ignore_eos,
        )

    def _prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def _most_tokens(self) -> int | None:
        raise NotImplementedError


class CompletionRequest(TextRequest):
    inert: ClassVar[_Defaults] = {
        **TextRequest.inert,
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
    }
    prompt_field: ClassVar[str] = "prompt"

    prompt: _Sequences
    max_tokens: _Count = 16

    def _prompts(self) -> list[Prompt]:
        return [*self.prompt]

    def _most_tokens(self) -> int:
        return self.max_tokens


class _TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string, or an array of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Object):
    inert: ClassVar[_Defaults] = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": "\n".join(part.text for part in self.content)}
        return message if self.name is None else message | {"name": self.name}


class ChatRequest(TextRequest):
    inert: ClassVar[_Defaults] = {
        **TextRequest.inert,
        # Labels, and hints that change no answer.
        **dict.fromkeys(("metadata", "safety_identifier", "prompt_cache_key"), _ANYTHING),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "parallel_tool_calls": (False, True),
        "top_logprobs": (0,),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "verbosity": ("medium",),
    }
    prompt_field: ClassVar[str] = "messages"

    messages: Annotated[
        list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None

    def _prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def _most_tokens(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


class EmbeddingRequest(_Object):
    inert: ClassVar[_Defaults] = {"user": _ANYTHING}

    model: str
    input: _Sequences
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None
