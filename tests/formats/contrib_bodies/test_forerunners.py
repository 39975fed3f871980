import numpy as np
import pytest

from calrt_async.errors import UnsupportedError
from tests.support.contrib import CONTRIB
from tests.support.differential import (
    assert_same,
    normal,
    positional_model,
    run_outputs,
)
from tests.support.models import run_compiled, run_onnxruntime

X = normal(3, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("CDist", (X, normal(5, 4)), {"metric": "sqeuclidean"}),
        ("CDist", (X, normal(5, 4)), {"metric": "euclidean"}),
        ("ExpandDims", (X, np.int32(-2)), {}),
        ("GatherND", (X, np.int32([[2, 1], [0, 3]])), {}),
        ("GridSample", (normal(1, 2, 3, 4), normal(1, 2, 5, 2)), {"padding_mode": "border"}),
        ("Pad", (X, np.int64([1, 0, 0, 2]), np.float32([7])), {}),
        ("Range", (np.int32(2), np.int32(7)), {}),
        ("Range", (np.float32([2]), np.float32([0]), np.float32([-0.5])), {}),
        ("Trilu", (X, np.int64(1)), {"upper": 0}),
        ("Unique", (np.float32([2, 1, 1, 3, 2, 2]),), {"outputs": 3}),
    ],
)
def test_they_mean_what_they_do_in_onnxruntime(op_type, inputs, options):
    model, feed = positional_model(op_type, inputs, **options, **CONTRIB)
    assert_same(run_compiled(model, feed), run_onnxruntime(model, feed))


def test_another_metric_is_refused():
    with pytest.raises(UnsupportedError, match="CDist"):
        run_outputs("CDist", X, X, metric="cosine", **CONTRIB)
