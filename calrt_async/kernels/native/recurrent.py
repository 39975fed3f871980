"""The time loop of recurrent layers.

A task takes some rows and hidden units of one direction through some steps. Each step multiplies
the rows that are still running by each gate's weights, and `cells.py` makes new states of the sums.
The hidden state that a step reads is the row of `y` that the step before wrote, so tasks that share
a row need only keep to the same wave.
"""

from typing import Any

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.cells import ADVANCE, Part, Rows
from calrt_async.kernels.native.emit import Value, call, inner, lesser, reader, set_word, word
from calrt_async.kernels.native.sweep import ceil_div, run_block
from calrt_async.kernels.native.tile import PANEL, ROWS, padded, prefetch_step, prefetched
from calrt_async.kernels.records import CELLS, RECURRENT_ROWS, RecurrenceRecord

read_recurrence = reader(RecurrenceRecord)
_LIST_BYTES = 8 * RECURRENT_ROWS


@inner
def length_of(r: Any, row: Value) -> Value:
    length = emit.Variable(r.steps)
    with emit.when(~r.lengths.equals(0)):
        length.value = emit.load(r.lengths + 4 * row, kind=emit.I32).convert("sext", emit.I64)
    return length.value


@inner
def start_row(r: Any, part: Part, row: Value, length: Value) -> None:
    """A row of no steps ends with states of zero."""
    first = r.first_c + part.direction * r.first_c_direction + row * r.first_c_row
    state = part.direction * r.state_direction + row * r.state_row
    for index, mask in emit.vectors(part.units):
        at = 4 * (part.first_unit + index)
        emit.store(r.h + state + at, emit.floats(0), mask)
        emit.store(r.c + state + at, emit.select(length > 0, emit.load(first + at, mask), 0), mask)


@inner
def clear_output(part: Part, y: Value) -> None:
    for index, mask in emit.vectors(part.units):
        emit.store(y + 4 * (part.first_unit + index), emit.floats(0), mask)


@outer
def find_running(r: RecurrenceRecord, part: Part, time: int, numbers: int, states: int) -> int:
    """List the rows that reach `time`, and the hidden state of each before it. Gives how many.

    The others' output is zero.
    """
    count, before = 0, time + 1 if part.is_backwards else time - 1
    for row in range(part.first_row, part.first_row + part.rows):
        length = lesser(length_of(r, row), r.steps)
        y = r.y + row * r.y_row + 4 * part.direction * r.size
        if time < length:
            first = r.first_h + part.direction * r.first_h_direction + row * r.first_h_row
            set_word(numbers, count, row)
            set_word(states, count, y + before * r.y_step if 0 <= before < length else first)
            count += 1
        else:
            clear_output(part, y + time * r.y_step)
    return count


@outer
def multiply_gates(
    r: RecurrenceRecord, part: Part, rows: Rows, lines: int, first_gate: int, gates: int
) -> None:
    """Odd steps take the panels backwards, and so begin with those that are still in the cache."""
    panels, tiles = ceil_div(part.units, PANEL), ceil_div(rows.total, ROWS)
    height, turn = ceil_div(rows.total, tiles), -1 if rows.time & 1 else 1
    for gate_index in range(gates):
        gate = first_gate + (gate_index if turn > 0 else gates - 1 - gate_index)
        matrix = r.weights + part.direction * r.weights_direction + gate * r.weights_gate
        for index in range(panels):
            unit = PANEL * (index if turn > 0 else panels - 1 - index)
            width = lesser(PANEL, padded(part.units - unit))
            panel = matrix + 4 * (part.first_unit + unit) * r.size
            sums = rows.sums + gate * rows.total * part.stride + 4 * unit
            ahead = panel + turn * 4 * width * r.size
            step = prefetch_step(rows.total, width) if rows.total > 1 else 64
            for tile in range(tiles):
                row = tile * height
                call(
                    r.tile, lesser(height, rows.total - row), width, lines + 8 * row, r.tap, 1,
                    panel, sums + row * part.stride, part.stride, 0, 0, ahead, step,
                )  # fmt: skip
                ahead += prefetched(r.size, step)


@inner
def dot_gates(r: Any, part: Part, rows: Rows, lines: Value, first: Value, gates: Value) -> None:
    """The same from the weights as the model has them."""
    for gate in emit.loop(first + gates, start=first):
        matrix = r.weights + part.direction * r.weights_direction + gate * r.weights_gate
        for row in emit.loop(rows.total):
            out = rows.sums + (gate * rows.total + row) * part.stride
            operands = [
                (out, 0, 4),
                (emit.load_word(lines, row), 0, 0),
                (matrix + 4 * part.first_unit * r.size, 0, 4 * r.size),
                (r.size, 0, 0),
            ]
            # The last vector's spare lanes must not hold what would slow the arithmetic.
            emit.store(out + part.stride - emit.VECTOR_BYTES, emit.floats(0))
            run_block(r.dots, operands, 1, part.units)


def recur(cell: str) -> Any:
    gates, phases = CELLS[cell]
    early_gates = gates - (phases - 1)  # the last gate may have to wait for the others
    advance = inner(ADVANCE[cell])

    def kernel(record: int, task: int, scratch: int) -> int:
        r = read_recurrence(record)
        rest, unit_block = divmod(task, ceil_div(r.size, r.unit_block))
        rest, row_block = divmod(rest, ceil_div(r.batch, r.row_block))
        wave, direction = divmod(rest, r.directions)
        first_row, first_unit = row_block * r.row_block, unit_block * r.unit_block
        units = lesser(r.unit_block, r.size - first_unit)
        part = Part(
            direction=direction, is_backwards=direction | r.reverse,
            first_row=first_row, rows=lesser(r.row_block, r.batch - first_row),
            first_unit=first_unit, units=units, stride=4 * padded(units),
        )  # fmt: skip
        if wave == 0:
            for row in range(first_row, first_row + part.rows):
                length = length_of(r, row)
                if not 0 <= length <= r.steps:
                    return 1
                start_row(r, part, row, length)

        numbers, states, recalled = scratch, scratch + _LIST_BYTES, scratch + 2 * _LIST_BYTES
        first_tick = wave * r.wave_ticks
        for tick in range(first_tick, lesser(first_tick + r.wave_ticks, r.steps * phases)):
            step, phase = divmod(tick, phases)
            time = r.steps - 1 - step if part.is_backwards else step
            rows = Rows(
                time=time, phase=phase, total=find_running(r, part, time, numbers, states),
                numbers=numbers, states=states, sums=scratch + 3 * _LIST_BYTES,
            )  # fmt: skip
            if rows.total == 0:
                continue
            lines, first_gate, count = states, 0, early_gates
            if phase:
                first = r.recalled + direction * r.state_direction
                for index in range(rows.total):
                    set_word(recalled, index, first + word(numbers, index) * r.state_row)
                lines, first_gate, count = recalled, early_gates, 1
            if r.dots:
                dot_gates(r, part, rows, lines, first_gate, count)
            else:
                multiply_gates(r, part, rows, lines, first_gate, count)
            advance(r, part, rows)
        return 0

    return kernel
