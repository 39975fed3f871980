"""What a `TrickyGraph` must give, from ONNX Runtime run one node at a time.

No optimiser sees two nodes together, and each result is rounded to the graph's type. A second run,
with noise wherever rounding is open, shows how far an answer may stray.
"""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tests.support.models import graph_model

_SUMS = {"MatMul", "Conv", "ConvTranspose", "ReduceSum"}
_INEXACT = {
    "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Pow", "Softmax", "ReduceMean",
    "AveragePool", "GlobalAveragePool", "BatchNormalization", "LayerNormalization",
}  # fmt: skip
_REORDERED = {"Conv", "Sqrt"}  # Winograd and the normalisations, unless something watches them
_NOISE = 1e-5


class Certainty(IntEnum):
    UNKNOWN = 0
    """It follows from a NaN, an empty tensor, or a sharp node's view of an open rounding."""
    CLOSE = 1
    EXACT_IF_WATCHED = 2
    EXACT = 3


class Expected(NamedTuple):
    value: np.ndarray
    certainty: Certainty
    tolerance: float


class Unfit(Exception):
    """The graph does not take an input of this shape."""


def expect(graph, x):
    """An `Expected` for each output."""
    given = {name: _rounded(graph, value) for name, value in {**graph.constants, "x": x}.items()}
    values, shaken, rng = dict(given), dict(given), np.random.default_rng(0)
    certainty = dict.fromkeys(given, Certainty.EXACT)
    for node in graph.nodes:
        name, inputs = node.output[0], [values[name] for name in node.input]
        values[name] = _rounded(graph, _run(node, inputs))
        least = min(certainty[name] for name in node.input)
        is_open = node.op_type in _INEXACT or (node.op_type in _SUMS and not _are_small(inputs))
        if not all(value.size and np.isfinite(value).all() for value in inputs):
            least = Certainty.UNKNOWN
        if name in graph.sharp:
            is_exact = least >= Certainty.EXACT_IF_WATCHED
            certainty[name] = Certainty.EXACT if is_exact else Certainty.UNKNOWN
            shaken[name] = values[name]
            continue
        if is_open or node.op_type in _REORDERED or graph.dtype != np.float32:
            least = min(least, Certainty.CLOSE if is_open else Certainty.EXACT_IF_WATCHED)
        certainty[name], shaken[name] = least, _run(node, [shaken[name] for name in node.input])
        if is_open or node.op_type in _REORDERED:
            noise = _NOISE * _largest(shaken[name]) * rng.normal(size=shaken[name].shape)
            shaken[name] = (shaken[name] + noise).astype(np.float32)

    def expected(name):
        ulp = float(ml_dtypes.finfo(graph.dtype).eps) * _largest(values[name])
        stray = _largest(values[name] - shaken[name])
        tolerance = 0 if certainty[name] == Certainty.EXACT else 8 * stray + 4 * ulp + _NOISE
        return Expected(values[name].astype(float), certainty[name], tolerance)

    with np.errstate(all="ignore"):
        return [expected(name) for name in graph.outputs]


def _rounded(graph, x):
    with np.errstate(over="ignore"):
        return graph.typed(x).astype(x.dtype)


def _largest(x):
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _are_small(inputs):
    """Whole numbers whose products add up exactly, in any order."""
    bound = max(x.size for x in inputs) * np.prod([max(_largest(x), 1) for x in inputs])
    return bound < 2**24 and all((x == np.round(x)).all() for x in inputs)


def _run(node, inputs):
    bare = helper.make_node(node.op_type, [f"x{i}" for i in range(len(inputs))], [])
    bare.output.extend(f"y{i}" for i in range(len(node.output)))
    bare.attribute.extend(node.attribute)
    session = _session(bare.SerializeToString(), tuple(x.dtype for x in inputs))
    try:
        return session.run(["y0"], dict(zip(bare.input, inputs, strict=True)))[0]
    except Exception as error:  # ONNX Runtime's have no common base
        raise Unfit(str(error)) from error


@lru_cache(maxsize=512)
def _session(serialized, dtypes):
    node = onnx.NodeProto.FromString(serialized)
    feed = {name: np.zeros((), dtype) for name, dtype in zip(node.input, dtypes, strict=True)}
    model = graph_model([node], feed, node.output)
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
