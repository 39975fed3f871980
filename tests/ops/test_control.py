import numpy as np
import pytest

import calrt_async
from calrt_async.core import limits
from calrt_async.errors import CalrtError, InputError
from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import assert_model_agrees, normal
from tests.support.models import parse_model, run_compiled

DOUBLING = """
g (int64 trips, bool start, float[2] x, float bound) => (float[2] last, float[N, 2] history) {
    last, history = Loop (trips, start, x) <body = b (int64 i, bool c, float[2] v)
        => (bool again, float[2] next, float[2] seen) {
        next = Add (v, v)
        seen = Identity (v)
        top = ReduceMax <keepdims = 0> (next)
        again = Less (top, bound)
    }>
}"""

ENDLESS = """
g (float[N] x) => (float[M, N] y) {
    y = Loop ("", "") <body = b (int64 i, bool c) => (bool again, float[N] row) {
        again = Identity (c)
        row = Neg (x)
    }>
}"""


@pytest.mark.parametrize(
    ("trips", "start", "bound"), [(9, True, 1e9), (9, True, 20), (0, True, 20), (9, False, 20)]
)
def test_loop_stops_at_its_count_or_its_condition(trips, start, bound):
    feed = {"trips": trips, "start": start, "x": np.float32([1, 2]), "bound": np.float32(bound)}
    assert_model_agrees(parse_model(DOUBLING), {k: np.asarray(x) for k, x in feed.items()})


def test_loop_state_can_trade_places():
    model = parse_model("""g (int64 n, float[3] x, float[3] y) => (float[3] p, float[3] q) {
        p, q = Loop (n, "", x, y) <body = b (int64 i, bool c, float[3] u, float[3] v)
            => (bool again, float[3] first, float[3] second) {
            again = Identity (c)
            first = Identity (v)
            second = Add (u, v)
        }>
    }""")
    assert_model_agrees(model, {"n": np.array(7), "x": normal(3), "y": normal(3, seed=1)})


@pytest.mark.timeout(60)
def test_endless_loop_can_be_cancelled():
    model = parse_model("""g (float x) => (float y) {
        y = Loop ("", "", x) <body = b (int64 i, bool c, float v) => (bool again, float w) {
            again = Identity (c)
            w = Neg (v)
        }>
    }""")
    with calrt_async.Runtime(threads=1) as runtime:
        with pytest.raises(TimeoutError):
            runtime.load_sync(model).infer_sync(np.float32(1), timeout=0.1)
        # The only worker must be free again.
        relu = runtime.load_sync(parse_model("g (float x) => (float y) { y = Relu(x) }"))
        assert relu.submit(np.float32(2)).result(30)["y"] == 2


def test_scan_output_of_an_endless_loop_meets_the_size_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1 << 20)
    with pytest.raises(CalrtError, match="the limit is"):
        run_compiled(parse_model(ENDLESS), {"x": normal(10_000)})


def test_scan_output_must_keep_its_shape():
    model = parse_model(
        """g (int64 n) => (int64[N, M] y) {
        y = Loop (n, "") <body = b (int64 i, bool c) => (bool again, int64[M] row) {
            again = Identity (c)
            row = Range (zero, i, one)
        }>
    }""",
        zero=0,
        one=1,
    )
    with pytest.raises(InputError, match="changed from"):
        run_compiled(model, {"n": np.array(3)})


@pytest.mark.parametrize("backwards", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("axes", [(0, 0), (1, -1), (-1, 0)])
def test_scan_follows_its_axes_and_directions(axes, backwards):
    x = normal(3, 4) if axes[0] else normal(4, 3)
    model = parse_model(f"""g (float[3] start, float[A, B] x) => (float[3] sum, float[C, D] sums) {{
        sum, sums = Scan (start, x) <num_scan_inputs = 1,
            scan_input_axes = [{axes[0]}], scan_input_directions = [{backwards[0]}],
            scan_output_axes = [{axes[1]}], scan_output_directions = [{backwards[1]}],
            body = b (float[3] total, float[3] item) => (float[3] next, float[3] seen) {{
            next = Add (total, item)
            seen = Neg (next)
        }}>
    }}""")
    assert_model_agrees(model, {"start": normal(3), "x": x})


def test_batched_scan_pads_short_rows():
    model = parse_model(
        """g (int64[2] n, float[2] s, float[2, 3] x) => (float[2] t, float[2, 3] y) {
        t, y = Scan (n, s, x) <num_scan_inputs = 1,
            body = b (float u, float v) => (float w, float z) {
            w = Add (u, v)
            z = Identity (w)
        }>
    }""",
        opset=8,
    )
    feed = {"n": np.array([3, 1]), "s": np.float32([0, 10]), "x": np.ones((2, 3), np.float32)}
    expected = [np.float32([3, 11]), np.float32([[1, 2, 3], [11, 0, 0]])]
    assert_close(run_compiled(model, feed), expected, OPERATOR)
    with pytest.raises(InputError, match="sequence_lens"):
        run_compiled(model, feed | {"n": np.array([4, 1])})


def test_if_runs_only_the_chosen_branch():
    model = parse_model("""g (bool[N] c, float[2] x, int64 i) => (float y) {
        y = If (c) <then_branch = t () => (float a) { a = ReduceSum <keepdims = 0> (x) },
                    else_branch = e () => (float b) { b = Gather (x, i) }>
    }""")
    feed = {"c": np.array([True]), "x": np.float32([1, 2]), "i": np.array(9)}
    assert run_compiled(model, feed) == [3]
    with pytest.raises(InputError, match="out of range"):
        run_compiled(model, feed | {"c": np.array([False])})
    with pytest.raises(CalrtError, match="one element"):
        run_compiled(model, feed | {"c": np.array([True, False])})
