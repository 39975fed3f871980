"""All that the commands print. Results go to stdout; progress and warnings go to stderr.

Names come from models and plugins, so text is never read as markup and is made printable here.
"""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import rich.box
import rich.console
import rich.progress
import rich.table
from rich.text import Text

from calrt_async.bench.text import Table, printable

_UNWRAPPED = 1000
"""The width for a file or a pipe, where a row should stay on one line."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_KERNEL_LOGGER = "calrt_async.kernels"


def _console(*, stderr: bool = False) -> rich.console.Console:
    console = rich.console.Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


def _text(text: str, style: str = "") -> Text:
    return Text(_encodable(printable(text)), style)


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write(prose: str) -> None:
    """Print a part of a model's text at once. Its lines, tabs and joiners stay as they are."""
    print(_encodable(_CONTROLS.sub(lambda found: printable(found[0]), prose)), end="", flush=True)


def say(message: str, *, style: str = "") -> None:
    _console().print(_text(message, style), soft_wrap=True)


def note(message: str) -> None:
    _console(stderr=True).print(_text(message, "dim"), soft_wrap=True)


def print_json(document: Any) -> None:
    print(to_json(document), end="", flush=True)


def to_json(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(style="bold")
    grid.add_column(overflow="fold")
    for name, value in facts:
        grid.add_row(_text(name), _text(value))
    _draw(_console(), grid)


def print_table(table: Table) -> None:
    drawn = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for index, column in enumerate(table.columns):
        numeric = index in table.numeric
        drawn.add_column(_text(column), justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(_text, row))
    console = _console()
    if console.measure(drawn, options=console.options.update_width(_UNWRAPPED))[1] > console.width:
        drawn.padding = 0  # close ranks before anything folds
    notes = [_text(line, "dim") for line in table.notes]
    _draw(console, rich.console.Group("", _text(table.title, "bold cyan"), drawn, *notes))


def _draw(console: rich.console.Console, content: rich.console.RenderableType) -> None:
    """Print without the blanks that rich pads every row with."""
    with console.capture() as capture:
        console.print(content)
    for line in capture.get().splitlines():
        console.print(Text.from_ansi(line.rstrip()), soft_wrap=True)


@contextlib.contextmanager
def progress(first_stage: str, *, measuring: bool = False) -> Iterator[Callable[[str], None]]:
    """Show what is going on, kernel compiles included. Call the result with each next stage.

    While `measuring`, nothing is drawn between stages, because drawing takes the GIL. Such work
    is long, so a log that is no terminal gets a line for each stage.
    """
    display = rich.progress.Progress(
        rich.progress.SpinnerColumn("line"),
        rich.progress.TextColumn("{task.description}{task.fields[kernels]}", markup=False),
        rich.progress.TimeElapsedColumn(),
        console=(console := _console(stderr=True)),
        auto_refresh=not measuring,
        transient=True,
        disable=not console.is_interactive,
    )
    task = display.add_task(_text(first_stage).plain, total=None, kernels="")
    compiled = 0

    def show_stage(stage: str) -> None:
        display.update(task, description=_text(stage).plain, kernels="", refresh=True)
        if measuring and display.disable:
            note(stage)

    def show_compile() -> None:
        nonlocal compiled
        compiled += 1
        if compiled == 1:
            display.console.print(_text("Compiling kernels for this CPU; later runs reuse them."))
        display.update(task, kernels=f" (compiling kernel {compiled})", refresh=True)

    with display, _watching_compiles(show_compile):
        yield show_stage


class _Callback(logging.Handler):
    def __init__(self, callback: Callable[[logging.LogRecord], None], level: int) -> None:
        super().__init__(level)
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        self._callback(record)


@contextlib.contextmanager
def _listening(
    name: str, level: int, callback: Callable[[logging.LogRecord], None]
) -> Iterator[None]:
    logger, handler = logging.getLogger(name), _Callback(callback, level)
    previous = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous)


def _watching_compiles(on_compile: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    def on_record(record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            on_compile()

    return _listening(_KERNEL_LOGGER, logging.INFO, on_record)


def showing_warnings() -> contextlib.AbstractContextManager[None]:
    """Print the runtime's warnings as one line each."""

    def on_record(record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        note(f"calrt: warning: {record.getMessage()}{cause}")

    return _listening("calrt_async", logging.WARNING, on_record)
