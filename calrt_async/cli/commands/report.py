from pathlib import Path
from typing import Annotated

import typer

from calrt_async.bench.report import read_report
from calrt_async.cli import options
from calrt_async.cli.reports import present, present_differences


def command(
    file: Annotated[list[Path], typer.Argument(metavar="FILE...", help="JSON from `calrt bench`.")],
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Show a benchmark that this or any earlier release saved, or turn it into HTML.

    With several files, show how each later one differs from the first.
    """
    options.check_targets(html, keep=file)
    reports = [(str(path), read_report(path)) for path in file]
    if len(reports) == 1:
        present(reports[0][1], as_json=as_json, html_file=html)
    else:
        present_differences(reports, as_json=as_json, html_file=html)
