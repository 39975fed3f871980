"""Kernels trust `check` and `infer_types`, so these must refuse whatever does not fit."""

import numpy as np
import pytest

from calrt_async.core.graph import Node
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.registry import OperatorRegistry


def f(*shape, dtype=np.float32):
    return TensorType(np.dtype(dtype), shape)


def of(*values, dtype=np.int64):
    return TensorType.of(np.array(values, dtype))


IMAGE, WEIGHTS = f(1, 4, 5, 5), f(6, 4, 3, 3)

MISFITS = [
    ("Add", [f(2, 3), f(2)], {}, "do not broadcast"),
    ("Add", [f(2), f(2, dtype=np.float64)], {}, "one type"),
    ("Exp", [f(2, dtype=np.int32)], {}, "is int32"),
    ("Where", [f(2), f(2), f(2)], {}, "expected one of bool"),
    ("PRelu", [f(3), f(2, 3)], {}, "slope"),
    ("Clip", [f(3), f(2)], {}, "single value"),
    ("Conv", [IMAGE, f(6, 3, 3, 3)], {}, "do not fit"),
    ("Conv", [IMAGE, f(5, 2, 3, 3)], {"group": 2}, "do not fit"),
    ("Conv", [IMAGE, f(6, 4, 3)], {}, "do not fit"),
    ("Conv", [IMAGE, f(6, 4, 0, 3)], {}, "do not fit"),
    ("Conv", [IMAGE, WEIGHTS, f(5)], {}, "bias"),
    ("Conv", [IMAGE, WEIGHTS], {"group": 0}, "group"),
    ("Conv", [IMAGE, WEIGHTS], {"strides": (1, 0)}, "strides"),
    ("Conv", [IMAGE, WEIGHTS], {"strides": (1,)}, "2 spatial axes"),
    ("Conv", [IMAGE, WEIGHTS], {"strides": (1, 2**62)}, "less than"),
    ("Conv", [IMAGE, WEIGHTS], {"pads": (0, 0, -1, 0)}, "pads"),
    ("Conv", [IMAGE, WEIGHTS], {"pads": (2**30,) * 4}, "limit"),
    ("Conv", [IMAGE, WEIGHTS], {"dilations": (1, 3)}, "window of 7"),
    ("Conv", [IMAGE, WEIGHTS], {"kernel_shape": (2, 2)}, "kernel_shape"),
    ("Conv", [IMAGE, WEIGHTS], {"auto_pad": "same"}, "auto_pad"),
    ("ConvTranspose", [IMAGE, WEIGHTS], {}, "do not fit"),
    ("ConvTranspose", [IMAGE, f(4, 2, 1, 1), f(2)], {"group": 2}, "bias"),
    ("ConvTranspose", [IMAGE, f(4, 2, 1, 1)], {"pads": (3,) * 4}, "size -1"),
    ("MaxPool", [IMAGE], {}, "2 spatial axes"),
    ("AveragePool", [f(4, 5)], {"kernel_shape": (2,)}, "rank 3"),
    ("MatMul", [f(2, 3), f(4, 2)], {}, "cannot be multiplied"),
    ("MatMul", [f(), f(1)], {}, "cannot be multiplied"),
    ("MatMul", [f(2, 1, 3), f(5, 3, 1)], {}, "do not broadcast"),
    ("Gemm", [f(2, 3), f(3, 4)], {"transB": 1}, "cannot be multiplied"),
    ("Gemm", [f(1, 3), f(3, 4), f(2, 4)], {}, "C of shape"),
    ("BatchNormalization", [IMAGE, f(4), f(4), f(4), f(3)], {}, "var has shape"),
    ("InstanceNormalization", [IMAGE, f(4), f(1)], {}, "bias"),
    ("GroupNormalization", [IMAGE, f(4), f(4)], {"num_groups": 3}, "3 groups"),
    ("LayerNormalization", [f(2, 1), f(3)], {}, "scale"),
    ("Softmax", [f(2)], {"axis": 1}, "out of range"),
    ("ReduceSum", [f(2), of(-2)], {}, "out of range"),
    ("ArgMax", [f(0, 2)], {}, "empty"),
    ("Reshape", [f(6), of(4, -1)], {}, "cannot be reshaped"),
    ("Reshape", [f(6), of(-1, -1)], {}, "cannot be reshaped"),
    ("Reshape", [f(6), of(-2, -3)], {}, "cannot be reshaped"),
    ("Reshape", [f(6), of(6, 0)], {}, "cannot be reshaped"),
    ("Reshape", [f(6), of(6, dtype=np.float32)], {}, "integers"),
    ("Squeeze", [f(2, 1), of(0)], {}, "size 1"),
    ("Unsqueeze", [f(2), of(0, -3)], {}, "twice"),
    ("Transpose", [f(2, 3)], {"perm": (0, 0)}, "permutation"),
    ("Expand", [f(1), of(-2)], {}, "at least 0"),
    ("Tile", [f(2, 2), of(2)], {}, "1 repeats"),
    ("Concat", [f(2, 3), f(2, 4)], {"axis": 0}, "do not join"),
    ("Split", [f(5), of(4)], {}, "does not split"),
    ("DepthToSpace", [IMAGE], {"blocksize": 3}, "channels"),
    ("Slice", [f(5), of(0), of(3), of(0), of(0)], {}, "zero"),
    ("Slice", [f(5), of(0, 0), of(3)], {}, "one length"),
    ("Gather", [f(5), f(2)], {}, "is float32"),
    ("Pad", [f(5), of(1, 1, 1)], {}, "3 pads"),
    ("Pad", [f(5), of(-3, -3)], {}, "cannot take"),
    ("Pad", [f(0), of(1, 1)], {"mode": "edge"}, "cannot take"),
    ("Range", [of(0), of(5), of(0)], {}, "no end"),
    ("Resize", [f(4), None, of(np.nan, dtype=np.float32)], {}, "finite"),
    ("Resize", [f(4), None, of(-1, dtype=np.float32)], {}, "above 0"),
    ("Resize", [f(4), None, of(2, dtype=np.float32), of(8)], {}, "either"),
    ("Resize", [f(0), None, None, of(8)], {}, "empty"),
    ("BitCast", [f(2)], {"to": 7}, "bits"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "message"), MISFITS)
def test_what_does_not_fit_is_refused_before_anything_runs(op_type, inputs, attributes, message):
    names = tuple("x" if x else "" for x in inputs)
    with pytest.raises(ModelError, match=message):
        op = OperatorRegistry().create(Node(op_type, names, ("y",), attributes, opset=26))
        op.check(*inputs)
        op.infer_types(*inputs)
