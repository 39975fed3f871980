"""Tables and temporaries stay in proportion to the result, which is then made in parts."""

import tracemalloc

import numpy as np
import pytest

from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import normal, positional_model, whole
from tests.support.models import run_compiled, run_onnxruntime, run_reference

F, N = np.float32, 1 << 19
LINEAR = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}

CASES = {
    "linear resize": ("Resize", lambda: [normal(1, N), None, F([1, 4])], LINEAR),
    "nearest resize": ("Resize", lambda: [normal(N), None, F([2.5])], {}),
    "repeating resize": ("Resize", lambda: [normal(N), None, F([3])], {}),
    "resize of bytes": (
        "Resize", lambda: [4 * whole(0, 63, 1, N, dtype=np.uint8), None, F([1, 4])], LINEAR,
    ),
    "resize both ways": ("Resize", lambda: [normal(1024, 512), None, F([2**-9, 512])], LINEAR),
    "average pool": (
        "AveragePool", lambda: [normal(1, 1, N)], {"kernel_shape": [3], "pads": [1, 1]},
    ),
    "grid sample": ("GridSample", lambda: [normal(1, 1, 9, 9), normal(1, 1024, 1024, 2)], {}),
    "broadcast product": ("MatMul", lambda: [normal(64, 1, 2, 64), normal(1, 64, 64, 64)], {}),
    "repeating pad": ("Pad", lambda: [normal(4), np.array([0, N])], {"mode": "wrap"}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_memory_is_in_proportion_to_the_result(case):
    op_type, inputs, attributes = CASES[case]
    model, feed = positional_model(op_type, inputs(), **attributes)
    oracle = run_reference if op_type == "Pad" else run_onnxruntime
    assert_close(run_compiled(model, feed), oracle(model, feed), OPERATOR)  # also compiles kernels
    tracemalloc.start()
    try:
        (y,) = run_compiled(model, feed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * y.nbytes + (4 << 20)  # a thread's scratch memory
