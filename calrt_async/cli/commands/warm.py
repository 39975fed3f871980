from pathlib import Path
from typing import Annotated

import typer

from calrt_async import Model
from calrt_async.cli import feeds, models, options, terminal
from calrt_async.cli.runtimes import open_runtime, resolve_devices
from calrt_async.errors import InputError
from calrt_async.formats.sources import model_names
from calrt_async.kernels.loader import check_cached
from calrt_async.kernels.target import level


def command(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help=".onnx or .calbin files, or hf:// addresses."),
    ],
    inputs: options.InputsFile = None,
    input: options.InputFiles = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    name: options.ModelName = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            "--device", "-d", metavar="DEVICE", help="A device, if not the default. Repeatable."
        ),
    ] = None,
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Fill the kernel cache, so that later processes start at once.

    The cache is in CALRT_CACHE_DIR, and serves every CPU of this one's level, or of the lower one
    in CALRT_CPU_LEVEL. Other input shapes may need other kernels: run this again to add them.
    """
    cpu_level, given = level(), feeds.InputOptions(inputs, input, shape, seed)
    wanted = [
        (path, each)
        for path in map(models.locate, sources)
        for each in ([name] if name else model_names(path) or [None])
    ]
    warmed = []
    with open_runtime(threads, settings) as runtime:
        for where in resolve_devices(runtime, device or [runtime.device().name]):
            for path, each in wanted:
                with terminal.progress(f"Loading {path.name} on {where}"):
                    model = runtime.load_sync(path, name=each, device=where)
                ran = _run(model, path, each, given)
                warmed.append({"model": model.name, "device": where, "ran": ran})
                model.unload().result()

    folder, count = check_cached()
    if as_json:
        terminal.print_json(
            {"folder": str(folder), "level": cpu_level, "kernels": count, "models": warmed}
        )
    else:
        cpus = f"CPUs of level {cpu_level}" if cpu_level else "the CPU in numba's settings"
        terminal.say(f"{count} kernels for {cpus} are in {folder}")


def _run(model: Model, path: Path, name: str | None, given: feeds.InputOptions) -> bool:
    """A load only guesses open shapes and branches, so a request may need further kernels."""
    try:
        workload, _ = feeds.prepare(str(path), name, given)
        with terminal.progress(f"Running {workload.title}"):
            model.infer_sync(workload.feed)
    except InputError as error:
        if given.inputs or given.input or given.shape:
            raise
        terminal.note(f"{model.name} was loaded but not run, so a request may compile: {error}")
        return False
    return True
