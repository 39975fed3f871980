"""Showing and saving a benchmark's report."""

from pathlib import Path

from calrt_async.bench import tables
from calrt_async.bench.html import render_html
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
            _print_tables(report)


def save(report: Report, *, json_file: Path | None, html_file: Path | None) -> None:
    if json_file is not None:
        _write(json_file, terminal.to_json(report.to_document()))
    if html_file is not None:
        _write(html_file, render_html(report))


def _write(path: Path, text: str) -> None:
    with atomic_writer(path) as file:
        file.write(text.encode())
    terminal.note(f"Wrote {path}")


def _print_tables(report: Report) -> None:
    terminal.print_facts(tables.facts(report))
    terminal.print_table(tables.device_table(report))
    scenarios = [scenario for scenario in tables.SCENARIOS if tables.runs_of(report, scenario)]
    for scenario in scenarios:
        terminal.print_table(tables.scenario_table(report, scenario))
    if scenarios:
        terminal.say("")
        terminal.say(tables.LEGEND, style="dim")
