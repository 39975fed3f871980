import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import InputError, ModelError
from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import assert_node_agrees, normal, run_outputs, whole

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}


def all_inputs(kind, *, steps=3, batch=2, width=4, hidden=5, directions=1):
    rows = GATES[kind] * hidden
    inputs = [
        normal(steps, batch, width),
        normal(directions, rows, width, seed=1) / 2,
        normal(directions, rows, hidden, seed=2) / 2,
        normal(directions, 2 * rows),
        whole(1, steps, batch, dtype=np.int32),
        normal(directions, batch, hidden, seed=3),
        normal(directions, batch, hidden, seed=4),
        normal(directions, 3 * hidden),
    ]
    return inputs if kind == "LSTM" else inputs[:6]


def output_count(kind):
    return 3 if kind == "LSTM" else 2


@pytest.mark.parametrize("kind", GATES)
@given(data=st.data())
def test_matches_onnxruntime(kind, data):
    direction = data.draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    directions = 2 if direction == "bidirectional" else 1
    sizes = {name: data.draw(st.integers(1, 5)) for name in ("steps", "batch", "width", "hidden")}
    inputs = all_inputs(kind, directions=directions, **sizes)
    inputs[3:] = [x if data.draw(st.booleans()) else None for x in inputs[3:]]
    attributes = {"direction": direction, "hidden_size": sizes["hidden"]}
    if data.draw(st.booleans()):
        attributes["clip"] = 0.75
    if data.draw(st.booleans()):
        count = directions * FUNCTIONS[kind]
        names = st.sampled_from(["Sigmoid", "Tanh", "Softsign"])
        attributes["activations"] = data.draw(st.lists(names, min_size=count, max_size=count))
    if kind != "RNN":
        flag = "input_forget" if kind == "LSTM" else "linear_before_reset"
        attributes[flag] = data.draw(st.integers(0, 1))
    assert_node_agrees(kind, *inputs, outputs=output_count(kind), **attributes)


def test_only_activations_with_parameters_take_them():
    assert_node_agrees(
        "LSTM",
        *all_inputs("LSTM")[:4],
        hidden_size=5,
        activations=["HardSigmoid", "Tanh", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    )


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_layout_is_a_transposition(kind):
    inputs = all_inputs(kind, directions=2, batch=4)
    options = {"direction": "bidirectional", "outputs": output_count(kind)}
    y, *states = run_outputs(kind, *inputs, **options)
    swapped = [x.swapaxes(0, 1) if index in (0, 5, 6) else x for index, x in enumerate(inputs)]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_close(run_outputs(kind, *swapped, layout=1, **options), expected, OPERATOR)


@pytest.mark.parametrize("index", range(1, 8))
@pytest.mark.parametrize("damage", [lambda x: x[..., :-1], lambda x: x.astype(np.float64)])
def test_any_inconsistent_input_is_refused(index, damage):
    inputs = all_inputs("LSTM")
    inputs[index] = damage(inputs[index])
    with pytest.raises(ModelError, match="expected"):
        run_outputs("LSTM", *inputs, hidden_size=5)


@pytest.mark.parametrize("length", [-1, 4])
def test_sequence_length_out_of_range(length):
    with pytest.raises(InputError, match="sequence_lens"):
        run_outputs("GRU", *all_inputs("GRU")[:4], np.int32([1, length]))
