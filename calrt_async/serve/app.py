"""The ASGI app, made of each protocol's routes."""

from collections.abc import Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from calrt_async.errors import CalrtError, InputError
from calrt_async.serve.bodies import MAX_BODY_BYTES
from calrt_async.serve.catalog import Catalog, Served
from calrt_async.serve.exchanges import Service
from calrt_async.serve.failures import handle_error
from calrt_async.serve.openai.routes import TextRoutes
from calrt_async.serve.tensor_routes import TensorRoutes


def create_app(models: Mapping[str, Served], *, max_body_bytes: int = MAX_BODY_BYTES) -> Starlette:
    """An ASGI app that serves `models` by their keys.

    A `Model` is served with the Open Inference Protocol, and a `Generator` or an `Embedder` with
    OpenAI's API. The mapping is read at each request, so an application may mount the app first and
    fill the mapping in its lifespan. The models and their runtime stay the caller's to close. A
    client that disconnects cancels its work.
    """
    if not isinstance(models, Mapping):
        raise InputError(f"models should map names to models, not be {type(models)}")
    service = Service(models if isinstance(models, Catalog) else Catalog(models), max_body_bytes)
    routes = [
        *TensorRoutes(service).routes(),
        *TextRoutes(service).routes(),
        Route("/metrics", service.metrics.respond, name="metrics"),
    ]
    # Starlette raises the error again after the handler for `Exception`, so the rest are named too.
    kinds = (HTTPException, CalrtError, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, handle_error))
