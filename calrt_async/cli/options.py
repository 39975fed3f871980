"""The arguments and options that several commands share."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from calrt_async.errors import InputError


def positive(value: float | None) -> float | None:
    """A callback for options. A range would let "nan" through."""
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a number above 0")
    return value


def split_pair(text: str, names: Iterable[str] = ()) -> tuple[str | None, str]:
    """`NAME=VALUE`, or a bare value with None for its name. Known `names` may hold a "="."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text.removeprefix(f"{name}=")
    name, equals, value = text.partition("=")
    return (name, value) if equals else (None, text)


def check_targets(*targets: Path | None, keep: Iterable[Path] = ()) -> None:
    """Refuse output paths before the work that would be lost. None may replace one in `keep`."""
    taken = [os.path.realpath(path) for path in keep]
    for target in filter(None, targets):
        real = os.path.realpath(target)
        fault = "this command already uses that file" if real in taken else _why_unwritable(real)
        if fault:
            raise InputError(f"cannot write {str(target)!r}: {fault}")
        taken.append(real)


def _why_unwritable(path: str) -> str | None:
    folder = os.path.dirname(path)
    if os.path.exists(path) and not os.path.isfile(path):
        return "it is not a regular file"
    if not os.path.isdir(folder):
        return "its folder does not exist"
    return None if os.access(folder, os.W_OK) else "its folder is read-only"


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An .onnx or .calbin file, or hf://OWNER/REPO[@REVISION]/FILE."
    ),
]
ModelName = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="Which model of a calbin.")
]
ModelFile = Annotated[
    str | None,
    typer.Option("--file", metavar="PATH", help="Which model of a folder or repository."),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        "-d",
        metavar="DEVICE",
        help="A device or a backend, if not the default. See `calrt devices`.",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The thread budget, if not every usable CPU."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="BACKEND.KEY=VALUE",
        help="A backend's setting, such as pcie_sim.count=2. Repeatable.",
    ),
]
InputsFile = Annotated[
    Path | None,
    typer.Option("--inputs", metavar="FILE", help="Inputs by name, in an .npz or JSON file."),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="One input, in an .npy, .pb or JSON file. Repeatable.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1,3,224,224",
        help="The shape of a random input, or the size of a named dimension. Repeatable.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the random data.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write a report with charts.")
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Refuse a model that needs fallback to the host.")
]
HostNodes = Annotated[
    list[str] | None,
    typer.Option(
        "--host-node",
        "--host-nodes",
        metavar="NAME",
        help="A node to run on the host, or a pattern such as '/head/*'. Repeatable.",
    ),
]
Precision = Annotated[
    Literal["float32", "bfloat16"],
    typer.Option(case_sensitive=False, help="bfloat16 allows faster, coarser products."),
]
