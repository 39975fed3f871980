from typing import Annotated, Any

import typer

from calrt_async import Embedder, Generator, Runtime
from calrt_async.cli import models, options, terminal
from calrt_async.cli.runtimes import open_runtime, resolve_devices
from calrt_async.errors import InputError
from calrt_async.formats.locations import folder_name
from calrt_async.formats.sources import model_names
from calrt_async.kernels.loader import check_cached
from calrt_async.kernels.target import level
from calrt_async.text.kinds import holds_encoder


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="ONNX files, calbins, folders of text models, or hf:// addresses.",
        ),
    ],
    name: options.ModelName = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            "--device", "-d", metavar="DEVICE", help="A device, if not the default. Repeatable."
        ),
    ] = None,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    settings: options.Settings = None,
    as_json: options.Json = False,
    file: options.ModelFile = None,
) -> None:
    """Fill the kernel cache, so that later processes start at once.

    The cache is in CALRT_CACHE_DIR. It serves inputs of any shape, on every CPU of this one's
    level, or of the lower one in CALRT_CPU_LEVEL.
    """
    cpu_level = level()
    folders = [source for source in sources if folder_name(source) is not None]
    files = [source for source in sources if source not in folders]
    if not files and (name or host_nodes):
        flag = "--name" if name else "--host-node"
        raise InputError(f"{flag} is for a model's file, not for a text model's folder")
    wanted = [
        (path, each)
        for path in map(models.locate, files)
        for each in ([name] if name else model_names(path) or [None])
    ]
    if file is not None and not folders:  # after a misspelt folder has been reported
        raise InputError("--file is for a text model's folder, not for a model's file")
    shares = models.share_host_nodes(wanted, host_nodes)
    warmed = []
    with open_runtime(None, settings) as runtime:
        for where in resolve_devices(runtime, device or [runtime.device().name]):
            for (path, each), share in zip(wanted, shares, strict=True):
                with terminal.progress(f"Loading {path.name} on {where}"):
                    model = runtime.load_sync(
                        path, name=each, device=where, host_nodes=share, precision=precision
                    )
                warmed.append({"model": model.name, "device": where})
                model.unload().result()
            for source in folders:
                with terminal.progress(f"Loading {source} on {where}"):
                    text = _load_folder(runtime, source, file, device=where, precision=precision)
                warmed.append({"model": text.name, "device": where})
                text.unload().result()

    folder, count = check_cached()
    if as_json:
        terminal.print_json(
            {"folder": str(folder), "level": cpu_level, "kernels": count, "models": warmed}
        )
    else:
        cpus = f"CPUs of level {cpu_level}" if cpu_level else "the CPU in numba's settings"
        terminal.say(f"{count} kernels for {cpus} are in {folder}")


def _load_folder(
    runtime: Runtime, source: str, file: str | None, **keywords: Any
) -> Generator | Embedder:
    if not holds_encoder(source, file):
        return runtime.load_generator_sync(source, file=file, **keywords)
    try:
        return runtime.load_embedder_sync(source, file=file, **keywords)
    except InputError:
        # Pooling takes no kernel, so any will do. This raises again if it was not the cause.
        return runtime.load_embedder_sync(source, file=file, pooling="mean", **keywords)
