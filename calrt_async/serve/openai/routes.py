"""The routes under /v1."""

import time
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from calrt_async import Embedder, Generator, Model
from calrt_async.errors import InputError, QueueFullError
from calrt_async.serve.documents import read_json
from calrt_async.serve.exchanges import Endpoint, Exchange, Handler, Service, convert
from calrt_async.serve.failures import Refusal
from calrt_async.serve.openai.completions import Completion, blaming
from calrt_async.serve.openai.replies import embeddings_bytes, embeddings_reply
from calrt_async.serve.openai.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    TextRequest,
)

Kind = TypeVar("Kind", Generator, Embedder)

_USES = {
    Model: "takes tensors, at /v2/models/NAME/infer",
    Generator: "generates text, at /v1/chat/completions and /v1/completions",
    Embedder: "embeds text, at /v1/embeddings",
}


class TextRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        handlers: dict[str, Handler] = {
            "chat/completions": partial(self._complete, ChatRequest),
            "completions": partial(self._complete, CompletionRequest),
            "embeddings": self._embed,
        }
        return [
            *(
                Route(f"/v1/{path}", Endpoint(self._service, each), methods=["POST"], name=path)
                for path, each in handlers.items()
            ),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.describe_model),
        ]

    async def list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*map(self._entry, self._names())]})

    async def describe_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        if not name:
            return await self.list_models(request)
        if name not in self._names():
            raise self._no_such_model(name)
        return JSONResponse(self._entry(name))

    async def _complete(self, form: type[TextRequest], exchange: Exchange) -> Response:
        bodies = self._service.bodies
        async with bodies.read(exchange.request) as body:
            size = len(body)
            generator, document = await self._open(exchange, body, Generator)
            asked = await convert(size, form.read, document)
            del body, document  # the wait may be long
            bodies.hold(exchange.request, size * asked.n)  # Each choice has a copy of its prompt.
            _check_room(asked.model, generator)
            completion = Completion(exchange, generator, asked)
            return await (completion.streamed() if asked.stream else completion.whole())

    async def _embed(self, exchange: Exchange) -> Response:
        async with self._service.bodies.read(exchange.request) as body:
            embedder, document = await self._open(exchange, body, Embedder)
            asked = await convert(len(body), EmbeddingRequest.read, document)
            del body, document
            # Only some models are trained to bear a cut, and no folder says which.
            if asked.dimensions not in (None, embedder.dimensions):
                message = f"model {asked.model!r} gives only {embedder.dimensions} dimensions"
                raise Refusal(message, param="dimensions", code="unsupported_value")
            _check_room(asked.model, embedder)
            texts: Any = asked.input
            with blaming("input"):
                (embeddings,) = await exchange.run([partial(embedder.embed, texts)])
        form = asked.encoding_format
        exchange.hold_answer(size := embeddings_bytes(embeddings, form))
        content = await convert(size, embeddings_reply, asked.model, embeddings, form)
        response = exchange.answer(content)
        self._service.metrics.count_tokens(asked.model, embeddings.token_count)
        return response

    async def _open(self, exchange: Exchange, body: bytes, kind: type[Kind]) -> tuple[Kind, Any]:
        """Find the model first, so that a request that is then refused counts as its own."""
        document = await convert(len(body), read_json, body)
        if not isinstance(document, dict):
            raise InputError("the request should be a JSON object")
        if not isinstance(name := document.get("model"), str):
            raise Refusal(f"model should be one of {self._names()}", param="model")
        if (model := exchange.use(name)) is None:
            raise self._no_such_model(name)
        if not isinstance(model, kind):
            use = next(use for other, use in _USES.items() if isinstance(model, other))
            raise Refusal(f"model {name!r} {use}", param="model")
        return model, document

    def _names(self) -> list[str]:
        return [name for name, each in self._service.models.items() if not isinstance(each, Model)]

    def _entry(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "calrt-async"}

    def _no_such_model(self, name: str) -> Refusal:
        message = f"there is no model {name!r:.200}; for text, this server has {self._names()}"
        return Refusal(message, param="model", code="model_not_found", status=HTTPStatus.NOT_FOUND)


def _check_room(name: str, model: Generator | Embedder) -> None:
    if model.queue_full:
        raise QueueFullError(f"the queue of model {name!r} is full")
