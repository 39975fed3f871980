"""Models for `calrt_async.ort`, and ways to put one call to it and to ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as their_errors

from calrt_async import CalrtError, ort
from calrt_async.ort.capi import onnxruntime_pybind11_state as our_errors


def model_bytes(text, header=""):
    imports = 'opset_import: ["": 21, "ai.onnx.ml": 3]'
    return onnx.parser.parse_model(
        f"<ir_version: 10, {imports} {header}> {text}"
    ).SerializeToString()


PAIR = model_bytes(
    "g (float[N,2] x) => (float[N,2] y, float[N,2] z) <float[2] w = {1, 2}> "
    "{ y = Add(x, w) z = Neg(x) }"
)
X = np.float32([[1, -2], [3, 4]])

# It counts to `n`, which may take for ever.
COUNTER = model_bytes("""
    g (int64 n) => (float[1] y) <float[1] zero = {0}, float[1] one = {1}> {
        y = Loop(n, , zero) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] s) {
            d = Identity(c)
            s = Add(a, one)
        }>
    }""")
FOR_EVER = {"n": np.array(2**62)}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, list | tuple):
        for our_item, their_item in zip(ours, theirs, strict=True):
            assert_same(our_item, their_item)
    else:
        assert ours == theirs


def assert_same_result(call):
    """`call` takes the module."""
    assert_same(call(ort), call(onnxruntime))


def assert_same_handler_catches(call):
    with pytest.raises(Exception) as theirs:
        call(onnxruntime)
    kind = theirs.type
    if getattr(their_errors, kind.__name__, None) is kind:
        kind = getattr(our_errors, kind.__name__)
    with pytest.raises(kind) as ours:
        call(ort)
    assert isinstance(ours.value, CalrtError)
