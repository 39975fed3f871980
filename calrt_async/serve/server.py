"""Running the app under uvicorn, as `calrt serve` does."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import Callable, Mapping
from typing import cast

import uvicorn

from calrt_async.errors import InputError
from calrt_async.serve.app import create_app
from calrt_async.serve.bodies import MAX_BODY_BYTES
from calrt_async.serve.catalog import Served
from calrt_async.serve.connection import Connection

DRAIN_SECONDS = 25
"""Just under the 30 seconds after which Kubernetes kills a process that it asked to stop."""
_UNSENT_BYTES = 128 << 10


class Server(uvicorn.Server):
    def __init__(self, models: Mapping[str, Served], max_body_bytes: int = MAX_BODY_BYTES) -> None:
        app = create_app(models, max_body_bytes=max_body_bytes)
        super().__init__(
            uvicorn.Config(
                app, http=Connection, ws="none", lifespan="off", log_config=None, access_log=False
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain, until time is up or a second Ctrl-C comes, and then cut off what is left.

        uvicorn's own timeout would answer in plain text, and log a traceback for each request.
        """
        deadline = time.monotonic() + DRAIN_SECONDS
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done():
            await asyncio.wait([draining], timeout=0.1)
            if self.force_exit or time.monotonic() >= deadline:
                for connection in list(self.server_state.connections):
                    cast(Connection, connection).cut_off()
        await asyncio.gather(draining, *self.server_state.tasks)


def run_server(
    models: Mapping[str, Served],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    max_body_bytes: int = MAX_BODY_BYTES,
    on_listening: Callable[[str], object] = lambda url: None,
) -> None:
    """Serve until SIGTERM or SIGINT, finish the requests in progress, and return."""
    server = Server(models, max_body_bytes)
    # uvicorn raises a signal again once it has drained. Catching that lets the caller clean up.
    stop_signals = (signal.SIGINT, signal.SIGTERM)
    previous = {number: signal.signal(number, server.handle_exit) for number in stop_signals}
    try:
        with listen(host, port) as listener:
            address, port = listener.getsockname()[:2]
            on_listening(
                f"http://[{address}]:{port}" if ":" in host else f"http://{address}:{port}"
            )
            server.run([listener])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def listen(host: str, port: int) -> socket.socket:
    """Bind here, because uvicorn would log a failure and exit the process."""
    if not host:
        raise InputError("the host is empty; to listen on every interface, give 0.0.0.0")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}") from error
    # Connections inherit this. Without it a small answer waits 40 ms behind its own headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel would queue megabytes, behind which a slow reader looks like one that has stopped.
    with contextlib.suppress(AttributeError, OSError):  # not every system has the option
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener
