"""From an exception to its status, and to a body in the form of the route's protocol."""

import logging
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from calrt_async import errors

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's convention; only the metrics see it

_STATUSES: dict[type[Exception], int] = {
    errors.InputError: HTTPStatus.BAD_REQUEST,
    # The model loaded, so it is this request's shapes or values that it cannot take.
    errors.ModelError: HTTPStatus.BAD_REQUEST,
    errors.UnsupportedError: HTTPStatus.BAD_REQUEST,
    errors.QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.ClosedError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.DeviceLostError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.DeviceMemoryError: HTTPStatus.SERVICE_UNAVAILABLE,
    ClientDisconnect: CLIENT_LEFT,
}
_LONGEST_MESSAGE = 2000
_MAIN_ROUTES = (
    "text goes to /v1/chat/completions, /v1/completions or /v1/embeddings, "
    "and tensors to /v2/models/NAME/infer"
)


class Refusal(HTTPException):
    """An error that can name the field at fault, and give one of OpenAI's codes for its kind."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        status: int = HTTPStatus.BAD_REQUEST,
    ) -> None:
        super().__init__(status, message)
        self.param = param and param[:_LONGEST_MESSAGE]
        self.code = code


def error_body(
    path: str, status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    message = message[:_LONGEST_MESSAGE]
    if not f"{path}/".startswith("/v1/"):
        return {"error": message}
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    else:
        kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
        if message == HTTPStatus.NOT_FOUND.phrase:  # the router's own, which says nothing more
            message = f"there is no route {_route(request)!r:.200}; {_MAIN_ROUTES}"
    else:
        statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status = next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR)
        is_foreseen = isinstance(error, errors.CalrtError | ClientDisconnect)
        message = str(error) if is_foreseen else f"the server failed with {type(error).__name__}"
        headers = {"Retry-After": "1"} if status == HTTPStatus.TOO_MANY_REQUESTS else None
    if status == HTTPStatus.INTERNAL_SERVER_ERROR:
        logger.error("%r failed", request.url.path, exc_info=error)
    details = (error.param, error.code) if isinstance(error, Refusal) else ()
    return JSONResponse(error_body(_route(request), status, message, *details), status, headers)


def _route(request: Request) -> str:
    """The path within this app, wherever that is mounted."""
    return request.scope["path"].removeprefix(request.scope.get("root_path", ""))
