"""The time loop of LSTM and GRU layers, with ONNX's default activations and gate order."""

from collections.abc import Callable
from typing import Any

from calrt_async.kernels.native.emit import Value, inner, lesser, load, reader, store, vectors
from calrt_async.kernels.native.functions import sigmoid, tanh
from calrt_async.kernels.native.tile import multiply, padded
from calrt_async.kernels.records import RecurrenceRecord

read_recurrence = reader(RecurrenceRecord)


def _lstm(r: Any, row: Value, offset: Value, mask: Any, x: list[Value], h: list[Value]) -> Value:
    keep, show, forget = (sigmoid(x[gate] + h[gate]) for gate in range(3))
    address = r.extra + 4 * row * r.size + offset
    cell = forget * load(address, mask) + keep * tanh(x[3] + h[3])
    store(address, cell, mask)
    return show * tanh(cell)


def _gru(r: Any, row: Value, offset: Value, mask: Any, x: list[Value], h: list[Value]) -> Value:
    """The form with `linear_before_reset`, which PyTorch and Keras export."""
    update, reset = (sigmoid(x[gate] + h[gate]) for gate in range(2))
    candidate = tanh(x[2] + reset * (h[2] + load(r.extra + offset, mask)))
    return candidate + update * (load(r.hidden + 4 * row * r.size + offset, mask) - candidate)


CELLS: dict[str, tuple[int, Callable[..., Value]]] = {"LSTM": (4, _lstm), "GRU": (3, _gru)}


def recur(cell: str) -> Any:
    gate_count, advance = CELLS[cell]

    @inner
    def update(r: Any, row: Value, from_input: Value, from_state: Value, y: Value) -> None:
        for index, mask in vectors(r.size):
            x, h = (
                [load(gates + 4 * (gate * r.size + index), mask) for gate in range(gate_count)]
                for gates in (from_input, from_state)
            )
            hidden = advance(r, row, 4 * index, mask, x, h)
            store(r.hidden + 4 * (row * r.size + index), hidden, mask)
            store(y + 4 * (row * r.size + index), hidden, mask)

    def kernel(record: int, task: int, scratch: int) -> int:
        r = read_recurrence(record)
        first, columns = task * r.batch_block, gate_count * r.size
        rows, stride = lesser(r.batch_block, r.batch - first), 4 * padded(columns)
        state, spare = r.hidden + 4 * first * r.size, scratch + rows * stride
        for step in range(r.steps):
            multiply(r.tile, state, 4 * r.size, rows, r.size, r.weights, columns, scratch, spare)
            for row in range(rows):
                gates = r.gates + step * r.gates_step + 4 * (first + row) * columns
                update(r, first + row, gates, scratch + row * stride, r.y + step * r.y_step)
        return 0

    return kernel
