"""Initializers that a file also lists as inputs."""

import itertools

import numpy as np
import pytest

import calrt_async
from calrt_async.errors import InputError
from tests.support.closeness import OPERATOR, assert_close
from tests.support.engine import random
from tests.support.models import parse_model, run_onnxruntime


@pytest.fixture(scope="module")
def runtime():
    with calrt_async.Runtime(threads=2) as runtime:
        yield runtime


def layer():
    text = """g (float[N, 4] x, float[4, 3] w, float[3] b, float[3] c) => (float[N, 3] y) {
        p = MatMul (x, w)  d = Sub (b, c)  y = Add (p, d) }"""
    return parse_model(text, w=random(4, 3), b=random(3), c=random(3, seed=1))


@pytest.mark.parametrize("options", [{"max_batch": 4}, {"device": "pcie_sim"}])
def test_each_request_gets_what_it_feeds_and_the_file_s_values_for_the_rest(runtime, options):
    model = runtime.load_sync(layer(), **options)
    assert [info.name for info in model.inputs] == ["x"]
    values = {"w": random(4, 3, seed=2), "b": random(3, seed=3), "c": random(3, seed=4)}
    choices = [names for count in (1, 2, 3, 0) for names in itertools.combinations(values, count)]
    feeds = [{"x": random(2, 4)} | {name: values[name] for name in names} for names in choices]
    for feed, future in [(feed, model.submit(feed)) for feed in feeds]:
        assert_close([future.result(60)["y"]], run_onnxruntime(layer(), feed), OPERATOR)
    with pytest.raises(InputError, match="input 'w' has shape"):
        model.submit({"x": random(2, 4), "w": random(3, 4)})
    model.unload().result(60)


def test_a_fed_value_may_change_the_shapes_inside_the_model(runtime):
    source = parse_model(
        """g (float[6] x, int64[K] shape) => (y, z) {
            y = Reshape (x, shape)  size = Shape (y)  z = Expand (half, size) }""",
        shape=[2, 3],
        half=np.float32(0.5),
    )
    model, x = runtime.load_sync(source), random(6)
    for shape in ([3, 2], [1, 2, 3]):
        y, z = model.infer_sync({"x": x, "shape": shape}).values()
        np.testing.assert_array_equal(y, x.reshape(shape))
        np.testing.assert_array_equal(z, np.full(shape, 0.5))
    assert model.infer_sync(x)["z"].shape == (2, 3)
    with pytest.raises(InputError, match="unknown input 'half'"):
        model.submit({"x": x, "half": 1.0})
