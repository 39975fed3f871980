"""The `calrt` command. Each subcommand is a module, imported only when it is the one to run."""

import importlib
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from calrt_async._version import __version__
from calrt_async.errors import CalrtError

COMMANDS = {
    "demo": "Classify handwritten digits on every device, offline.",
    "devices": "List the devices, and any plugin that failed to load.",
    "inspect": "Show a model's tensors, operators, sizes and placement.",
    "compile": "Compile ONNX files into one calbin.",
    "warm": "Fill the kernel cache, so that later processes start at once.",
    "run": "Run a model once, and save its outputs.",
    "chat": "Chat with a language model.",
    "bench": "Measure latency, throughput and error on every device.",
    "report": "Show saved benchmarks and their differences, or make HTML.",
    "profile": "Show the time and GFLOP/s of each step.",
    "compare": "Show which layers cause a device's error.",
    "tune": "Find the nodes to run on the host, to meet an error limit.",
    "serve": "Serve models over HTTP.",
}


class _LazyGroup(TyperGroup):
    """Holds a name and a summary for each command, and swaps in the real one to run it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        # Without markup, brackets in help texts stay as they are, and help needs no rich.
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command(name)(importlib.import_module(f"{__name__}.commands.{name}").command)
        return name, typer.main.get_command(app), rest


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"calrt-async {__version__}")
        raise typer.Exit


def _calrt(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run, inspect, benchmark and serve ONNX models on every installed backend."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    app = typer.Typer(
        cls=_LazyGroup,
        callback=_calrt,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    group = typer.main.get_command(app)
    given = sys.argv[1:] if arguments is None else arguments
    try:
        return group.main(given or ["--help"], prog_name="calrt", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except (CalrtError, OSError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory")


def _fail(message: str, status: int = 1) -> int:
    from calrt_async.bench.text import printable

    print(f"calrt: error: {printable(message)}", file=sys.stderr)
    return status
