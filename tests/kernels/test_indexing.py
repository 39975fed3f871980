"""Gathers and scatters on the kernels, against loops over each element."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import InputError
from tests.support.differential import positional_model, seeds, shapes
from tests.support.engine import SIZES, random, run_native

ITEMS = st.sampled_from([np.uint8, np.float16, np.float32, np.int64])
INDICES = st.sampled_from([np.int32, np.int64])
WAYS = st.sampled_from([("none", np.uint8), ("none", np.float64), ("add", "f4"), ("max", "i8")])
COMBINERS = {"none": lambda _, new: new, "add": np.add, "max": np.maximum}


def run(op_type, *inputs, **options):
    return run_native(*positional_model(op_type, inputs, **options))


def indices_into(draw, extents, shape):
    extents = np.array(extents)
    return np.random.default_rng(draw(seeds)).integers(-extents, extents, shape, draw(INDICES))


@given(shapes(1, 3), ITEMS, WAYS, st.data())
def test_elements(shape, dtype, way, data):
    axis, (reduction, scattered) = data.draw(st.integers(0, len(shape) - 1)), way
    own = [data.draw(SIZES if i == axis else st.integers(1, n)) for i, n in enumerate(shape)]
    indices, x = indices_into(data.draw, shape[axis], own), random(*shape, dtype=dtype)
    table, updates = random(*shape, dtype=scattered), random(*own, dtype=scattered, seed=1)
    read, written = np.empty(own, dtype), table.copy()
    for at in np.ndindex(*own):
        place = (*at[:axis], indices[at], *at[axis + 1 :])
        read[at], written[place] = x[place], COMBINERS[reduction](written[place], updates[at])
    np.testing.assert_array_equal(run("GatherElements", x, indices, axis=axis), read, strict=True)
    got = run("ScatterElements", table, indices, updates, axis=axis, reduction=reduction)
    np.testing.assert_array_equal(got, written, strict=True)


@given(shapes(1, 3), SIZES, shapes(0, 2), WAYS, st.data())
def test_tuples(shape, width, count, way, data):
    (reduction, dtype), shape = way, (*shape, width)
    length = data.draw(st.integers(1, len(shape)))
    x, indices = (
        random(*shape, dtype=dtype),
        indices_into(data.draw, shape[:length], (*count, length)),
    )
    indices, updates = (
        indices.astype(np.int64),
        random(*count, *shape[length:], dtype=dtype, seed=1),
    )
    read, written = np.empty_like(updates), x.copy()
    for at in np.ndindex(*count):
        place = tuple(indices[at])
        read[at], written[place] = x[place], COMBINERS[reduction](written[place], updates[at])
    np.testing.assert_array_equal(run("GatherND", x, indices), read, strict=True)
    batched = run("GatherND", np.stack([written, x]), np.stack([indices] * 2), batch_dims=1)
    np.testing.assert_array_equal(batched[1], read)
    got = run("ScatterND", x, indices, updates, reduction=reduction)
    np.testing.assert_array_equal(got, written, strict=True)


def test_a_scatter_of_many_tasks_keeps_the_order_of_its_updates():
    indices, updates = random(20_000, 1, dtype=np.int64) % 3, random(20_000, 70)
    want = np.zeros((3, 70), np.float32)
    got = run("ScatterND", want, indices, updates, reduction="add")
    np.add.at(want, indices[:, 0], updates)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("bad", [3, -4, 2**62, -(2**63)])
@pytest.mark.parametrize(
    ("op_type", "updates"),
    [("GatherElements", ()), ("GatherND", ()), ("ScatterElements", (1, 2)), ("ScatterND", (1,))],
)
def test_an_index_out_of_range_is_refused(op_type, updates, bad):
    """As a tuple, [1, 3] would name an element that exists if only the sum were checked."""
    inputs = [random(3, 3), [[1, bad]], *([random(*updates)] if updates else [])]
    with pytest.raises(InputError, match=f"{op_type}.*out of range"):
        run(op_type, *inputs)
