"""Single nodes of ONNX Runtime's own operators, as files hold them."""

import numpy as np
from onnx import numpy_helper

from tests.support.differential import assert_same, positional_model
from tests.support.engine import run_traced
from tests.support.models import run_onnxruntime

CONTRIB = {"domain": "com.microsoft"}


def weighted_model(op_type, inputs, fed, **options):
    """The inputs at the positions `fed` have an open first axis, and the rest are constants."""
    model, given = positional_model(op_type, inputs, **CONTRIB, **options)
    feed = {name: x for name, x in given.items() if int(name[1:]) in fed}
    for info in list(model.graph.input):
        if info.name not in feed:
            model.graph.input.remove(info)
            model.graph.initializer.append(numpy_helper.from_array(given[info.name], info.name))
        elif np.ndim(feed[info.name]):
            info.type.tensor_type.shape.dim[0].Clear()
    return model, feed


def assert_agrees_on_kernels(op_type, *inputs, fed=(0,), tolerance=1e-4, **options):
    model, feed = weighted_model(op_type, inputs, fed, **options)
    got, kinds = run_traced(model, feed)
    assert_same(got, run_onnxruntime(model, feed), tolerance)
    assert "numpy" not in kinds
