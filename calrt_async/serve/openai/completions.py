"""Generating the choices of one chat or completion, whole or as events."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from starlette.responses import Response

from calrt_async import Answer, Generator, Piece, Stream
from calrt_async.errors import InputError
from calrt_async.serve.exchanges import Exchange, convert
from calrt_async.serve.failures import Refusal
from calrt_async.serve.openai.replies import ChatReply, CompletionReply, usage_of
from calrt_async.serve.openai.requests import ChatRequest, TextRequest
from calrt_async.text.prompts import PromptTooLong


class Completion:
    def __init__(self, exchange: Exchange, generator: Generator, asked: TextRequest) -> None:
        self._exchange = exchange
        self._generator = generator
        self._asked = asked
        self._choices = asked.choices()
        form = ChatReply if isinstance(asked, ChatRequest) else CompletionReply
        self._reply = form(asked.model, asked.stream_options.include_usage)

    async def whole(self) -> Response:
        generate = self._generator.generate
        with blaming(self._asked.prompt_field):
            answers = await self._exchange.run(
                [partial(generate, prompt, **settings) for prompt, settings in self._choices]
            )
        size = sum(len(answer.text) for answer in answers)
        content = await convert(size, self._reply.whole, answers, self._count(answers))
        return self._exchange.answer(content)

    async def streamed(self) -> Response:
        """Nothing is sent until each choice has a token, so that a refusal can have its status."""
        exchange = self._exchange
        with contextlib.ExitStack() as stack:
            with blaming(self._asked.prompt_field):
                streams = [
                    stack.enter_context(contextlib.closing(self._generator.stream(prompt, **each)))
                    for prompt, each in self._choices
                ]
                firsts = await exchange.run([stream.__anext__ for stream in streams])
            exchange.service.metrics.observe_first_token(self._asked.model, exchange.seconds)
            begun = enumerate(zip(streams, firsts, strict=True))
            answers = await exchange.run([partial(self._send, i, *pair) for i, pair in begun])
        usage = self._count(answers)
        if self._asked.stream_options.include_usage:
            await exchange.events.send([self._reply.usage_chunk(usage)])
        return Response(b"[DONE]")

    async def _send(self, index: int, stream: Stream, first: Piece) -> Answer:
        send, reply = self._exchange.events.send, self._reply
        await send([*reply.opening(index), *reply.chunks(index, first)])
        async for piece in stream:
            if chunks := reply.chunks(index, piece):
                await send(chunks)
        return await stream._answer

    def _count(self, answers: list[Answer]) -> dict[str, Any]:
        usage = usage_of(answers, self._asked.n)
        self._exchange.service.metrics.count_tokens(
            self._asked.model, usage["prompt_tokens"], usage["completion_tokens"]
        )
        return usage


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """All other fields have been checked, so what the model refuses is this one."""
    try:
        yield
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise Refusal(str(error), param=param, code=code) from None
