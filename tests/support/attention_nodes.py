"""One attention node, on the kernels and in numpy."""

import numpy as np
from onnx import helper

from tests.support.closeness import Tolerance, assert_close
from tests.support.differential import positional_model
from tests.support.engine import run_traced

TOLERANCE = Tolerance(absolute=2e-5, same_dtype=False)


def contrib_model(op_type, inputs, outputs=3, **attributes):
    model, feed = positional_model(
        op_type, inputs, domain="com.microsoft", outputs=outputs, **attributes
    )
    for output in model.graph.output[3:]:  # ONNX Runtime does not infer it
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    return model, feed


def converted(inputs, dtype):
    return [x.astype(dtype) if x is not None and x.dtype == np.float32 else x for x in inputs]


def opened(model):
    """The same, with no size declared."""
    for value in model.graph.input:
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()
    return model


def assert_all_paths_give(expected, build, inputs, *, kernels=True, trim=lambda outputs: outputs):
    """`build(inputs)` gives a model and its feed. Doubles run the operator's own `compute`."""
    model, feed = build(inputs)
    for runs_kernels, run in (
        (kernels, (model, feed)),
        (kernels, (opened(build(inputs)[0]), feed)),
        (False, build(converted(inputs, np.float64))),
    ):
        outputs, kinds = run_traced(*run)
        assert ("attention" in kinds) == runs_kernels
        assert_close(trim(outputs), trim(expected), TOLERANCE)
