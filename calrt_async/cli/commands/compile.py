from pathlib import Path
from typing import Annotated

import typer

from calrt_async.api.calbin import Calbin
from calrt_async.bench.text import Table, byte_size
from calrt_async.cli import models, options, terminal
from calrt_async.errors import InputError
from calrt_async.formats.locations import split_name


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...", help="ONNX files, or hf:// addresses. NAME is else the stem."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The calbin. One model defaults to NAME.calbin."
        ),
    ] = None,
    csr: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]INPUT",
            help="Declare a model's integer scalar input as a register. Repeatable.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compile ONNX files into one calbin, which is portable and loads faster."""
    paths = _name_models(sources)
    if output is None:
        if len(paths) > 1:
            raise InputError("several models need a name for their calbin: give --output FILE")
        output = Path(f"{next(iter(paths))}.calbin")
    options.check_targets(output, keep=paths.values())
    registers = _registers(csr or [], list(paths))

    with (
        terminal.progress(f"Compiling {', '.join(paths)}"),
        Calbin.create(output, paths, csrs=registers) as calbin,
    ):
        infos = [calbin.info(name) for name in calbin]
    size = output.stat().st_size

    if as_json:
        fields = ("name", "node_count", "parameter_bytes", "csrs")
        listed = [{field: getattr(info, field) for field in fields} for info in infos]
        terminal.print_json({"path": str(output), "bytes": size, "models": listed})
        return
    terminal.print_table(
        Table(
            title=f"Wrote {output}, {byte_size(size)}",
            columns=("model", "nodes", "parameters", "CSRs"),
            rows=[
                (x.name, f"{x.node_count:,}", byte_size(x.parameter_bytes), ", ".join(x.csrs))
                for x in infos
            ],
            numeric=(1, 2),
        )
    )


def _name_models(sources: list[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for source in sources:
        name, model = split_name(source)
        path = models.locate(model)
        name = name or path.stem
        if name in paths:
            raise InputError(f"two models are named {name!r}; give them as NAME=MODEL")
        paths[name] = path
    return paths


def _registers(declarations: list[str], names: list[str]) -> dict[str, list[str]]:
    registers: dict[str, list[str]] = {}
    for declaration in declarations:
        name, tensor = options.split_pair(declaration, names)
        if name is None and len(names) > 1:
            raise InputError(f"--csr needs NAME=INPUT with a name out of {names}")
        registers.setdefault(name or names[0], []).append(tensor)
    return registers
