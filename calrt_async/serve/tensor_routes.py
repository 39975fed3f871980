"""The routes under /v2: the Open Inference Protocol, with the extensions of Triton's clients."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from calrt_async import Future, Model, Outputs
from calrt_async._version import __version__
from calrt_async.errors import InputError, QueueFullError
from calrt_async.serve import maps, protocol, triton
from calrt_async.serve.bodies import length_header
from calrt_async.serve.catalog import Served
from calrt_async.serve.documents import read_json
from calrt_async.serve.exchanges import Endpoint, Exchange, Service, convert

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_EXTENSIONS = ("binary_tensor_data", "model_configuration", "model_repository", "statistics")


class TensorRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._models = service.models

    def routes(self) -> list[Route]:
        infer = Endpoint(self._service, self._infer)
        return [
            *(Route(f"{x}/infer", infer, methods=["POST"], name="infer") for x in _MODEL_PATHS),
            *(Route(f"{x}/ready", self.model_ready) for x in _MODEL_PATHS),
            *(Route(f"{x}/config", self.model_config) for x in _MODEL_PATHS),
            *(Route(f"{x}/stats", self.model_statistics) for x in _MODEL_PATHS),
            Route("/v2/models/stats", self.statistics),
            *(Route(x, self.model_metadata) for x in _MODEL_PATHS),
            Route("/v2/repository/index", self.index, methods=["POST"]),
            Route("/v2/repository/models/{name}/load", self.control, methods=["POST"]),
            Route("/v2/repository/models/{name}/unload", self.control, methods=["POST"]),
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/v2", self.server_metadata),
        ]

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = bool(self._models) and all(model.ready for model in self._models.values())
        return _readiness({"live": True}, ready)

    async def model_ready(self, request: Request) -> Response:
        name = request.path_params["name"]
        return _readiness({"name": name}, self._found(request, self._models.get(name)).ready)

    async def server_metadata(self, request: Request) -> Response:
        return JSONResponse(
            {"name": "calrt-async", "version": __version__, "extensions": _EXTENSIONS}
        )

    async def model_metadata(self, request: Request) -> Response:
        name, model = self._find(request)
        return JSONResponse(protocol.model_metadata(name, model.inputs, model.outputs))

    async def model_config(self, request: Request) -> Response:
        return JSONResponse(triton.model_config(*self._find(request)))

    async def model_statistics(self, request: Request) -> Response:
        name, _ = self._find(request)
        return JSONResponse({"model_stats": [self._service.metrics.tallies[name].report(name)]})

    async def statistics(self, request: Request) -> Response:
        models, tallies = self._tensor_models(), self._service.metrics.tallies
        body: dict[str, Any] = {"model_stats": [tallies[name].report(name) for name in models]}
        if namesake := models.get("stats"):  # This is its address too, so the answer serves both.
            body |= protocol.model_metadata("stats", namesake.inputs, namesake.outputs)
        return JSONResponse(body)

    async def index(self, request: Request) -> Response:
        async with self._service.bodies.read(request) as body:
            asked = await convert(len(body), read_json, body) if body.strip() else {}
        only_ready = asked.get("ready", False) if isinstance(asked, dict) else None
        if not isinstance(only_ready, bool):
            raise InputError('the request should be empty, or an object such as {"ready": true}')
        models = self._tensor_models().items()
        return JSONResponse(
            [
                triton.index_entry(name, each)
                for name, each in models
                if each.ready or not only_ready
            ]
        )

    async def control(self, request: Request) -> Response:
        raise HTTPException(
            HTTPStatus.NOT_FOUND,
            "no request loads or unloads a model: the server has those that it was started with, "
            "and `calrt serve --reload` follows changes to their files",
        )

    async def _infer(self, exchange: Exchange) -> Response:
        request, name = exchange.request, exchange.request.path_params["name"]
        model = _with_tensors(name, self._found(request, exchange.use(name)))
        if model.queue_full:  # `submit` would say so too, but only after the cost of the body
            raise QueueFullError(f"the queue of model {name!r} is full")
        json_length = length_header(request, protocol.JSON_LENGTH_HEADER)
        async with self._service.bodies.read(request) as body:
            feed, reply = await convert(
                len(body), protocol.decode_request, body, json_length, model.outputs, model.inputs
            )
            future, rows = model.submit(feed), triton.inferences_in(feed, model)
            del body, feed  # the runtime has its own copy, and the wait may be long
            outputs = await _result(exchange, future)
        exchange.hold_answer(protocol.encoding_bytes(outputs, reply))
        size = sum(_converted_bytes(outputs[key], binary) for key, binary in reply.binary.items())
        content, json_length = await convert(size, protocol.encode_response, name, outputs, reply)
        if json_length is None:
            response = exchange.answer(content)
        else:
            headers = {protocol.JSON_LENGTH_HEADER: str(json_length)}
            response = exchange.answer(content, "application/octet-stream", headers)
        self._service.metrics.observe(name, outputs, rows)
        return response

    def _tensor_models(self) -> dict[str, Model]:
        return {name: each for name, each in self._models.items() if isinstance(each, Model)}

    def _find(self, request: Request) -> tuple[str, Model]:
        name = request.path_params["name"]
        return name, _with_tensors(name, self._found(request, self._models.get(name)))

    def _found(self, request: Request, model: Served | None) -> Served:
        name = request.path_params["name"]
        version = request.path_params.get("version", protocol.MODEL_VERSION)
        if model is None:
            message = f"there is no model {name!r}; this server has {list(self._models)}"
            raise HTTPException(HTTPStatus.NOT_FOUND, message)
        if version != protocol.MODEL_VERSION:
            message = f"model {name!r} has only version {protocol.MODEL_VERSION}, not {version!r}"
            raise HTTPException(HTTPStatus.NOT_FOUND, message)
        return model


def _with_tensors(name: str, model: Served) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"model {name!r} takes text and not tensors; use the routes under /v1")
    return model


async def _result(exchange: Exchange, future: Future[Outputs]) -> Outputs:
    """The inference is cancelled if the client disconnects, or this task is."""

    async def wait() -> None:
        await future

    try:
        if not future.done():
            await exchange.run([wait])
    finally:
        future.cancel()
    return future.result()


def _converted_bytes(output: Any, binary: bool) -> int:
    """How much of an output has to be converted element by element."""
    if maps.are_maps(output):
        return maps.text_bytes(output)
    if not isinstance(output, np.ndarray) or (binary and output.dtype != object):
        return 0
    return output.nbytes


def _readiness(fields: Mapping[str, Any], ready: bool) -> Response:
    status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
    return JSONResponse({**fields, "ready": ready}, status)
