from typing import Annotated

import typer

from calrt_async.cli import options, terminal
from calrt_async.cli.model_settings import parse_model_settings
from calrt_async.cli.runtimes import open_runtime, resolve_devices
from calrt_async.core.extras import needing_extra


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...",
            help="ONNX files, calbins, folders of text models, or hf:// addresses.",
        ),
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
        float | None,
        typer.Option(min=0, metavar="MS", help="How long a batch may wait to fill, if not 2."),
    ] = None,
    max_body_mb: Annotated[
        int, typer.Option(min=1, metavar="MIB", help="Larger request bodies get 413.")
    ] = 64,
    strict: options.Strict = False,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
    file: options.ModelFile = None,
    model_settings: Annotated[
        list[str] | None,
        typer.Option(
            "--model-set",
            metavar="NAME.KEY=VALUE",
            help="One model's setting, such as digits.max-batch=16. Repeatable.",
        ),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Swap in a model when its files change.")
    ] = False,
) -> None:
    """Serve models over HTTP, until SIGTERM or Ctrl-C.

    Files are served with the Open Inference Protocol, and folders with OpenAI's API. Without a
    NAME, an ONNX file goes by its stem, a folder by its name, and a calbin's models by theirs.
    """
    with needing_extra("serve", "serving"):
        from calrt_async.serve.loading import Loader
        from calrt_async.serve.reloading import open_catalog
        from calrt_async.serve.server import run_server

    with open_runtime(threads, settings) as runtime:
        given = {
            "device": resolve_devices(runtime, device) if device else None,
            "queue_size": queue_size,
            "max_batch": max_batch,
            "max_wait": None if max_wait_ms is None else max_wait_ms / 1e3,
            "strict": strict,
            "host_nodes": host_nodes,
            "precision": precision,
            "file": file,
        }
        defaults = {key: value for key, value in given.items() if value is not None}
        loader = Loader(runtime, sources, defaults, parse_model_settings(runtime, model_settings))
        with terminal.progress("Loading models"):
            loaded = open_catalog(loader, reload, terminal.note)
        run_server(
            loaded,
            host=host,
            port=port,
            max_body_bytes=max_body_mb << 20,
            on_listening=lambda url: terminal.say(f"Serving {', '.join(loaded)} on {url}"),
        )
