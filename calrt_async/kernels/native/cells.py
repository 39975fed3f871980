"""What recurrent cells make of their gates' sums.

A step is a few passes over sums that lie in the cache. Activations have passes of their own, in one
function that is told which to apply, so that no choice of them costs a compile.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from calrt_async.kernels.native import emit, functions
from calrt_async.kernels.native.emit import Value, at_least, at_most, load, select, store
from calrt_async.kernels.records import ACTIVATIONS

_FUNCTIONS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "sigmoid": lambda x, *_: functions.sigmoid(x),
    "tanh": lambda x, *_: functions.tanh(x),
    "relu": lambda x, *_: at_least(x, 0.0),
    "softsign": lambda x, *_: x / (1.0 + functions.builtin("fabs", x)),
    "softplus": lambda x, *_: functions.softplus(x),
    "leakyrelu": lambda x, alpha, _: select(x >= 0, x, alpha * x),
    "thresholdedrelu": lambda x, alpha, _: select(x > alpha, x, 0.0),
    "elu": lambda x, alpha, _: select(x >= 0, x, alpha * functions.expm1_negative(x)),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * functions.tanh(beta * x),
    "hardsigmoid": lambda x, alpha, beta: at_most(at_least(alpha * x + beta, 0.0), 1.0),
}


def activate() -> Any:
    """In place, on whole vectors. `activation` is one of `RecurrenceRecord.activations`."""

    @emit.inner
    def apply(activation: Value, start: Value, end: Value) -> None:
        choice, *parameters = (load(activation + 4 * i, kind=emit.F32) for i in range(4))
        alpha, beta, clip = map(emit.splat, parameters)
        for case in emit.switch(choice.convert("fptosi", emit.I32), len(ACTIVATIONS)):
            for address in emit.loop(end, start=start, step=emit.VECTOR_BYTES):
                x = at_most(at_least(load(address), -clip), clip)
                store(address, _FUNCTIONS[ACTIVATIONS[case]](x, alpha, beta))

    def kernel(activation: int, start: int, end: int) -> int:
        return apply(activation, start, end)

    return kernel


class Part(NamedTuple):
    """A task's share of a layer."""

    direction: Any
    is_backwards: Any
    first_row: Any
    rows: Any
    first_unit: Any
    units: Any
    stride: Any
    """Of a row of sums."""


class Rows(NamedTuple):
    """Those of a part that take one step."""

    time: Any
    phase: Any
    total: Any
    numbers: Any
    states: Any
    """Lists of each one's place in the batch, and of the address of its hidden state."""
    sums: Any
    """`[gate, row, padded units]`."""


class _Units:
    """One vector of one row's hidden units, and where each tensor has them."""

    def __init__(self, step: "_Step", index: Value, unit: Value, mask: Value | None) -> None:
        r, part, rows = self._r, self._part, self._rows = step.record, step.part, step.rows
        self._step, self._index, self._mask = step, index, mask
        self._row, self._at = emit.load_word(rows.numbers, index), 4 * (part.first_unit + unit)
        self._sums = index * part.stride + 4 * unit
        self._state = part.direction * r.state_direction + self._row * r.state_row + self._at

    def __getitem__(self, gate: int) -> Value:
        return load(self._step.sums(gate) + self._sums)

    def __setitem__(self, gate: int, x: Value) -> None:
        store(self._step.sums(gate) + self._sums, x)

    def from_input(self, gate: int) -> Value:
        """The input's part of a gate, with its bias."""
        r, earlier = self._r, self._part.direction * self._step.gates
        line = r.gates + self._rows.time * r.gates_step + self._row * r.gates_row
        return self._read(line, earlier + gate) + self._bias(gate)

    def from_state(self, gate: int) -> Value:
        return self[gate] + self._bias(self._step.gates + gate)

    def total(self, gate: int) -> Value:
        return self.from_input(gate) + self.from_state(gate)

    def peephole(self, gate: int) -> Value:
        return self._read(self._r.peepholes, 3 * self._part.direction + gate)

    def hidden(self) -> Value:
        return self._read(emit.load_word(self._rows.states, self._index))

    def kept(self, states: Value) -> Value:
        return load(states + self._state)

    def keep(self, states: Value, x: Value) -> None:
        store(states + self._state, x)  # their rows are padded

    def give(self, hidden: Value) -> None:
        r = self._r
        y = r.y + self._rows.time * r.y_step + self._row * r.y_row
        store(y + 4 * self._part.direction * r.size + self._at, hidden, self._mask)
        self.keep(r.h, hidden)

    def _bias(self, index: int) -> Value:
        return self._read(self._r.bias + self._part.direction * self._r.bias_direction, index)

    def _read(self, address: Value, vector: Any = 0) -> Value:
        return load(address + 4 * vector * self._r.size + self._at, self._mask)


class _Step:
    def __init__(self, gates: int, record: Any, part: Part, rows: Rows) -> None:
        self.gates, self.record, self.part, self.rows = gates, record, part, rows

    def __iter__(self) -> Iterator[_Units]:
        """Emits a pass."""
        for index in emit.loop(self.rows.total):
            for unit, mask in emit.vectors(self.part.units):
                yield _Units(self, index, unit, mask)

    def sums(self, gate: int) -> Value:
        return self.rows.sums + gate * self.rows.total * self.part.stride

    def activate(self, function: int, gate: int, count: int = 1) -> None:
        r = self.record
        activation = r.activations + self.part.direction * r.activations_direction + 16 * function
        emit.invoke(r.activate, activation, self.sums(gate), self.sums(gate + count))


def _rnn(r: Any, part: Part, rows: Rows) -> None:
    step = _Step(1, r, part, rows)
    for x in step:
        x[0] = x.total(0)
    step.activate(0, 0)
    for x in step:
        x.give(x[0])


_UPDATE, _RESET, _NEW = range(3)


def _open_gates(step: _Step) -> None:
    for x in step:
        x[_UPDATE], x[_RESET] = x.total(_UPDATE), x.total(_RESET)
    step.activate(0, _UPDATE, 2)


def _blend(step: _Step, update_of: Callable[[_Units], Value]) -> None:
    step.activate(1, _NEW)
    for x in step:
        update = update_of(x)
        x.give((1.0 - update) * x[_NEW] + update * x.hidden())


def _gru(r: Any, part: Part, rows: Rows) -> None:
    step = _Step(3, r, part, rows)
    for is_first in emit.either(rows.phase.equals(0)):
        if is_first:
            _open_gates(step)
            for x in step:
                x.keep(r.c, x[_UPDATE])
                x.keep(r.recalled, x[_RESET] * x.hidden())
        else:
            for x in step:
                x[_NEW] = x.total(_NEW)
            _blend(step, lambda x: x.kept(r.c))


def _linear_gru(r: Any, part: Part, rows: Rows) -> None:
    step = _Step(3, r, part, rows)
    _open_gates(step)
    for x in step:
        x[_NEW] = x.from_input(_NEW) + x[_RESET] * x.from_state(_NEW)
    _blend(step, lambda x: x[_UPDATE])


def _lstm(r: Any, part: Part, rows: Rows) -> None:
    step, (admit, show, forget, new) = _Step(4, r, part, rows), range(4)
    for x in step:
        for gate in range(4):
            x[gate] = x.total(gate)
    with emit.when(~r.peepholes.equals(0)):
        for x in step:
            for gate in (admit, forget):
                x[gate] += x.peephole(gate) * x.kept(r.c)
    step.activate(0, admit)
    step.activate(0, forget)
    step.activate(1, new)
    for x in step:
        kept = select(r.couples_gates.equals(0), x[forget], 1.0 - x[admit]) * x.kept(r.c)
        x[new] = cell = kept + x[admit] * x[new]
        x.keep(r.c, cell)
    with emit.when(~r.peepholes.equals(0)):
        for x in step:
            x[show] += x.peephole(show) * x[new]
    step.activate(0, show)
    step.activate(2, new)
    for x in step:
        x.give(x[show] * x[new])


ADVANCE = {"RNN": _rnn, "GRU": _gru, "linear GRU": _linear_gru, "LSTM": _lstm}
