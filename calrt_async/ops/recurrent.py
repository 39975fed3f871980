"""Recurrent layers. They share the walk through time, and differ in the cell."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Final

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice, require_dtype

Activation = Callable[[np.ndarray], np.ndarray]
State = tuple[np.ndarray, ...]

# Each function, with the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: Final[dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda alpha, x: np.where(x >= 0, x, alpha * x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda alpha, x: np.where(x >= 0, x, alpha * np.expm1(x)), (1.0,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


@attrs.frozen
class _Direction:
    """What a cell needs besides its input and state."""

    recurrence: np.ndarray  # [hidden, gates * hidden]
    bias: np.ndarray  # of the recurrence
    activations: Sequence[Activation]
    peepholes: np.ndarray | None


@attrs.frozen(kw_only=True)
class Recurrent(Operator):
    gates: ClassVar[int]
    states: ClassVar[int] = 1
    default_activations: ClassVar[tuple[str, ...]]

    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    activations: tuple[str, ...] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def __attrs_post_init__(self) -> None:
        require_choice("direction", self.direction, ("forward", "reverse", "bidirectional"))
        require_choice("layout", self.layout, (0, 1))
        needed = self.directions * len(self.default_activations)
        if 0 < len(self.activations) < needed:
            raise ModelError(f"expected {needed} activations, not {len(self.activations)}")
        for name in self.activations:
            if name.lower() not in _ACTIVATIONS:
                raise UnsupportedError(f"unknown activation {name!r}")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def chosen_activations(self) -> list[tuple[str, tuple[float, ...]]]:
        """Names and parameters. Each takes the next alpha and beta only if it has a use for it."""
        supplies = (iter(self.activation_alpha), iter(self.activation_beta))
        usual = self.default_activations * self.directions
        names = [name.lower() for name in self.activations[: len(usual)] or usual]
        return [(name, tuple(map(next, supplies, _ACTIVATIONS[name][1]))) for name in names]

    def check(self, x: TensorType, w: TensorType, r: TensorType, *rest: TensorType | None) -> None:
        require_dtype(x, FLOATS)
        if x.rank != 3 or r.rank != 3:
            raise ModelError(f"X and R have ranks {x.rank} and {r.rank}; expected 3")
        hidden = r.shape[2] if self.hidden_size is None else self.hidden_size
        if hidden < 1:
            raise ModelError(f"the hidden size is {hidden}")
        batch, rows = x.shape[1 - self.layout], self.gates * hidden
        expected = {
            "W": (self.directions, rows, x.shape[2]),
            "R": (self.directions, rows, hidden),
            "B": (self.directions, 2 * rows),
            "sequence_lens": (batch,),
            "initial_h": self._state_shape(batch, hidden),
            "initial_c": self._state_shape(batch, hidden),
            "P": (self.directions, 3 * hidden),
        }
        for (name, shape), given in zip(expected.items(), (w, r, *rest), strict=False):
            dtype = np.dtype(np.int32) if name == "sequence_lens" else x.dtype
            if given is not None and (given.shape != shape or given.dtype != dtype):
                raise ModelError(
                    f"{name} is {given.dtype} {list(given.shape)}; expected {dtype} {list(shape)}"
                )
        check_size((*x.shape[:2], rows), x.dtype.itemsize)

    def infer_types(
        self, x: TensorType, w: TensorType, r: TensorType, *rest: TensorType | None
    ) -> tuple[TensorType, ...]:
        state = self._state_shape(x.shape[1 - self.layout], r.shape[2])
        shape = (*x.shape[:2], *state[1:]) if self.layout else (x.shape[0], *state)
        return TensorType(x.dtype, shape), *(TensorType(x.dtype, state) for _ in range(self.states))

    def compute(
        self,
        x: np.ndarray,
        w: np.ndarray,
        r: np.ndarray,
        b: np.ndarray | None = None,
        sequence_lens: np.ndarray | None = None,
        initial_h: np.ndarray | None = None,
    ) -> State:
        return self._unroll(x, w, r, b, sequence_lens, [initial_h], None)

    def _cell(self, projected: np.ndarray, state: State, direction: _Direction) -> State:
        """One step, from the input's share of the gates and the previous state."""
        raise NotImplementedError

    def _unroll(
        self,
        x: np.ndarray,
        w: np.ndarray,
        r: np.ndarray,
        b: np.ndarray | None,
        lengths: np.ndarray | None,
        initial: Sequence[np.ndarray | None],
        peepholes: np.ndarray | None,
    ) -> State:
        dtype, wide = x.dtype, np.promote_types(x.dtype, np.float32)
        x = x.swapaxes(0, self.layout).astype(wide, copy=False)
        (steps, batch, _), (_, rows, hidden) = x.shape, r.shape
        lengths = np.full(batch, steps) if lengths is None else lengths
        if ((lengths < 0) | (lengths > steps)).any():
            raise InputError(f"sequence_lens must lie between 0 and {steps}")
        b = np.zeros((self.directions, 2 * rows), wide) if b is None else b.astype(wide)
        y = np.zeros((steps, self.directions, batch, hidden), wide)
        final = np.zeros((self.states, self.directions, batch, hidden), wide)
        for target, given in zip(final, initial, strict=True):
            if given is not None:
                target[...] = given.swapaxes(0, self.layout)
        final[:, :, lengths == 0] = 0

        functions = [partial(_ACTIVATIONS[name][0], *p) for name, p in self.chosen_activations()]
        each = len(self.default_activations)
        for index in range(self.directions):
            direction = _Direction(
                r[index].T.astype(wide, copy=False),
                b[index, rows:],
                functions[index * each : (index + 1) * each],
                None if peepholes is None else peepholes[index].astype(wide),
            )
            projected = x @ w[index].T.astype(wide, copy=False) + b[index, :rows]
            order = range(lengths.max(initial=0))
            for step in reversed(order) if index or self.direction == "reverse" else order:
                running = (step < lengths)[:, None]
                state = self._cell(projected[step], tuple(final[:, index]), direction)
                np.copyto(final[:, index], state, where=running)
                np.copyto(y[step, index], state[0], where=running)

        y = y.transpose(2, 0, 1, 3) if self.layout else y
        results = (y, *(state.swapaxes(0, self.layout) for state in final))
        return tuple(result.astype(dtype, copy=False) for result in results)

    def _state_shape(self, batch: int, hidden: int) -> Shape:
        if self.layout:
            return (batch, self.directions, hidden)
        return (self.directions, batch, hidden)

    def _clipped(self, x: np.ndarray) -> np.ndarray:
        return x if self.clip is None else np.clip(x, -self.clip, self.clip)


@operator("RNN", since=7)
@attrs.frozen(kw_only=True)
class RNN(Recurrent):
    gates = 1
    default_activations = ("tanh",)

    def _cell(self, projected: np.ndarray, state: State, direction: _Direction) -> State:
        (activate,), (h,) = direction.activations, state
        return (activate(self._clipped(projected + h @ direction.recurrence + direction.bias)),)


@operator("GRU", since=7)
@attrs.frozen(kw_only=True)
class GRU(Recurrent):
    """Gates are stored in the order update, reset, candidate."""

    gates = 3
    default_activations = ("sigmoid", "tanh")

    linear_before_reset: int = 0

    def _cell(self, projected: np.ndarray, state: State, direction: _Direction) -> State:
        (gate, activate), (h,) = direction.activations, state
        split = 2 * h.shape[1]
        gates = projected[:, :split] + h @ direction.recurrence[:, :split] + direction.bias[:split]
        update, reset = np.split(gate(self._clipped(gates)), 2, axis=1)
        weights, bias = direction.recurrence[:, split:], direction.bias[split:]
        if self.linear_before_reset:
            recalled = reset * (h @ weights + bias)
        else:
            recalled = (reset * h) @ weights + bias
        candidate = activate(self._clipped(projected[:, split:] + recalled))
        return ((1 - update) * candidate + update * h,)


@operator("LSTM", since=7)
@attrs.frozen(kw_only=True)
class LSTM(Recurrent):
    """Gates are stored in the order input, output, forget, candidate."""

    gates = 4
    states = 2
    default_activations = ("sigmoid", "tanh", "tanh")

    input_forget: int = 0

    def compute(
        self,
        x: np.ndarray,
        w: np.ndarray,
        r: np.ndarray,
        b: np.ndarray | None = None,
        sequence_lens: np.ndarray | None = None,
        initial_h: np.ndarray | None = None,
        initial_c: np.ndarray | None = None,
        p: np.ndarray | None = None,
    ) -> State:
        return self._unroll(x, w, r, b, sequence_lens, [initial_h, initial_c], p)

    def _cell(self, projected: np.ndarray, state: State, direction: _Direction) -> State:
        (gate, activate, emit), (h, c) = direction.activations, state
        gates = projected + h @ direction.recurrence + direction.bias
        admit, output, forget, candidate = np.split(gates, 4, axis=1)
        peep = None if direction.peepholes is None else direction.peepholes.reshape(3, -1)
        if peep is not None:
            admit, forget = admit + peep[0] * c, forget + peep[2] * c
        admit = gate(self._clipped(admit))
        forget = 1 - admit if self.input_forget else gate(self._clipped(forget))
        c = forget * c + admit * activate(self._clipped(candidate))
        if peep is not None:
            output = output + peep[1] * c
        return gate(self._clipped(output)) * emit(c), c
