"""Runs one node here and on independent oracles, with random but repeatable data."""

import numpy as np
from hypothesis import strategies as st

from calrt_async.compiler.portable import propagate_types
from calrt_async.core.tensors import TensorType
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.ops.registry import OperatorRegistry
from tests.support.closeness import OPERATOR, Tolerance, assert_close
from tests.support.models import node_model, run_compiled, run_onnxruntime

seeds = st.integers(0, 2**16)


def shapes(least_rank=0, most_rank=4, *, least=1, most=6):
    return st.lists(st.integers(least, most), min_size=least_rank, max_size=most_rank).map(tuple)


def each(count, least, most):
    return st.lists(st.integers(least, most), min_size=count, max_size=count)


def some_axes(rank, least=1):
    """Distinct axes in any order, counted from either end."""
    axes = st.integers(-rank, rank - 1)
    return st.lists(axes, min_size=least, max_size=rank, unique_by=lambda axis: axis % rank)


def sample(draw, shape, dtype=np.float32):
    rng = np.random.default_rng(draw(seeds))
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.normal(size=shape), dtype)
    return np.asarray(rng.integers(-9, 10, shape)).astype(dtype)


def ints(values):
    return np.array(values, np.int64)


def assert_same(got, expected, tolerance=1e-4):
    bounds = Tolerance(relative=tolerance, absolute=tolerance, of_largest=tolerance)
    assert_close(got, expected, bounds)


def compare(draw, op_type, inputs, *, oracles=(run_onnxruntime,), tolerance=1e-4, **options):
    """Each input after the first is at random a constant or fed. None stands for an omitted one."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    constants = {name: x for name, x in list(given.items())[1:] if draw(st.booleans())}
    feed = {name: x for name, x in given.items() if name not in constants}
    model = node_model(op_type, feed, constants=constants, inputs=names, **options)
    got = run_compiled(model, feed)
    for oracle in oracles:
        assert_same(got, oracle(model, feed), tolerance)


def run_node(op_type, *inputs, **options):
    """The first output of one node whose inputs are all fed."""
    feed = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs)}
    return run_compiled(node_model(op_type, feed, **options), feed)[0]


def assert_model_agrees(model, feed, *, oracle=run_onnxruntime, tolerance=OPERATOR):
    expected = oracle(model, feed)
    assert_close(run_compiled(model, feed), expected, tolerance)

    graph = read_onnx(model, implements=OperatorRegistry().implements).graph
    planned = propagate_types(graph, [TensorType.of(feed[info.name]) for info in graph.inputs])
    for info, y in zip(graph.outputs, expected, strict=True):
        if info.name in planned:
            assert (planned[info.name].dtype, planned[info.name].shape) == (y.dtype, y.shape)


def positional_model(op_type, inputs, **options):
    """A one-node model and its feed. An input that is None is omitted."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    model = node_model(op_type, feed, inputs=names, **options)
    if "domain" in options:
        model.opset_import.add(domain=options["domain"], version=1)
    return model, feed


def run_outputs(op_type, *inputs, **options):
    return run_compiled(*positional_model(op_type, inputs, **options))


def assert_node_agrees(op_type, *inputs, oracle=run_onnxruntime, tolerance=OPERATOR, **options):
    model, feed = positional_model(op_type, inputs, **options)
    assert_model_agrees(model, feed, oracle=oracle, tolerance=tolerance)


def normal(*shape, seed=0):
    """float32 noise that differs between shapes and seeds."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def whole(low, high, *shape, dtype=np.int64, seed=0):
    """Integers from `low` to `high`, both included."""
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
