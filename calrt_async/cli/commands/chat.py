import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from calrt_async import Stream
from calrt_async.cli import options, terminal
from calrt_async.cli.runtimes import open_runtime
from calrt_async.errors import InputError
from calrt_async.text.folder import Folder
from calrt_async.text.settings import SettingArguments, Settings
from calrt_async.text.tokenizer import tokenizers_package

NEW_CHAT = "/new"


def command(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A folder, or hf://OWNER/REPO[@REVISION].")
    ],
    file: options.ModelFile = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message to start with.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most tokens in an answer.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 always takes the likeliest token.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Draw among the N likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Draw among the likeliest that add up to P.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Makes the draws repeatable.")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
) -> None:
    """Chat with a language model. Each line of the input is a turn.

    Ctrl-C stops an answer, /new forgets the conversation, and Ctrl-D ends it.
    """
    wishes = SettingArguments(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    with open_runtime(threads, settings) as runtime:
        # Mistakes come out before the download, whose progress the hub's client shows itself.
        Settings(**wishes)
        tokenizers_package()
        device = runtime.device(device).name
        folder = Folder(source, file)
        if not folder.chat_template and system is not None:
            raise InputError(f"{folder.label} has no chat template, which --system needs")
        with terminal.progress(f"Loading {folder.name}"):
            generator = runtime.load_generator_sync(
                folder.root, file=folder.file, device=device, precision=precision
            )
        if not folder.chat_template:
            terminal.note("The model has no chat template, so it continues each line as it is.")

        messages = opening = [] if system is None else [{"role": "system", "content": system}]
        for line in _lines():
            if line.strip() == NEW_CHAT:
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                said = _show(generator.stream(asked if folder.chat_template else line, **wishes))
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                terminal.note(f"calrt: {error}. Type {NEW_CHAT} to start again.")
            else:
                messages = [*asked, {"role": "assistant", "content": said}]


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        terminal.note(f"Ctrl-C stops an answer, {NEW_CHAT} starts again, and Ctrl-D ends.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeError as error:
            raise InputError(f"the input is not text: {error}") from error
        if not line:
            return
        yield from filter(str.strip, line.removeprefix("\ufeff").rstrip("\n").split("\r"))


def _show(stream: Stream) -> str:
    """Print an answer as it comes, and then its rate. Return as much as was shown."""
    texts: list[str] = []
    start = first = last = time.perf_counter()
    ending = ""
    try:
        for piece in stream:
            last = time.perf_counter()
            first = first if texts else last
            texts.append(piece.text)
            terminal.write(piece.text)
            ending = "; cut short at the limit" if piece.finish_reason == "length" else ""
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        ending = "; stopped"
    finally:
        stream.close()
        if texts or ending:
            terminal.write("\n")
    if texts:
        rate = f", {(len(texts) - 1) / (last - first):.1f} a second" if last > first else ""
        count = f"{len(texts)} token{'s' * (len(texts) > 1)}"
        terminal.note(f"{count}{rate}; the first after {first - start:.2f} s{ending}")
    return "".join(texts)
