import numpy as np
import pytest

from calrt_async.errors import ModelError, UnsupportedError
from tests.support.contrib import CONTRIB
from tests.support.differential import assert_same, normal, positional_model, run_outputs
from tests.support.models import run_compiled, run_onnxruntime

X, OTHER = normal(2, 3, 8), normal(2, 3, 8)[::-1].copy()
RATES = np.abs(normal(2, 3, 4)) / 4
RECURRENT = (X, OTHER / 3, normal(2, 3, 20), normal(2, 4, 4, 5), -RATES, RATES)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("LinearAttention", RECURRENT, {"q_num_heads": 2, "kv_num_heads": 4, "outputs": 2}),
        ("GatedAdd", (X, OTHER, normal(2, 3, 1)), {}),
        ("GatedRMSNorm", (X, normal(4), OTHER), {"epsilon": 0.1}),
        ("LinearAttentionGate", (X, normal(8), -normal(8), OTHER), {"outputs": 2}),
        ("ScaledSiLU", (X,), {"alpha": 0.3}),
    ],
)
def test_they_mean_what_they_do_in_onnxruntime(op_type, inputs, options):
    model, feed = positional_model(op_type, inputs, **options, **CONTRIB)
    assert_same(run_compiled(model, feed), run_onnxruntime(model, feed))


def test_heads_that_cannot_be_shared_evenly_are_refused():
    with pytest.raises(ModelError, match="3 heads of queries"):
        run_outputs("LinearAttention", *RECURRENT, q_num_heads=3, kv_num_heads=4, **CONTRIB)


def test_a_window_of_states_is_refused():
    options = {"q_num_heads": 2, "kv_num_heads": 4, "state_window": 2}
    with pytest.raises(UnsupportedError, match="LinearAttention"):
        run_outputs("LinearAttention", *RECURRENT, **options, **CONTRIB)
