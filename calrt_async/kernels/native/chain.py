"""Runs neighbouring steps together, a few rows at a time.

What passes between them then stays in a thread's cache, and never has a place in the arena. They
are the usual kernels: each turn, they get a copy of their records that is aimed at its rows.
"""

from typing import Any

from calrt_async.kernels.chain_records import CHAIN_BYTES, ChainRecord, PreparedRecord
from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.emit import call, greater, lesser, reader, set_word, word
from calrt_async.kernels.native.gemm import GEMM_BYTES, read_gemm
from calrt_async.kernels.native.slide import SLIDE_BYTES, read_slide
from calrt_async.kernels.native.sweep import ceil_div
from calrt_async.kernels.records import GemmRecord, SlideRecord
from calrt_async.kernels.table import HEADER_WORDS, MAX_RECORD_WORDS, SCRATCH_BYTES

read_chain, read_prepared = reader(ChainRecord), reader(PreparedRecord)
_HEADER_BYTES = 8 * HEADER_WORDS
_STEPS_AT = 8 * len(ChainRecord._fields)
_OPERANDS_AT = 8 * len(PreparedRecord._fields)
_COPY_AT = SCRATCH_BYTES - CHAIN_BYTES - 8 * MAX_RECORD_WORDS
_MADE_AT = _COPY_AT - 8
_RING_AT = SCRATCH_BYTES - CHAIN_BYTES
_LONGEST_BLOCK = 192  # rows, which are read again for each panel

_A, _FIRST_ROW, _ROWS, _ROW_BLOCK, _COLUMN_BLOCK = map(
    GemmRecord._fields.index, ("a", "first_row", "rows", "row_block", "column_block")
)
_COLUMNS_OUTERMOST = GemmRecord._fields.index("columns_outermost")
_X, _FIRST_LINE, _LINES, _TASKS, _WRAP_ROW, _WRAP_BYTES = map(
    SlideRecord._fields.index, ("x", "first_row", "out_rows", "tasks", "wrap_row", "wrap_bytes")
)


@outer
def _following(step: int) -> int:
    return step + _HEADER_BYTES + 8 * word(step, 2)


@outer
def _multiply(step: int, first: int, count: int, scratch: int) -> None:
    """Run a convolution's step for these output pixels."""
    record = step + _HEADER_BYTES
    set_word(record, _FIRST_ROW, first)
    set_word(record, _ROWS, count)
    set_word(record, _ROW_BLOCK, _LONGEST_BLOCK)
    set_word(record, _COLUMN_BLOCK, read_gemm(record).columns)
    for block in range(ceil_div(count, _LONGEST_BLOCK)):
        call(word(step, 0), record, block, scratch)


@outer
def _aim(operand: int, pixel: int, address: int) -> None:
    """Move an output so that this pixel of it comes to lie at `address`."""
    set_word(operand, 0, address - pixel * word(operand, 1))


@outer
def _run_band(c: ChainRecord, steps: int, task: int, scratch: int) -> None:
    before, original = scratch + _COPY_AT, steps - scratch - _COPY_AT
    window = _following(before) if c.ring_rows else before
    record, after = window + _HEADER_BYTES, _following(window)
    s = read_slide(record + original)
    ring = scratch + _RING_AT
    between = ring + (c.ring_rows * s.row_stride + 63 & -64)
    row, end = s.out_rows * task // c.tasks, s.out_rows * (task + 1) // c.tasks
    made = word(scratch + _MADE_AT, 0)  # the ring has rows up to this one, over all images
    set_word(record, _TASKS, 1)
    while row < end:
        image, y = divmod(row, s.out_height)
        count = lesser(lesser(c.turn_rows, end - row), s.out_height - y)
        if c.ring_rows:
            origin, top = image * s.height, y * s.step_down - s.pad_top
            bottom = top + (count - 1) * s.step_down + (s.kernel_height - 1) * s.dilation_down
            low, high = origin + greater(top, 0), origin + lesser(bottom + 1, s.height)
            made = greater(made, low)
            while made < high:
                slot = made % c.ring_rows
                rows = lesser(high - made, c.ring_rows - slot)
                _aim(
                    before + _HEADER_BYTES + GEMM_BYTES, made * s.width, ring + slot * s.row_stride
                )
                _multiply(before, made * s.width, rows * s.width, scratch)
                made += rows
            lap = low - low % c.ring_rows - origin  # the image's row that the ring starts with
            set_word(record, _X, ring - image * s.image_stride - lap * s.row_stride)
            set_word(record, _WRAP_ROW, lap + c.ring_rows)
            set_word(record, _WRAP_BYTES, c.ring_rows * s.row_stride)
        set_word(record, _FIRST_LINE, row)
        set_word(record, _LINES, count)
        if c.has_after:
            _aim(record + SLIDE_BYTES, row * s.out_width, between)
        call(word(window, 0), record, 0, scratch)
        if c.has_after:
            set_word(after + _HEADER_BYTES, _A, word(record + SLIDE_BYTES, 0))
            _multiply(after, row * s.out_width, count * s.out_width, scratch)
        row += count
    set_word(scratch + _MADE_AT, 0, made)


def chain() -> Any:
    """A sliding window with the convolutions before and after it."""

    def kernel(record: int, task: int, scratch: int) -> int:
        c, step = read_chain(record), record + _STEPS_AT
        if c.turn_rows:
            if not (task and word(scratch, 0)):  # Otherwise the ring goes on from the last task.
                set_word(scratch + _MADE_AT, 0, 0)
                for index in range(c.words):
                    set_word(scratch + _COPY_AT, index, word(step, index))
            _run_band(c, step, task, scratch)
            return 0
        wave, share = divmod(task, c.tasks)
        for _ in range(wave):
            step = _following(step)
        tasks = word(step, 1)
        for own in range(tasks * share // c.tasks, tasks * (share + 1) // c.tasks):
            call(word(step, 0), step + _HEADER_BYTES, own, scratch)
        return 0

    return kernel


def prepared() -> Any:
    """A formula with the product that reads it. Each of the product's tasks makes its own rows."""

    def kernel(record: int, task: int, scratch: int) -> int:
        p, operands = read_prepared(record), scratch + _COPY_AT
        step = operands + 8 * p.operand_words
        words = p.operand_words + HEADER_WORDS + word(record + _OPERANDS_AT, p.operand_words + 2)
        for index in range(words):
            set_word(operands, index, word(record + _OPERANDS_AT, index))
        g = read_gemm(step + _HEADER_BYTES)
        block, across = divmod(task, ceil_div(g.columns, g.column_block))
        first = block * g.row_block
        _aim(operands, first, scratch + _RING_AT)
        if not (across and word(scratch, 0)):  # Otherwise the last task has left these rows.
            call(p.formula, operands, first, 0, lesser(g.row_block, g.rows - first), p.depth, 0, 0)
        set_word(step + _HEADER_BYTES, _COLUMNS_OUTERMOST, 0)
        set_word(step + _HEADER_BYTES, _A, word(operands, 0))
        return call(word(step, 0), step + _HEADER_BYTES, task, scratch)

    return kernel
