"""What all routes that run a model share: the way from a request's body to its last byte out."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from calrt_async.serve import failures
from calrt_async.serve.answers import EventStream, HeldAnswers, PacedResponse
from calrt_async.serve.bodies import BodyReader
from calrt_async.serve.catalog import Catalog, Served
from calrt_async.serve.metrics import Metrics

T = TypeVar("T")

# Up to about a millisecond of converting stays on the event loop, where it saves a thread hop.
_INLINE_BYTES = 1 << 16


class Service:
    """The state of one app."""

    def __init__(self, models: Catalog, max_body_bytes: int) -> None:
        self.models = models
        self.bodies = BodyReader(max_body_bytes)
        self.answers = HeldAnswers()
        self.metrics = Metrics(models)


class Exchange:
    """One request, with what it holds until its answer has been sent."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service = service
        self.request = request
        self.events = EventStream(send)
        self.held = contextlib.ExitStack()
        self.held.callback(service.answers.release, request)
        self._name: str | None = None
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def use(self, name: str) -> Served | None:
        """The model of this name, if there is one. The request then counts as that model's."""
        model = self.held.enter_context(self.service.models.using(name))
        self._name = None if model is None else name
        return model

    def count(self, status: int) -> None:
        if self._name is not None:
            self.service.metrics.count(self._name, status, self.seconds)

    def hold_answer(self, size: int) -> None:
        self.service.answers.hold(self.request, size)

    def answer(
        self,
        content: bytes,
        media_type: str = "application/json",
        headers: dict[str, str] | None = None,
    ) -> Response:
        self.hold_answer(len(content))
        return PacedResponse(content, headers=headers, media_type=media_type)

    async def run(self, jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
        """Run the jobs together. The first error, or a client that leaves, cancels them all."""
        results: dict[int, T] = {}
        faults: list[Exception] = []

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            faults.append(ClientDisconnect())
            tasks.cancel_scope.cancel()

        async def do(index: int) -> None:
            try:
                results[index] = await jobs[index]()
            except Exception as error:  # raised below, where the task group cannot wrap it
                faults.append(error)
            if faults or len(results) == len(jobs):
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            for index in range(1, len(jobs)):
                tasks.start_soon(do, index)
            await do(0)
        if faults:
            raise faults[0]
        return [results[index] for index in range(len(jobs))]


Handler = Callable[[Exchange], Awaitable[Response]]


class Endpoint:
    """A route that runs a model. It is plain ASGI, so that its answer counts until it is sent.

    Once the handler has begun to send events, its response, or its error's, is the last of them.
    """

    def __init__(self, service: Service, handler: Handler) -> None:
        self._service = service
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, Request(scope, receive), send)
        with exchange.held:
            response = await self._respond(exchange)
            exchange.count(response.status_code)
            if exchange.events.started:
                await exchange.events.end(response)
            else:
                await response(scope, receive, send)

    async def _respond(self, exchange: Exchange) -> Response:
        try:
            return await self._handler(exchange)
        except Exception as error:
            return await failures.handle_error(exchange.request, error)
        except anyio.get_cancelled_exc_class():  # which is how Ray says that the client has left
            exchange.count(failures.CLIENT_LEFT)
            raise


async def convert(nbytes: int, function: Callable[..., T], *args: Any) -> T:
    if nbytes <= _INLINE_BYTES:
        return function(*args)
    return await anyio.to_thread.run_sync(function, *args)
