import pytest

from calrt_async.errors import UnsupportedError
from tests.support.contrib import CONTRIB
from tests.support.differential import assert_same, normal, positional_model, run_outputs
from tests.support.models import run_compiled, run_onnxruntime

X, WEIGHT = normal(2, 4, 5), normal(4, 1, 3)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ((X, WEIGHT), {}),
        ((X, normal(4, 1, 1)), {}),
        ((X[..., :1], WEIGHT, normal(4), normal(2, 4, 2)), {"activation": "silu"}),
        ((X, WEIGHT, None, normal(2, 4, 4)), {"dilation": 2}),
    ],
)
def test_a_causal_convolution_means_what_it_does_in_onnxruntime(inputs, options):
    model, feed = positional_model("CausalConvWithState", inputs, outputs=2, **options, **CONTRIB)
    assert_same(run_compiled(model, feed), run_onnxruntime(model, feed))


def test_a_window_of_states_is_refused():
    with pytest.raises(UnsupportedError, match="state_window = 2"):
        run_outputs("CausalConvWithState", X, WEIGHT, outputs=2, state_window=2, **CONTRIB)
