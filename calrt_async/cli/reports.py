"""Showing and saving a benchmark's report."""

from collections.abc import Sequence
from pathlib import Path

from calrt_async.bench.html import render_html
from calrt_async.bench.pages import Page, differences_document, differences_page, report_page
from calrt_async.bench.report import Report
from calrt_async.cli import terminal
from calrt_async.core.atomic_files import atomic_writer


def present(
    report: Report, *, as_json: bool, json_file: Path | None = None, html_file: Path | None = None
) -> None:
    # Neither a closed pipe nor a full disk should cost the other copy of the measurements.
    try:
        save(report, json_file=json_file, html_file=html_file)
    finally:
        if as_json:
            terminal.print_json(report.to_document())
        else:
            _print(report_page(report))


def present_differences(
    reports: Sequence[tuple[str, Report]], *, as_json: bool, html_file: Path | None
) -> None:
    page = differences_page(reports)
    if html_file is not None:
        _write(html_file, render_html(page))
    if as_json:
        terminal.print_json(differences_document(reports))
    else:
        _print(page)


def save(report: Report, *, json_file: Path | None, html_file: Path | None) -> None:
    if json_file is not None:
        _write(json_file, terminal.to_json(report.to_document()))
    if html_file is not None:
        _write(html_file, render_html(report_page(report)))


def _write(path: Path, text: str) -> None:
    with atomic_writer(path) as file:
        file.write(text.encode())
    terminal.note(f"Wrote {path}")


def _print(page: Page) -> None:
    terminal.print_facts(page.facts)
    for section in page.sections:
        terminal.print_table(section.table)
    if page.legend:
        terminal.say("")
        terminal.say(page.legend, style="dim")
