"""Batches of unequal lengths, on models in which padding or a neighbour would show."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calrt_async as calrt
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import compile_graph
from calrt_async.engine.ragged import RaggedBatcher
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.kernels.team import Seat
from calrt_async.ops.registry import OperatorRegistry
from tests.support.encoders import WORDS, assert_as_alone, encoder, sentence

FEEDS = [sentence(5), sentence(9, rows=2), sentence(1), sentence(41), sentence(8), sentence(9)]

MIDDLES = {
    "plain": "m = Identity(h)",
    "an unmasked mean": "mean = ReduceMean(h, v1)  m = Sub(h, mean)",
    "a convolution over positions": """
        turned = Transpose<perm = [0, 2, 1]>(h)  mixed = Conv<pads = [1, 1]>(turned, taps)
        m = Transpose<perm = [0, 2, 1]>(mixed)""",
    "a reversed axis": "m = Slice(h, back, far, v1, back)",
    "a running sum": "m = CumSum<reverse = 1>(h, s1)",
    "a softmax over positions": "m = Softmax<axis = 1>(h)",
    "a normalisation over positions": "m = LayerNormalization<axis = 1>(h, gain)",
    "the length as a factor of a product": """
        length = Cast<to = 1>(t)  r = MatMul(h, wq)  m = Mul(r, length)""",
    "a term for each position, which rows share": "r = MatMul(h, wq)  m = Add(r, place)",
    "a term for each row": """
        mean = ReduceMean(h, v1)  each = MatMul(mean, wk)  r = MatMul(h, wq)  m = Add(r, each)""",
    "a constant of higher rank": "m = Add(h, deep_gain)",
    "positions as the last axis": """
        turned = Transpose<perm = [0, 2, 1]>(h)  pairs = MatMul(h, turned)  m = MatMul(pairs, h)""",
    "rows merged with positions": "r = Reshape(h, flat)  g = Gemm(r, wq)  m = Reshape(g, shape)",
    "the first token": "m = Gather<axis = 1>(h, s0)",
    "the last token": "m = Gather<axis = 1>(h, back)",
    "a mean by the mask": """
        masked_h = Mul(h, weight)  total = ReduceSum<keepdims = 0>(masked_h, v1)
        number = ReduceSum(kept, v1)  m = Div(total, number)""",
    "a branch on the length": """long = Greater(t, s1)
        m = If(long) <then_branch = a () => (float[N,T,8] yes) { yes = MatMul(h, wq) },
                      else_branch = b () => (float[N,T,8] no) { no = Add(h, x) }>""",
    "a step in numpy between two products": "r = MatMul(h, wq)  m = Hardmax<axis = 1>(r)",
    "a length that the data decides": """
        some = ReduceMax<keepdims = 0>(mask, v0)  keep = Cast<to = 9>(some)
        m = Compress<axis = 1>(h, keep)""",
}


def compiled(model, **options):
    graph = read_onnx(model, implements=OperatorRegistry().implements).graph
    program = compile_graph(graph, **options)
    batcher, executor = RaggedBatcher(program), Executor(program)

    def run(feeds, **watchers):
        requests = [[*feed.values()] for feed in feeds]
        return [{"y": y} for (y,) in batcher.run(requests, executor, Seat(), **watchers)]

    return run


def assert_batch_as_alone(model, run, feeds):
    for feed, outputs in zip(feeds, run(feeds), strict=True):
        assert_as_alone(model, feed, outputs)


@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_each_request_gets_its_own_answer(middle):
    model = encoder(middle)
    assert_batch_as_alone(model, compiled(model), FEEDS)


@pytest.mark.parametrize("disable", ["fuse", "patterns"])
def test_without_an_optimisation(disable):
    model = encoder()
    assert_batch_as_alone(model, compiled(model, disable=[disable]), FEEDS)


def test_a_table_with_a_row_for_each_position_is_not_spread_over_the_batch():
    model = encoder("r = MatMul(h, wq)  m = Add(r, w)")  # A length of 1 broadcasts to its 8 rows.
    assert_batch_as_alone(model, compiled(model), [sentence(1)] * 6 + [sentence(1, rows=2)])


def test_any_lengths_in_memory_that_earlier_batches_have_used():
    model = encoder()
    run = compiled(model)

    @settings(max_examples=15)
    @given(st.lists(st.tuples(st.integers(1, 70), st.integers(1, 3)), min_size=2, max_size=5))
    def check(shapes):
        assert_batch_as_alone(model, run, [sentence(*shape) for shape in shapes])

    check()


def test_products_run_once_for_the_batch_and_attention_for_each_request():
    run, few, many = compiled(encoder()), [], []
    run(FEEDS[:2], on_step=lambda step, *_: few.append(step.kind))
    run([*map(sentence, range(2, 8))], on_step=lambda step, *_: many.append(step.kind))
    assert few.count("matmul") == many.count("matmul") > 0
    assert (few.count("attention"), many.count("attention")) == (2, 6)


def test_a_fault_in_a_later_request_names_its_node():
    bad = sentence(4) | {"ids": sentence(4)["ids"] + WORDS}
    with pytest.raises(calrt.InputError, match=r"Gather.*out of range"):
        compiled(encoder())([sentence(3), sentence(9), bad])


def test_a_model_that_mostly_convolves_is_refused():
    wide = MIDDLES["a convolution over positions"].replace("taps", "many_taps")
    with pytest.raises(calrt.UnsupportedError, match="too little"):
        compiled(encoder(wide))(FEEDS)
