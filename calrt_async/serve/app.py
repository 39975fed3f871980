"""The ASGI app: the protocol's routes, and one inference's way from body to answer."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import numpy as np
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from calrt_async import errors
from calrt_async._version import __version__
from calrt_async.serve import maps, protocol
from calrt_async.serve.answers import HeldAnswers, PacedResponse
from calrt_async.serve.bodies import MAX_BODY_BYTES, BodyReader, length_header
from calrt_async.serve.metrics import Metrics

if TYPE_CHECKING:
    from calrt_async import Future, Model, Outputs

T = TypeVar("T")
logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's convention; only the metrics see it
_STATUSES: dict[type[Exception], int] = {
    errors.InputError: HTTPStatus.BAD_REQUEST,
    # The model loaded, so it is this request's shapes or values that it cannot take.
    errors.ModelError: HTTPStatus.BAD_REQUEST,
    errors.UnsupportedError: HTTPStatus.BAD_REQUEST,
    errors.QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.ClosedError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.DeviceLostError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.DeviceMemoryError: HTTPStatus.SERVICE_UNAVAILABLE,
    ClientDisconnect: _CLIENT_LEFT,
}
_LONGEST_MESSAGE = 2000
# Up to about a millisecond of converting stays on the event loop, where it saves a thread hop.
_INLINE_BYTES = 1 << 16


def create_app(models: Mapping[str, Model], *, max_body_bytes: int = MAX_BODY_BYTES) -> Starlette:
    """An ASGI app that serves `models`, by their keys, with the Open Inference Protocol.

    The mapping is read at each request, so an application may mount the app first and fill the
    mapping in its lifespan. The models and their runtime stay the caller's to close. A client that
    disconnects cancels its inference.
    """
    if not isinstance(models, Mapping):
        raise errors.InputError(f"models should map names to models, not be {type(models)}")
    endpoints = _Endpoints(models, BodyReader(max_body_bytes))
    model_paths = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    routes = [
        *(
            Route(f"{path}/infer", endpoints, methods=["POST"], name="infer")
            for path in model_paths
        ),
        *(Route(f"{path}/ready", endpoints.model_ready) for path in model_paths),
        *(Route(path, endpoints.model_metadata) for path in model_paths),
        Route("/v2/health/live", endpoints.live),
        Route("/v2/health/ready", endpoints.ready),
        Route("/v2", endpoints.server_metadata),
        Route("/metrics", endpoints.metrics),
    ]
    handlers = dict.fromkeys([HTTPException, errors.CalrtError], _handle_error)
    return Starlette(routes=routes, exception_handlers={**handlers, Exception: _handle_crash})


class _Endpoints:
    def __init__(self, models: Mapping[str, Model], bodies: BodyReader) -> None:
        self._models = models
        self._bodies = bodies
        self._answers = HeldAnswers()
        self._metrics = Metrics(models)

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = bool(self._models) and all(model.ready for model in self._models.values())
        return _readiness({"live": True}, ready)

    async def model_ready(self, request: Request) -> Response:
        name, model = self._find(request)
        return _readiness({"name": name}, model.ready)

    async def server_metadata(self, request: Request) -> Response:
        return JSONResponse(
            {"name": "calrt-async", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

    async def model_metadata(self, request: Request) -> Response:
        name, model = self._find(request)
        return JSONResponse(protocol.model_metadata(name, model.inputs, model.outputs))

    async def metrics(self, request: Request) -> Response:
        return self._metrics.response()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The inference route. It is plain ASGI, so that its answer counts until it is sent."""
        request = Request(scope, receive)
        try:
            response = await self._infer(request)
            await response(scope, receive, send)
        finally:
            self._answers.release(request)

    async def _infer(self, request: Request) -> Response:
        name, model = self._find(request)
        try:
            response = await self._answer(request, name, model)
        except (errors.CalrtError, HTTPException, ClientDisconnect) as error:
            response = await _handle_error(request, error)
        self._metrics.count(name, response.status_code)
        return response

    async def _answer(self, request: Request, name: str, model: Model) -> Response:
        if model.queue_full:  # `submit` would say so too, but only after the cost of the body
            raise errors.QueueFullError(f"the queue of model {name!r} is full")
        start = time.perf_counter()
        json_length = length_header(request, protocol.JSON_LENGTH_HEADER)
        async with self._bodies.read(request) as body:
            feed, reply = await _convert(
                len(body), protocol.decode_request, body, json_length, model.outputs, model.inputs
            )
            future = model.submit(feed)
            del body, feed  # the runtime has its own copy, and the wait may be long
            outputs = await _unless_client_leaves(request, future)
        self._answers.hold(request, protocol.encoding_bytes(outputs, reply))
        size = sum(_converted_bytes(outputs[key], binary) for key, binary in reply.binary.items())
        content, json_length = await _convert(size, protocol.encode_response, name, outputs, reply)
        self._answers.hold(request, len(content))
        self._metrics.observe(name, time.perf_counter() - start, outputs.timing)
        if json_length is None:
            return PacedResponse(content, media_type="application/json")
        headers = {protocol.JSON_LENGTH_HEADER: str(json_length)}
        return PacedResponse(content, headers=headers, media_type="application/octet-stream")

    def _find(self, request: Request) -> tuple[str, Model]:
        name = request.path_params["name"]
        version = request.path_params.get("version", protocol.MODEL_VERSION)
        if name not in self._models:
            message = f"there is no model {name!r}; this server has {list(self._models)}"
            raise HTTPException(HTTPStatus.NOT_FOUND, message)
        if version != protocol.MODEL_VERSION:
            message = f"model {name!r} has only version {protocol.MODEL_VERSION}, not {version!r}"
            raise HTTPException(HTTPStatus.NOT_FOUND, message)
        return name, self._models[name]


async def _unless_client_leaves(request: Request, future: Future[Outputs]) -> Outputs:
    """Wait for a result. The inference is cancelled if the client disconnects, or this task is."""
    if future.done():
        return future.result()
    client_left = False

    async def watch() -> None:
        nonlocal client_left
        while not client_left:
            client_left = (await request.receive())["type"] == "http.disconnect"
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            # An error is raised below instead, where the task group cannot wrap it.
            with contextlib.suppress(errors.CalrtError):
                await future
            tasks.cancel_scope.cancel()
    finally:
        future.cancel()
    if client_left:
        raise ClientDisconnect
    return future.result()


def _converted_bytes(output: Any, binary: bool) -> int:
    """How much of an output has to be converted element by element."""
    if maps.are_maps(output):
        return maps.text_bytes(output)
    if not isinstance(output, np.ndarray) or (binary and output.dtype != object):
        return 0
    return output.nbytes


async def _convert(nbytes: int, function: Callable[..., T], *args: Any) -> T:
    if nbytes <= _INLINE_BYTES:
        return function(*args)
    return await anyio.to_thread.run_sync(function, *args)


def _readiness(fields: dict[str, Any], ready: bool) -> Response:
    status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
    return JSONResponse(fields | {"ready": ready}, status)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status, message = next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR), str(error)
        headers = {"Retry-After": "1"} if status == HTTPStatus.TOO_MANY_REQUESTS else None
    if status == HTTPStatus.INTERNAL_SERVER_ERROR:
        logger.error("%r failed", request.url.path, exc_info=error)
    return JSONResponse({"error": message[:_LONGEST_MESSAGE]}, status, headers)


async def _handle_crash(request: Request, error: Exception) -> Response:
    """Starlette raises the error again afterwards, for the server to log."""
    message = f"the server failed with {type(error).__name__}"
    return JSONResponse({"error": message}, HTTPStatus.INTERNAL_SERVER_ERROR)
