from typing import Annotated

import typer

from calrt_async.cli import models, options, terminal
from calrt_async.cli.runtimes import open_runtime, resolve_devices
from calrt_async.errors import UnsupportedError


def command(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="ONNX files, calbins or hf:// addresses."),
    ],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free port.")
    ] = 8000,
    device: Annotated[
        list[str] | None,
        typer.Option(
            "--device",
            "-d",
            metavar="DEVICE",
            help="A device or a backend, if not the default. Repeat it for a pool.",
        ),
    ] = None,
    queue_size: Annotated[
        int, typer.Option(min=1, metavar="N", help="Waiting requests a model; more get 429.")
    ] = 128,
    max_batch: Annotated[
        int | None, typer.Option(min=1, metavar="ROWS", help="Merge requests up to this size.")
    ] = None,
    max_wait_ms: Annotated[
        float, typer.Option(min=0, metavar="MS", help="How long a batch may wait to fill.")
    ] = 2.0,
    max_body_mb: Annotated[
        int, typer.Option(min=1, metavar="MIB", help="Larger request bodies get 413.")
    ] = 64,
    strict: options.Strict = False,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
) -> None:
    """Serve models over HTTP with the Open Inference Protocol, until SIGTERM or Ctrl-C.

    An ONNX file is served under its stem, and each model of a calbin under its own name.
    """
    try:
        from calrt_async.serve.loading import load_models
        from calrt_async.serve.server import run_server
    except ImportError as error:
        raise UnsupportedError(
            "serving needs an extra: pip install 'calrt-async[serve]'"
        ) from error

    with open_runtime(threads, settings) as runtime:
        pool = resolve_devices(runtime, device) if device else None
        paths = [models.locate(source) for source in sources]
        with terminal.progress("Loading models"):
            loaded = load_models(
                runtime,
                paths,
                device=pool,
                queue_size=queue_size,
                max_batch=max_batch,
                max_wait=max_wait_ms / 1e3,
                strict=strict,
                host_nodes=host_nodes or (),
                precision=precision,
            )
        run_server(
            loaded,
            host=host,
            port=port,
            max_body_bytes=max_body_mb << 20,
            on_listening=lambda url: terminal.say(f"Serving {', '.join(loaded)} on {url}"),
        )
