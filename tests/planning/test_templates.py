"""Plans for new shapes come from a few templates, and are right."""

import gc
import tracemalloc

import attrs
import numpy as np
import pytest

from calrt_async.core.tensors import TensorType
from calrt_async.engine.executor import Executor
from calrt_async.errors import InputError
from calrt_async.kernels.team import Seat
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.registry import OperatorRegistry
from calrt_async.planning import planner
from tests.support.closeness import Tolerance, assert_close
from tests.support.engine import assert_plan_is_as_if_walked, compile_model, random, run_guarded
from tests.support.models import parse_model, run_onnxruntime

CLOSE = Tolerance(of_largest=1e-4)
WEIGHTS = {
    "w33": random(8, 8, 3, 3) / 8, "w11": random(8, 8, 1, 1), "wd": random(8, 1, 5, 5),
    "wide": random(32, 32, 3, 3) / 16, "wt": random(8, 4, 3, 3), "m": random(16, 16) / 4,
    "gain": random(8), "bias": random(8, seed=1), "row": random(16), "table": random(200, 16),
    "lw": random(1, 32, 16) / 4, "lr": random(1, 32, 8) / 4,
    "twice": np.float32([1, 1, 2, 2]), "more": np.float32([1, 1, 1.5, 0.7]),
    "half": np.float32(0.5), "zero": np.int64(0), "one": np.int64(1), "two": np.int64(2),
    "at0": [0], "at1": [1], "at2": [2], "at3": [3], "back": [-1], "end": [2**63 - 1],
    "start": [-(2**63)], "heads": [2, 8], "any": [-1, 8], "border": [0, 0, 1, 2, 0, 0, 1, 0],
}  # fmt: skip

IMAGES = {
    "strided convolutions": """
        a = Conv <pads = [1,1,1,1], strides = [2,2]> (x, w33)  b = Relu(a)
        c = Conv <pads = [2,2,2,2], group = 8, strides = [2,2]> (b, wd)  y = Conv(c, w11, bias)""",
    "same padding": """
        a = Conv <auto_pad = "SAME_UPPER", strides = [2,2]> (x, w33)
        y = Conv <auto_pad = "SAME_LOWER", strides = [2,2]> (a, w33)""",
    "winograd": "a = Concat <axis = 1> (x, x, x, x)  y = Conv <pads = [1,1,1,1]> (a, wide)",
    "transposed": "y = ConvTranspose <strides = [2,2], pads = [1,1,0,0]> (x, wt)",
    "squeeze and excite": """
        a = Conv(x, w11)  p = GlobalAveragePool(a)  g = Conv(p, w11)  s = Sigmoid(g)
        y = Mul(a, s)""",
    "pools": """
        a = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (x)
        y = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1]> (a)""",
    "pyramid": """
        a = Resize(x, , twice)  b = Conv <pads = [1,1,1,1], strides = [2,2]> (a, w33)
        s = Shape(x)  c = Resize <mode = "linear"> (a, , , s)  y = Sum(b, c, x)""",
    "resampling": 'y = Resize <mode = "cubic"> (x, , more)',
    "instance norm": "y = InstanceNormalization(x, gain, bias)",
    "borders": 'a = Pad <mode = "edge"> (x, border)  y = Pad(a, border, half)',
    "no kernel": "a = LpPool <kernel_shape = [2,2]> (x)  y = Atan(a)",
    "sampling": """
        p = Transpose <perm = [0,2,3,1]> (x)  grid = Slice(p, at0, at2, at3)
        a = GridSample(x, grid)  b = CumSum <reverse = 1> (a, two)  y = Trilu(b)""",
}
TEXTS = {
    "attention": """
        s = Shape <end = 2> (x)  split = Concat <axis = 0> (s, heads)  whole = Shape(x)
        p = MatMul(x, m)  h = Reshape(p, split)  q = Transpose <perm = [0,2,1,3]> (h)
        k = Transpose <perm = [0,2,3,1]> (h)  d = MatMul(q, k)  e = Mul(d, half)  w = Softmax(e)
        o = MatMul(w, q)  t = Transpose <perm = [0,2,1,3]> (o)  r = Reshape(t, whole)
        a = Add(r, x)  y = LayerNormalization(a, row)""",
    "causal mask": """
        s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  c = Unsqueeze(r, at1)
        seen = LessOrEqual(r, c)  k = Transpose <perm = [0,2,1]> (x)  d = MatMul(x, k)
        e = Where(seen, d, half)  y = MatMul(e, x)""",
    "positions": """
        n = Shape <start = 1, end = 2> (x)  p = Slice(table, at0, n, at0)  y = Add(x, p)""",
    "slices": """
        a = Slice(x, at1, end, at1)  b = Slice(x, back, start, at1, back)
        c = Slice(b, at0, back, at1)  d = Sub(a, c)  y = Slice(d, at0, end, at1, at2)""",
    "mean by float arithmetic": """
        s = Shape(x)  n = Gather(s, one)  f = Cast <to = 1> (n)  t = ReduceSum(x, at1)
        y = Div(t, f)""",
    "halved length": """
        n = Shape <start = 1, end = 2> (x)  f = Cast <to = 1> (n)  g = Mul(f, half)  h = Ceil(g)
        k = Cast <to = 7> (h)  a = Slice(x, at0, k, at1)  y = Reshape(a, any)""",
    "branch on length": """
        s = Shape(x)  n = Gather(s, one)  r = Mod(n, two)  c = Equal(r, one)
        y = If (c) <then_branch = t () => (float[A,B,C] a) { a = Softmax(x) },
                    else_branch = e () => (float[A,B,C] b) { b = MatMul(x, m) }>""",
    "gather and scatter": """
        f = Sigmoid(x)  g = Add(f, half)  i = Cast <to = 7> (g)
        a = GatherElements <axis = 2> (x, i)
        y = ScatterElements <axis = 2, reduction = "add"> (x, i, a)""",
    "recurrent": "y = LSTM <hidden_size = 8> (x, lw, lr)",
    "einsum": 'y = Einsum <equation = "bik,bjk->bji"> (x, x)',
    "top k": "n = Shape <end = 1> (x)  v, i = TopK(x, n)  y = Tanh(v)",
    "tile": "s = Shape <end = 1> (x)  r = Concat <axis = 0> (at1, s, at2)  y = Tile(x, r)",
}


def model_of(inputs, body):
    model = parse_model(f"g ({inputs}) => (float y) {{ {body} }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    used = {name: x for name, x in WEIGHTS.items() if name in body}
    model.graph.initializer.extend(parse_model("g () => () {}", **used).graph.initializer)
    return model


@pytest.fixture
def walks(monkeypatch):
    """Grows by one with each walk."""
    made = []
    plan = planner.PlanWalk.plan
    monkeypatch.setattr(planner.PlanWalk, "plan", lambda *given: made.append(1) or plan(*given))
    return made


def check(model, feeds, walks, most):
    program = compile_model(model)
    walks.clear()
    for feed in feeds:
        assert_close(run_guarded(program, feed)[0], run_onnxruntime(model, feed), CLOSE)
    assert len(walks) <= most
    for feed in feeds[::4]:
        assert_plan_is_as_if_walked(program, list(feed.values()))


@pytest.mark.parametrize("name", IMAGES)
def test_image_sizes_and_batches(name, walks):
    rng = np.random.default_rng(0)
    sizes = [(2, 2), (3, 64), (64, 3), (8, 8), (90, 96), *rng.integers(2, 50, (15, 2))]
    feeds = [{"x": random(1 + i % 3, 8, h, w)} for i, (h, w) in enumerate(sizes)]
    check(model_of("float[N,8,H,W] x", IMAGES[name]), feeds, walks, most=6)


@pytest.mark.parametrize("name", TEXTS)
def test_lengths_and_batches(name, walks):
    lengths = [2, 3, 8, 16, 64, 200, *np.random.default_rng(0).integers(2, 120, 18)]
    feeds = [{"x": random(1 + i % 3, length, 16)} for i, length in enumerate(lengths)]
    check(model_of("float[N,L,16] x", TEXTS[name]), feeds, walks, most=6)


def test_a_growing_cache(walks):
    body = """
        keys = Concat <axis = 2> (past, x)  k = Transpose <perm = [0,1,3,2]> (keys)
        d = MatMul(x, k)  e = Add(d, mask)  w = Softmax(e)  y = MatMul(w, keys)"""
    model = model_of("float[B,2,L,8] x, float[B,2,P,8] past, float[B,1,1,T] mask", body)
    feeds = [
        {"x": random(1, 2, 1, 8), "past": random(1, 2, n, 8), "mask": random(1, 1, 1, n + 1)}
        for n in range(2, 70)
    ]
    check(model, feeds, walks, most=1)


@pytest.mark.parametrize(
    "bounds",
    [
        "from = Unsqueeze(i, at0)  to = Add(from, at3)",
        "n = Unsqueeze(i, at0)  to = Sub(back, n)  from = Sub(to, at3)",
    ],
)
def test_a_loop_that_slices_by_its_counter(bounds, walks):
    body = f"""
        y = Loop (trips, , first) <body = b (int64 i, bool c, float[3,16] sum)
            => (bool again, float[3,16] next) {{
            again = Identity(c)  {bounds}  part = Slice(x, from, to, at0)
            p = MatMul(part, m)  next = Add(sum, p) }}>"""
    model = model_of("float[N,16] x, int64 trips, float[3,16] first", body)
    feed = {"x": random(700, 16), "trips": np.array(690), "first": random(3, 16)}
    got, _ = run_guarded(compile_model(model), feed)
    assert_close(got, run_onnxruntime(model, feed), CLOSE)
    assert len(walks) <= 6  # bounds from the back try the whole loop as one plan first


def test_a_long_loop_does_not_cost_the_other_stages_their_walks(walks):
    body = """
        first = MatMul(x, m)
        y = Loop (trips, , first) <body = b (int64 i, bool c, float[700,16] v)
            => (bool again, float[700,16] same, float[1,16] part) {
            again = Identity(c)  same = Identity(v)
            from = Unsqueeze(i, at0)  to = Add(from, at1)  part = Slice(v, from, to, at0) }>"""
    program = compile_model(model_of("float[700,16] x, int64 trips", body))
    feed = {"x": random(700, 16), "trips": np.array(700)}
    run_guarded(program, feed)
    walks.clear()
    assert_close(run_guarded(program, feed)[0], [feed["x"] @ WEIGHTS["m"]])
    assert not walks


def test_sizes_and_scales_that_are_inputs(walks):
    model = model_of(
        "float[1,2,H,W] x, float[4] scales, int64[2] shape",
        'a = Resize <mode = "linear"> (x, , scales)  y = Reshape(a, shape)',
    )
    feeds = [
        {
            "x": random(1, 2, 4 * n, 8),
            "scales": np.float32([1, 1, 1.25 + n / 4, 0.5]),
            "shape": np.array([-1, 2 + n % 2 * 2]),
        }
        for n in range(1, 12)
    ]
    check(model, feeds, walks, most=3)


def test_a_shape_that_does_not_fit_is_refused_whatever_came_before():
    program = compile_model(model_of("float[N,L,16] x", TEXTS["positions"]))
    for length in (5, 200):
        run_guarded(program, {"x": random(2, length, 16)})
        with pytest.raises(InputError, match=r"\[2, 201, 16\] and \[200, 16\] do not broadcast"):
            run_guarded(program, {"x": random(2, 201, 16)})


def test_a_custom_operator_gets_integers_and_still_shares_a_template(walks):
    @operator("Pairs", domain="my")
    @attrs.frozen
    class Pairs(Operator):
        def infer_types(self, x):
            assert all(type(n) is int for n in x.shape)
            return (TensorType(x.dtype, (x.shape[0] // 2, x.shape[1])),)

        def compute(self, x):
            return x[: len(x) // 2 * 2 : 2] + x[1::2]

    model = model_of("float[L,16] x", "a = my.Pairs(x)  y = MatMul(a, m)")
    model.opset_import.add(domain="my", version=1)
    program = compile_model(model, operators=OperatorRegistry([Pairs]))
    for length in range(4, 30):
        x = random(length, 16)
        (y,), _ = run_guarded(program, {"x": x})
        assert_close(y, Pairs().compute(x) @ WEIGHTS["m"])
    assert len(walks) <= 2


def test_templates_are_bounded_where_every_shape_needs_its_own(monkeypatch):
    monkeypatch.setattr(planner, "MAX_TEMPLATES", 4)
    monkeypatch.setattr("calrt_async.engine.program.MAX_PLANS", 4)
    model = model_of("float[L] x, int64[1] step", "y = Slice(x, at0, end, at0, step)")
    executor, seat, x = Executor(compile_model(model)), Seat(), random(999)

    def held_after(steps):
        for step in steps:
            np.testing.assert_array_equal(executor.run([x, np.array([step])], seat)[0], x[::step])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert held_after(range(2, 40)) > 0.7 * held_after(range(40, 200))
    finally:
        tracemalloc.stop()
