"""Showing the layers that do most to a device's error."""

from collections.abc import Sequence

from calrt_async.bench.deviation import EXACT
from calrt_async.bench.effects import Effect
from calrt_async.bench.tables import error_text
from calrt_async.bench.text import Table, percent
from calrt_async.cli import terminal

_LISTED = 5


def print_ranking(effects: Sequence[Effect], device: str, *notes: str) -> None:
    harmful = [effect for effect in effects if effect.on_outputs not in (None, EXACT)]
    if unmeasured := sum(effect.on_outputs is None for effect in effects):
        notes = (f"{device} cannot run {unmeasured} of the layers by themselves.", *notes)
    if not harmful:
        for line in ("No layer changes the outputs by itself.", *notes) if effects else ():
            terminal.say(line)
        return
    terminal.print_table(
        Table(
            title=f"Error in the outputs with only this layer on {device}",
            columns=("layer", "operators", "error", "share of work"),
            rows=[
                (x.nodes[0], "+".join(x.op_types), error_text(x.on_outputs), percent(x.share))
                for x in harmful[:_LISTED]
            ],
            numeric=(2, 3),
            notes=notes,
        )
    )
