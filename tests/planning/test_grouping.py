"""Calls that are lowered together give what they give apart, in fewer steps."""

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calrt_async as calrt
from calrt_async.engine.program import compile_graph
from calrt_async.errors import CalrtError
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.ops.registry import OperatorRegistry
from calrt_async.planning import plan_walk
from calrt_async.planning.grouping import chains
from tests.support.closeness import Tolerance, assert_close
from tests.support.engine import (
    assert_plan_is_as_if_walked,
    compile_model,
    random,
    run_guarded,
    run_traced,
)
from tests.support.models import parse_model, run_onnxruntime

CLOSE = Tolerance(of_largest=1e-4)


def run_apart(model, feed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_walk, "grouped", lambda segment, _: segment.calls)
        return run_traced(model, feed)[0]


def check(model, *feeds):
    """Gives the kinds of step for the last feed."""
    program = compile_model(model)
    for feed in feeds:
        outputs, kinds = run_guarded(program, feed)
        assert_close(outputs, run_onnxruntime(model, feed), CLOSE)
        assert_plan_is_as_if_walked(program, list(feed.values()))
    for together, apart in zip(outputs, run_apart(model, feed), strict=True):
        np.testing.assert_array_equal(together, apart)
    return kinds


WINDOWS = [
    "Conv <group = {c}, pads = [1,1,1,1]> (b, w33)",
    "Conv <group = {c}, pads = [0,0,1,1], strides = [2,2]> (b, w33)",
    "Conv <group = {c}, pads = [4,1,2,1], strides = [3,1], dilations = [2,1]> (b, w33)",
    "MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (b)",
]


@settings(max_examples=25)
@given(
    window=st.sampled_from(WINDOWS),
    sides=st.sampled_from([(True, True), (True, False), (False, True)]),
    channels=st.sampled_from([5, 32, 72]),
    turn_bytes=st.sampled_from([1, 20_000, 1 << 20]),
    most_repeated=st.sampled_from([9, 9, 9, -1]),
    shape=st.tuples(st.integers(1, 3), st.integers(3, 60), st.integers(3, 30)),
)
def test_chain(window, sides, channels, turn_bytes, most_repeated, shape):
    first = "a = Conv <pads = [1,1,1,1]> (x, stem)  b = Relu(a)" if sides[0] else "b = Identity(x)"
    last = "e = Conv(d, w11)  y = Relu(e)" if sides[1] else "y = Identity(d)"
    depth = 3 if sides[0] else channels
    text = f"""g (float[N,{depth},H,W] x) => (float[N,C,U,V] y) {{
        {first}  c = {window.format(c=channels)}  d = Relu(c)  {last} }}"""
    weights = {
        "stem": random(channels, 3, 3, 3), "w33": random(channels, 1, 3, 3),
        "w11": random(20, channels, 1, 1),
    }  # fmt: skip
    model = parse_model(text, **weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chains, "_TURN_BYTES", turn_bytes)
        patch.setattr(chains, "_MOST_REPEATED", most_repeated)
        kinds = check(
            model, {"x": random(2, depth, 9, 8)}, {"x": random(shape[0], depth, *shape[1:])}
        )
    assert set(kinds) <= {"copy", "chain"}


def test_a_wide_layer_of_a_large_image_takes_no_room_in_the_arena():
    text = """g (float[1,8,128,96] x) => (float[1,8,128,96] y) {
        r = Conv(x, same)  a = Conv(r, wide)  b = Relu(a)
        c = Conv <group = 96, pads = [1,1,1,1]> (b, w33)  d = Relu(c)  e = Conv(d, slim)
        y = Add(e, r) }"""
    shapes = {
        "same": (8, 8, 1, 1),
        "wide": (96, 8, 1, 1),
        "w33": (96, 1, 3, 3),
        "slim": (8, 96, 1, 1),
    }
    model = parse_model(text, **{name: random(*shape) for name, shape in shapes.items()})
    feed = {"x": random(1, 8, 128, 96)}
    check(model, feed)
    program = compile_model(model)
    assert program.plan(program.sole_segment, [feed["x"]]).arena_bytes < 4 * feed["x"].nbytes


def test_threads_that_share_a_chain_give_the_bits_of_one():
    text = """g (float[2,8,90,40] x) => (float[2,8,90,40] y) {
        a = Conv(x, wide)  b = Conv <group = 96, pads = [2,2,2,2]> (a, w55)  y = Conv(b, slim) }"""
    shapes = {"wide": (96, 8, 1, 1), "w55": (96, 1, 5, 5), "slim": (8, 96, 1, 1)}
    model = parse_model(text, **{name: random(*shape) for name, shape in shapes.items()})
    feeds = [{"x": random(2, 8, 90, 40, seed=seed)} for seed in range(2)]
    expected = [run_apart(model, feed)[0] for feed in feeds]
    with calrt.Runtime(threads=3) as runtime:
        loaded = runtime.load_sync(model)
        for turn in range(40):
            np.testing.assert_array_equal(
                loaded.infer_sync(feeds[turn % 2])["y"], expected[turn % 2]
            )


GATES = {
    "squeeze and excite": "p = GlobalAveragePool(r)  q = Conv(p, w)  s = Sigmoid(q)  a = Mul(s, r)",
    "activation first": "n = BatchNormalization(r, row, row, row, row)  a = Relu(n)",
    "a gate for each pixel": "s = ReduceMax <axes = [1]> (r)  a = Mul(r, s)",
}


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize(("channels", "side"), [(5, 3), (72, 41), (128, 7)])
def test_a_formula_runs_within_the_convolution_that_reads_it(name, channels, side):
    text = f"""g (float[N,{channels},H,W] x) => (float[N,{channels},H,W] y) {{
        r = Conv(x, w)  {GATES[name]}  b = Conv(a, w)  y = Add(b, r) }}"""
    weights = {"w": random(channels, channels, 1, 1) / 8, "row": abs(random(channels)) + 1}
    shapes = [(1, 1, 1), (3, 2, side), (1, 9, 2), (1, side, side)]
    feeds = [{"x": random(n, channels, *sides)} for n, *sides in shapes]
    assert "elementwise" not in check(parse_model(text, opset=17, **weights), *feeds)


WEIGHTS = {
    "w8": random(8, 8, 1, 1), "w5": random(5, 8, 1, 1), "wt": random(8, 8, 2, 2),
    "w16": random(16, 8, 1, 1), "w32": random(32, 8, 1, 1), "wd": random(8, 1, 3, 3),
    "twice": np.float32([1, 1, 2, 2]), "halves": [8, 8], "bias": random(8),
    "more": np.float32([1, 1, 1.3, 2.7]),
}  # fmt: skip
JOINS = {  # and how many copies are left, besides those of the input and the output
    "branches": ("a = Conv(r, w8)  b = Conv(r, w5)  c = Relu(b)  j = Concat <axis = 1> (a, c)", 0),
    "parts that are read again": (
        "a = Conv(r, w8)  b = Conv(a, w8)  c = Add(a, b)  j = Concat <axis = -3> (c, a, r)", 0),
    "one part twice": ("a = Conv(r, w5)  j = Concat <axis = 1> (a, r, a)", 1),
    "an input": ("j = Concat <axis = 1> (x, r)", 1),
    "halves": ("""
        s = Conv(r, w16)  a, b = Split <axis = 1> (s, halves)  c = Conv(b, w8)
        j = Concat <axis = 1> (a, b, c)""", 0),
    "crossed halves": ("""
        s = Conv(r, w16)  a, b = Split <axis = 1> (s, halves)
        j = Concat <axis = 1> (b, a, r)""", 2),
    "nested": ("""
        a = Conv(r, w8)  i = Concat <axis = 1> (r, a)  b = ReduceMax <axes = [1]> (i)
        c = Mul(a, b)  j = Concat <axis = 1> (i, c)""", 1),
    "growing": ("""
        a = Conv(r, w8)  i = Concat <axis = 1> (r, a)  b = Relu(i)
        j = Concat <axis = 1> (r, a, b)""", 0),
    "two orders": ("""
        a = Conv(r, w8)  i = Concat <axis = 1> (r, a)  k = Concat <axis = 1> (a, r)
        j = Sub(i, k)""", 2),
    "pools": ("""
        a = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (r)
        b = Conv <group = 8, pads = [1,1,1,1]> (a, wd)  c = Conv(b, w5)
        j = Concat <axis = 1> (r, a, c)""", 0),
    "upsampled": ("""
        a = Resize(r, , twice)  b = ConvTranspose <strides = [2,2]> (r, wt, bias)
        j = Concat <axis = 1> (a, b)""", 1),
    "upsampled in a sum": ("""
        a = Resize(r, , twice)  b = ConvTranspose <strides = [2,2]> (r, wt)  j = Sub(b, a)""", 1),
    "resampled in a formula": ("a = Resize(r, , more)  j = Relu(a)", 0),
    "shuffled in a formula": ("""
        a = Conv(r, w32)  b = DepthToSpace <blocksize = 2> (a)  j = Relu(b)""", 0),
}  # fmt: skip


def joining(name):
    text = f"""g (float[N,8,H,W] x) => (float[N,C,U,V] y) {{
        r = Conv(x, w8)  {JOINS[name][0]}  y = Identity(j) }}"""
    return parse_model(text, opset=17, **WEIGHTS)


@pytest.mark.parametrize("name", JOINS)
def test_parts_are_written_in_place(name):
    shapes = [(1, 8, 1, 1), (3, 8, 1, 4), (1, 8, 6, 1), (2, 8, 3, 3), (2, 8, 5, 7)]
    kinds = check(joining(name), *[{"x": random(*shape)} for shape in shapes])
    assert kinds.count("copy") == 2 + JOINS[name][1]


@pytest.mark.parametrize("stale", ["a", "c"])
def test_a_wrongly_inferred_size_costs_only_copies(stale):
    model, feed = joining("branches"), {"x": random(2, 8, 5, 7)}
    graph = read_onnx(model, implements=OperatorRegistry().implements).graph
    wrong = attrs.evolve(graph.types[stale], shape=(None, 3, None, None))
    program = compile_graph(attrs.evolve(graph, types={**graph.types, stale: wrong}))
    assert_close(run_guarded(program, feed)[0], run_onnxruntime(model, feed), CLOSE)


def test_parts_that_do_not_fit_together_are_refused():
    text = """g (float[1,8,H,W] x, float[1,8,U,V] z) => (float[1,16,H,W] y) {
        a = Conv(x, w8)  b = Conv(z, w8)  y = Concat <axis = 1> (a, b) }"""
    program = compile_model(parse_model(text, w8=WEIGHTS["w8"]))
    run_guarded(program, {"x": random(1, 8, 4, 5), "z": random(1, 8, 4, 5)})
    with pytest.raises(CalrtError, match="Concat"):
        run_guarded(program, {"x": random(1, 8, 4, 5), "z": random(1, 8, 9, 5)})


def test_a_formula_reads_a_tiled_scalar():
    model = parse_model(
        "g (float x) => (float y) { a = Tile(x, none)  y = Relu(a) }", none=np.int64([])
    )
    assert run_traced(model, {"x": np.float32(2)})[0] == [2]
