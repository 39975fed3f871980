import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import InputError
from tests.support.differential import assert_node_agrees, normal, run_outputs, whole

FLAG = st.integers(0, 1)


@given(axis=st.integers(-3, 2), exclusive=FLAG, reverse=FLAG, dtype=st.sampled_from("fiq"))
def test_cumulative_sum(axis, exclusive, reverse, dtype):
    x = whole(-9, 9, 3, 1, 4).astype(dtype)
    assert_node_agrees("CumSum", x, axis, exclusive=exclusive, reverse=reverse)


def test_halves_are_summed_in_single_precision():
    (y,) = run_outputs("CumSum", np.ones(4096, np.float16), 0)
    assert y[-1] == 4096


@pytest.mark.parametrize("time", [0, 1])
def test_reverse_sequence(time):
    assert_node_agrees(
        "ReverseSequence",
        normal(5, 4, 2).swapaxes(0, time),
        [0, 1, 3, 5],
        time_axis=time,
        batch_axis=1 - time,
    )


def test_reverse_sequence_length_out_of_range():
    with pytest.raises(InputError, match="sequence_lens"):
        run_outputs("ReverseSequence", normal(2, 1), [3])
