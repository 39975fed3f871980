import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import InputError, ModelError
from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import assert_node_agrees, normal, run_outputs, whole

SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4)
REDUCTIONS = st.sampled_from(["add", "mul", "max", "min"])


@given(shape=SHAPES, reduction=REDUCTIONS, data=st.data())
def test_elements(shape, reduction, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    picked = [data.draw(st.integers(1, size)) for size in shape]
    picked[axis] = data.draw(st.integers(1, 6))
    x, indices = normal(*shape), whole(-shape[axis], shape[axis] - 1, *picked)
    assert_node_agrees("GatherElements", x, indices, axis=axis)
    updates = normal(*picked, seed=1)
    assert_node_agrees("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


def index_tuples(sizes, leading):
    columns = [whole(-size, size - 1, *leading, seed=seed) for seed, size in enumerate(sizes)]
    return np.stack(columns, axis=-1)


@given(shape=SHAPES, extra=st.lists(st.integers(1, 3), max_size=2), data=st.data())
def test_gather_tuples(shape, extra, data):
    batch = data.draw(st.integers(0, len(shape) - 1))
    end = data.draw(st.integers(batch + 1, len(shape)))
    indices = index_tuples(shape[batch:end], shape[:batch] + extra)
    assert_node_agrees("GatherND", normal(*shape), indices, batch_dims=batch)


@given(shape=SHAPES, count=st.integers(1, 6), reduction=REDUCTIONS, data=st.data())
def test_scatter_tuples(shape, count, reduction, data):
    end = data.draw(st.integers(1, len(shape)))
    indices, updates = index_tuples(shape[:end], [count]), normal(count, *shape[end:], seed=1)
    assert_node_agrees("ScatterND", normal(*shape), indices, updates, reduction=reduction)


def test_mean_of_integers_neither_overflows_nor_rounds_up():
    data, updates = np.array([2**62, -1]), np.array([2**62, 2**62, 0])
    (y,) = run_outputs("ScatterElements", data, [0, 0, 1], updates, reduction="mean", opset=29)
    assert_close(y, np.array([2**62, -1]), OPERATOR)


@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_index_out_of_range(index):
    x, update = np.float32([10, 20, 30]), np.float32([1])
    for op_type, *inputs in [
        ("GatherElements", [index]),
        ("GatherND", [[index]]),
        ("ScatterElements", [index], update),
        ("ScatterND", [[index]], update),
    ]:
        with pytest.raises(InputError, match="out of range"):
            run_outputs(op_type, x, *inputs)


def test_cache_write_past_the_end():
    inputs = (np.zeros((1, 3, 1), np.float32), np.float32([[[1], [2]]]), [2])
    with pytest.raises(InputError, match=r"TensorScatter.*out of range"):
        run_outputs("TensorScatter", *inputs, opset=24)
    (y,) = run_outputs("TensorScatter", *inputs, mode="circular", opset=24)
    assert y.ravel().tolist() == [2, 0, 1]


def test_updates_must_match_the_indices():
    with pytest.raises(ModelError, match="updates"):
        run_outputs("ScatterND", normal(3, 2), [[0], [1]], normal(1, 2))
