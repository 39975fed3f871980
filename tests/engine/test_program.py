"""Plans, stages and the arena."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from calrt_async.core.tensors import TensorType
from calrt_async.engine import program
from calrt_async.engine.brief import BriefExecutor
from calrt_async.engine.executor import Executor
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.kernels.team import Seat
from calrt_async.planning import arena
from tests.support.closeness import assert_close
from tests.support.engine import compile_model, random, run_traced
from tests.support.models import parse_model, run_onnxruntime

BRANCHING = """g (float[N] x, int64 mode) => (float[N] y) {
    c = Equal(mode, one)
    y = If (c) <then_branch = t () => (float[N] a) { a = Neg(x) },
                else_branch = e () => (float[N] b) { b = Abs(x) }> }"""


BUFFERS = st.tuples(st.just(0) | st.integers(0, 999), st.integers(0, 20), st.integers(0, 8))


@example([(40, 0, 1), (0, 2, 0)])
@given(st.lists(BUFFERS, max_size=40))
def test_buffers_alive_together_never_overlap(buffers):
    sizes, firsts = [b[0] for b in buffers], [b[1] for b in buffers]
    lasts = [first + span for _, first, span in buffers]
    lives = list(zip(firsts, lasts, strict=True))
    offsets, total = arena.Lifetimes(lives).place(np.array(sizes, np.int64))
    for step in range(30):
        owners = np.zeros(total, int)
        for size, first, last, offset in zip(sizes, firsts, lasts, offsets, strict=True):
            assert offset % 64 == 0 and offset + size <= total
            owners[offset : offset + size] += first <= step <= last
        assert owners.max(initial=0) <= 1


def test_a_long_chain_needs_one_buffer():
    nodes = " ".join(f"v{i + 1} = Softmax(v{i})" for i in range(40))
    compiled = compile_model(
        parse_model(f"g (float[16,64] v0) => (float[16,64] v40) {{ {nodes} }}")
    )
    footprint = compiled.measure([TensorType(np.dtype(np.float32), (16, 64))])
    assert (len(footprint.steps), footprint.arena_bytes) == (40, 16 * 64 * 4)


@pytest.mark.parametrize(
    ("body", "buffers"),
    [
        ("b = Softmax(x)  p = MatMul(x, w)  c = Add(p, b)", 1),
        ("b = Softmax(x)  c = Tanh(b)", 1),
        ("b = Softmax(x)  p = MatMul(b, w)  c = Add(p, b)", 2),
        ("b = Softmax(x)  t = Transpose(b)  p = MatMul(x, w)  c = Add(p, t)", None),
        ("b = Softmax(x)  t = Transpose(b)  c = Add(b, t)", None),
        ("b = Softmax(x)  h = Tanh(b)  c = MatMul(h, b)", None),
    ],
)
def test_a_result_overwrites_an_operand_only_if_nothing_else_reads_that(body, buffers):
    model = parse_model(
        f"g (float[80,80] x) => (float[80,80] y) {{ {body}  y = Softmax(c) }}", w=random(80, 80)
    )
    compiled, x = compile_model(model), random(80, 80, seed=1)
    (y,) = Executor(compiled).run([x], Seat())
    assert_close(y, run_onnxruntime(model, {"x": x})[0])
    assert buffers in (None, compiled.measure([TensorType.of(x)]).arena_bytes / x.nbytes)


def test_a_branch_on_a_small_input_stays_in_one_plan():
    compiled = compile_model(parse_model(BRANCHING, one=np.int64(1)))
    executor, brief, x = Executor(compiled), BriefExecutor(compiled), random(9)
    for mode, want in [(1, -x), (0, abs(x)), (1, -x)]:
        inputs = [x, np.array(mode)]
        np.testing.assert_array_equal(executor.run(inputs, Seat())[0], want)
        np.testing.assert_array_equal(brief.run(inputs)[0], want)


def test_a_brief_executor_declines_what_is_unplanned_long_strided_or_failing():
    compiled = compile_model(
        parse_model("g (float[N] x, int64[M] i) => (float[M] y) { y = Gather(x, i) }")
    )
    brief, x, indices = BriefExecutor(compiled), random(9), np.arange(9)[::-1].copy()
    assert brief.run([x, indices]) is None
    many = np.zeros(4_000_000, np.int64)
    for planned in (indices, many):
        Executor(compiled).run([x, planned], Seat())
    assert brief.run([x, many]) is None
    assert brief.run([x[::-1], indices]) is None
    assert brief.run([x, indices + 1]) is None
    np.testing.assert_array_equal(brief.run([x, indices])[0], x[::-1])


def test_shapes_that_depend_on_data_cut_the_plan():
    model = parse_model(
        """g (float[N] x) => (float[M] y) {
            r = Relu(x)  top = ReduceMax <keepdims = 0> (r)
            y0 = Range(zero, top, one)  y = Exp(y0) }""",
        zero=np.float32(0),
        one=np.float32(1),
    )
    for top in (3.5, 0, 7):
        feed = {"x": np.float32([-1, top])}
        np.testing.assert_allclose(
            run_traced(model, feed)[0][0], run_onnxruntime(model, feed)[0], 1e-6
        )
    with pytest.raises(UnsupportedError, match="depend on its data"):
        compile_model(model).measure([TensorType(np.dtype(np.float32), (2,))])


def test_memory_grows_with_shapes_only_up_to_the_plan_cache():
    text = "g (float[1,1,N,8] x) => (float[1,2,N,8] y) { y = Conv <pads = [1,1,1,1]> (x, w) }"
    executor, seat = Executor(compile_model(parse_model(text, w=random(2, 1, 3, 3)))), Seat()
    x = random(1, 1, 5000, 8)

    def held_after(heights):
        for height in heights:
            executor.run([x[:, :, :height]], seat)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(range(5000, 1600, -1))
    tracemalloc.start()
    try:  # by the first reading, every plan in the cache is a traced one
        full = held_after(range(1600, 1500 - program.MAX_PLANS, -1))
        assert held_after(range(1500 - program.MAX_PLANS, 0, -1)) < 1.2 * full
    finally:
        tracemalloc.stop()


def test_a_fault_is_the_models_with_fixed_shapes_and_otherwise_the_requests():
    text = "g (float[2,{}] x) => (float[2,5] y) {{ y = MatMul(x, w) }}"
    with pytest.raises(ModelError, match=r"MatMul node 'y'.*\[2, 3\] and \[4, 5\]"):
        compile_model(parse_model(text.format(3), w=random(4, 5)))
    executor = Executor(compile_model(parse_model(text.format("K"), w=random(4, 5))))
    with pytest.raises(InputError, match=r"MatMul node 'y'.*\[2, 3\] and \[4, 5\]"):
        executor.run([random(2, 3)], Seat())
    assert executor.run([random(2, 4)], Seat())[0].shape == (2, 5)


@pytest.mark.parametrize("node", ["ConstantOfShape(shape)", "Expand(x, shape)"])
def test_a_tensor_past_the_limit_is_refused_before_it_is_made(node):
    model = parse_model(
        f"g (float[1] x) => (float[A,B] y) {{ y = {node} }}", shape=np.array([2**30] * 2)
    )
    with pytest.raises(ModelError, match="the limit is"):
        compile_model(model)


def test_an_arena_past_the_limit_is_refused():
    model = parse_model(
        """g (float[1] x) => (float y) {
            a = Expand(x, shape)  b = Tan(a)  c = Atan(b)  d = Tan(c)  e = Sum(b, c, d)
            y = ReduceSum <keepdims = 0> (e) }""",
        shape=np.array([2**30]),
    )
    with pytest.raises(ModelError, match="activations need"):
        compile_model(model)


def test_all_unsupported_operators_are_listed_together():
    model = parse_model("g (float[1] x) => (float[1] y) { a = my.Foo(x)  y = my.Bar(a) }")
    model.opset_import.add(domain="my", version=1)
    with pytest.raises(UnsupportedError, match=r"my\.Foo.*my\.Bar"):
        compile_model(model)


def test_a_trial_plan_that_fails_is_logged_and_the_model_still_runs(caplog):
    model = parse_model(
        "g (float[N,M] x) => (float[K,7] y) <int64[2] s = {-1, 7}> { y = Reshape(x, s) }"
    )
    with caplog.at_level("INFO", "calrt_async.engine"):
        compiled = compile_model(model)
    assert "trial plan failed" in caplog.text and "Reshape" in caplog.text
    assert Executor(compiled).run([random(2, 14)], Seat())[0].shape == (4, 7)
