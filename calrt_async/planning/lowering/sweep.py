"""Steps that run a block function over tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from calrt_async.core.open_sizes import deferred
from calrt_async.kernels.records import SweepRecord
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks

SWEEP = ("sweep.sweep",)

_COLUMN_GRAIN = 64  # whole vectors, panels and cache lines on every target
_ROW_GRAIN = 16  # so that transposes move whole squares
_FEW_ROWS = 48


class Cut(NamedTuple):
    rows: int
    columns: int
    blocks: int
    tasks: int


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def block_size(count: int, parts: int, grain: int = 1) -> int:
    """The multiple of `grain` that cuts `count` into about `parts`."""
    return ceil_div(ceil_div(count, max(parts, 1)), grain) * grain


def sweep(
    builder: Builder,
    kind: str,
    block: int,
    extents: Sequence[int],
    addresses: Sequence[int],
    strides: Sequence[Sequence[int]],
    *,
    flops: int = 0,
    nbytes: int,
    settings: Sequence[int] = (),
    whole: str = "",
    in_turn: bool = False,
    cut: Cut | None = None,
) -> None:
    """The last two axes are the rows and columns of `block`. Missing ones count as 1.

    `whole` is "rows" or "columns" if the function must be given all of those at once, and "few"
    if it goes down its block a vector at a time, which should then stay in L1. `settings`
    are numbers that it finds after the operands. With `in_turn`, blocks run one at a time,
    and there must be some. A function with needs of its own is given a `cut`.
    """
    missing = max(2 - len(extents), 0)
    *outer, rows, columns = (1,) * missing + tuple(extents)
    strides = [[0] * missing + list(own) for own in strides] if missing else strides
    cut = cut or _cut(math.prod(outer), rows, columns, flops, nbytes, whole)
    header = SweepRecord(
        block=block, operand_count=len(addresses) + len(settings), outer_rank=len(outer),
        rows=rows, columns=columns, row_block=cut.rows, column_block=cut.columns,
        blocks=cut.blocks, tasks=cut.tasks,
    )  # fmt: skip
    record = list(header)
    for address, own in zip(addresses, strides, strict=True):
        record += (address, own[-2], own[-1])
    for setting in settings:
        record += (setting, 0, 0)
    for axis, extent in enumerate(outer):
        record += (extent, *[own[axis] for own in strides], *[0] * len(settings))
    tasks, waves = (1, cut.tasks) if in_turn else (cut.tasks, 1)
    builder.add(kind, builder.kernels[SWEEP], tasks, record, flops, nbytes, waves=waves)


@deferred
def _cut(stacked: int, rows: int, columns: int, flops: int, nbytes: int, whole: str) -> Cut:
    """A block's rows and columns, and how many blocks and tasks there are."""
    if not stacked * rows * columns:  # as a border of open width may be
        return Cut(rows, columns, 0, 0)
    tasks, row_block, column_block = count_tasks(flops, nbytes, each_core=4), rows, columns
    if tasks > 1 and stacked % tasks:
        parts = ceil_div(tasks, math.gcd(tasks, stacked)) if stacked < 4 * tasks else 1
        if whole != "rows":
            row_block = block_size(rows, parts, _ROW_GRAIN if rows >= 4 * _ROW_GRAIN * parts else 1)
        if whole != "columns":
            column_block = block_size(columns, parts // ceil_div(rows, row_block), _COLUMN_GRAIN)
    if whole == "few":
        row_block = min(row_block, _FEW_ROWS)
    blocks = stacked * ceil_div(rows, row_block) * ceil_div(columns, column_block)
    return Cut(row_block, column_block, blocks, min(tasks, blocks))
