"""Recurrent layers against the same layers in float64, which run in numpy."""

from itertools import cycle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.core.tensors import TensorType
from calrt_async.kernels.records import ACTIVATIONS
from tests.support.closeness import Tolerance, assert_close
from tests.support.engine import compile_model, random, run_traced
from tests.support.models import node_model, parse_model, run_compiled

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
CLOSE = Tolerance(absolute=1e-6, of_largest=1e-4, same_dtype=False)


def inputs_of(kind, steps, batch, size, *, width=3, directions=1, layout=0):
    rows = GATES[kind] * size
    inputs = {
        "x": random(steps, batch, width),
        "w": random(directions, rows, width, seed=1) / 2,
        "r": random(directions, rows, size, seed=2) / np.float32(2 * size**0.5),
        "b": random(directions, 2 * rows) / 2,
        "lengths": np.int32((steps - np.arange(batch)) % (steps + 1)),
        "h": random(directions, batch, size, seed=3),
        "c": random(directions, batch, size, seed=4),
        "p": random(directions, 3 * size) / 2,
    }
    inputs |= {name: inputs[name].swapaxes(0, layout) for name in "xhc"}
    return dict(list(inputs.items())[: 8 if kind == "LSTM" else 6])


def check(kind, inputs, *, constant="wrb", omitted=(), **attributes):
    def model_and_feed(dtype):
        given = {n: x if n == "lengths" else x.astype(dtype) for n, x in inputs.items()}
        names = ["" if name in omitted else name for name in inputs]
        constants = {name: given[name] for name in names if name in set(constant)}
        feed = {name: given[name] for name in names if name and name not in constants}
        form = attributes | {"inputs": names, "outputs": 3 if kind == "LSTM" else 2}
        return node_model(kind, feed, constants=constants, **form), feed

    got, kinds = run_traced(*model_and_feed(np.float32))
    assert "numpy" not in kinds
    assert_close(got, run_compiled(*model_and_feed(np.float64)), CLOSE)


@given(kind=st.sampled_from(list(GATES)), data=st.data())
def test_any_form(kind, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    form = {"direction": pick("forward", "reverse", "bidirectional"), "layout": pick(0, 1)}
    form |= pick({}, {"clip": 0.75})
    if kind != "RNN":
        form["input_forget" if kind == "LSTM" else "linear_before_reset"] = pick(0, 1)
    inputs = inputs_of(
        kind, pick(3, 1, 6, 0), pick(1, 2, 7, 13, 0), pick(1, 5, 16, 33, 70),
        directions=1 + (form["direction"] == "bidirectional"), layout=form["layout"],
    )  # fmt: skip
    omitted = [name for name in list(inputs)[3:] if data.draw(st.booleans())]
    check(kind, inputs, constant=pick("wrbp", "", "w", "rh"), omitted=omitted, **form)


@pytest.mark.parametrize(("kind", "name"), list(zip(cycle(GATES), ACTIVATIONS)))
def test_each_direction_has_its_own_activations(kind, name):
    names = (["Tanh"] * FUNCTIONS[kind]) + ["HardSigmoid", "Sigmoid", name][-FUNCTIONS[kind] :]
    form = {"activations": names, "activation_alpha": [0.3, 0.6], "activation_beta": [0.4]}
    check(kind, inputs_of(kind, 3, 2, 20, directions=2), direction="bidirectional", **form)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize(("steps", "batch", "size"), [(4, 3, 300), (3, 200, 9), (60, 40, 100)])
def test_layers_that_are_cut_by_units_rows_and_time(kind, steps, batch, size):
    check(kind, inputs_of(kind, steps, batch, size, directions=2), direction="bidirectional")


def test_a_nan_stays_in_its_row_and_shows_only_within_its_length():
    inputs = inputs_of("GRU", 4, 3, 8)
    inputs["x"][1, 0] = inputs["x"][3, 1] = np.nan
    check("GRU", inputs, direction="reverse")


def test_a_plan_does_not_grow_with_the_sequence():
    inputs = inputs_of("GRU", 1, 1, 64)
    text = "g (float[T,2,3] x) => (float[T,1,2,64] y) { y = GRU(x, w, r) }"
    program = compile_model(parse_model(text, w=inputs["w"], r=inputs["r"]))
    short, long = (
        program.measure([TensorType(np.dtype(np.float32), (steps, 2, 3))]) for steps in (2, 10**6)
    )
    assert len(short.steps) == len(long.steps)
