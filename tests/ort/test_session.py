import asyncio
import copy
import gc
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async import ort
from calrt_async.ort.errors import Fail
from tests.support.both_engines import (
    COUNTER,
    FOR_EVER,
    PAIR,
    X,
    assert_same,
    assert_same_handler_catches,
    assert_same_result,
    model_bytes,
)
from tests.support.gated_backend import PATIENCE, until_sync

ANSWERS = [X + np.float32([1, 2]), -X]


def identity(kind):
    return f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(PAIR)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_sources_and_keywords(form, tmp_path):
    path = tmp_path / "modèle.onnx"
    path.write_bytes(PAIR)

    def call(engine):
        session = engine.InferenceSession(
            path_or_bytes=form(path), sess_options=None, providers=None, disabled_optimizers=[]
        )
        results = session.run(output_names=None, input_feed={"x": X}, run_options=None)
        return results, session._model_path, session._model_bytes

    assert_same_result(call)


@given(st.none() | st.lists(st.sampled_from("yz"), max_size=4), st.integers(0, 3))
def test_any_choice_of_outputs(names, rows):
    feed = {"x": np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)}
    assert_same_result(lambda engine: engine.InferenceSession(PAIR).run(names, feed))


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        (identity("float[N,2]"), {"x": [[1, 2**24 + 1]]}),
        (identity("float[N,2]"), {"x": [X[0], X[1]]}),
        (identity("float[N,2]"), {"x": X.T}),
        (identity("int64[N]"), {"x": [1.0, 2.5, True]}),
        (identity("int64"), {"x": np.array(7)}),
        (identity("string[N]"), {"x": ["naïve", ""]}),
        (identity("string[N]"), {"x": np.array(["a", "bc"])}),
        (identity("string[N]"), {"x": np.array(["a", np.nan, None, 3], object)}),
        (identity("seq(float[N])"), {"x": [X[0], X[1, :1]]}),
        (identity("optional(float[2])"), {"x": X[0]}),
        (identity("optional(float[2])"), {}),
        (
            "g (float[N,2] x) => (seq(map(int64, float)) y) "
            "{ y = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 3]>(x) }",
            {"x": X},
        ),
        (
            "g (map(string, float) x) => (float[1,2] y) "
            '{ y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x) }',
            {"x": {"b": 2.5}},
        ),
        *(
            ("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }", feed)
            for feed in ({"x": X[0]}, {"x": X[0], "w": X[1]})
        ),
    ],
)
def test_kinds_of_value_and_their_descriptions(text, feed):
    def call(engine):
        session = engine.InferenceSession(model_bytes(text))
        args = session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
        return session.run(None, feed), [(x.name, x.type, x.shape, str(x)) for x in args]

    assert_same_result(call)


@pytest.mark.parametrize(
    "arguments",
    [
        (None, {}),
        (None, {"wrong": X}),
        (None, {"x": X, "more": X}),
        (None, {"x": X[0]}),
        (None, {"x": np.array([["a", "b"]])}),
        (None, {"x": [[1, 2], [3]]}),
        (["x"], {"x": X}),
        ("y", {"x": X}),
        ([0], {"x": X}),
        (None, {"x": X}, "options"),
    ],
)
def test_bad_calls(arguments):
    assert_same_handler_catches(lambda engine: engine.InferenceSession(PAIR).run(*arguments))


@pytest.mark.parametrize("operator", ["Reshape", "Gather"])
def test_a_node_that_fails(operator):
    model = model_bytes(f"g (float[N] x, int64[1] k) => (float[M] y) {{ y = {operator}(x, k) }}")
    feed = {"x": [1, 2], "k": [3]}
    assert_same_handler_catches(lambda engine: engine.InferenceSession(model).run(None, feed))


def test_a_refused_input_is_not_taken_for_a_failed_node(session):
    with pytest.raises(ort.capi._pybind_state.InvalidArgument, match="has shape") as caught:
        session.run(None, {"x": X[0]})
    assert not isinstance(caught.value, Fail)


def test_results_share_no_memory():
    session = ort.InferenceSession(
        model_bytes("""
            g (float[2,2] x) => (float[2,2] a, float[2,2] b, float[4] c, float[2,2] d, float[1] k)
            <int64[1] flat = {4}, float[1] k = {5}>
            { a = Neg(x) b = Identity(a) c = Reshape(a, flat) d = Identity(x) }""")
    )
    x = X.copy()
    for names in None, None, list("aabcdk"):
        results = session.run(names, {"x": x})
        assert (results[0].tolist(), results[-1].tolist()) == ((-X).tolist(), [5])
        for index, y in enumerate(results):
            y[...] = index
        assert [set(y.flat) for y in results] == [{index} for index in range(len(results))]
    assert_same(x, X)


def test_threads_share_a_session_and_its_run_options(session):
    options = ort.RunOptions()

    def check(tag):
        x = np.full((1 + tag % 2 * 100_000, 2), tag, np.float32)
        assert_same(session.run(["z"], MappingProxyType({"x": x}), options), [-x])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(40)))


def test_inside_an_event_loop(session):
    async def main():
        answers = queue.Queue()
        session.run_async(None, {"x": X}, lambda results, *_: answers.put(results), None)
        assert_same(answers.get(timeout=PATIENCE), ANSWERS)
        assert_same(session.run(None, {"x": X}), ANSWERS)
        assert_same(list((await session.model.infer({"x": X})).values()), ANSWERS)

    asyncio.run(main())


@pytest.mark.parametrize(("names", "x"), [(None, X), (["z"], X), (["q"], X), (None, X[0])])
def test_run_async(names, x):
    def call(engine):
        options, calls, feed = engine.SessionOptions(), queue.Queue(), {"x": x}
        options.intra_op_num_threads = 2  # ONNX Runtime needs a pool for it
        session = engine.InferenceSession(PAIR, options)

        def callback(results, user_data, err):
            calls.put((results, user_data, type(err), bool(err), threading.get_ident()))

        assert session.run_async(names, feed, callback, user_data="mine") is None
        *seen, thread = calls.get(timeout=PATIENCE)
        assert thread != threading.get_ident()
        return seen

    assert_same_result(call)


def test_run_async_raises_for_a_missing_input():
    assert_same_handler_catches(lambda e: e.InferenceSession(PAIR).run_async(None, {}, print, 0))


def test_callbacks_may_block_run_models_and_fail(session, caplog):
    together, answers = threading.Barrier(4), queue.Queue()
    large = np.ones((200_000, 2), np.float32)

    def callback(results, user_data, err):
        together.wait(PATIENCE)
        answers.put(session.run(["z"], {"x": results[0]}))
        raise LookupError("the user's own")

    for _ in range(4):
        session.run_async(["z"], {"x": large}, callback, None)
    for _ in range(4):
        assert_same(answers.get(timeout=PATIENCE), [large])
    until_sync(lambda: sum("run_async" in each.message for each in caplog.records) == 4)


def test_terminate_stops_the_runs_that_share_the_options():
    session, options, errs = ort.InferenceSession(COUNTER), ort.RunOptions(), queue.Queue()
    stats = session.model.stats
    with ThreadPoolExecutor(1) as thread:
        try:
            blocked = thread.submit(session.run, None, FOR_EVER, options)
            session.run_async(None, FOR_EVER, lambda *seen: errs.put(seen), 1, options)
            until_sync(lambda: stats().running + stats().queued == 2)
        finally:
            options.terminate = True
        with pytest.raises(Fail, match="terminate flag"):
            blocked.result(PATIENCE)
    assert errs.get(timeout=PATIENCE) == ([], 1, "Exiting due to terminate flag being set to true.")
    assert stats().cancelled == 2
    options.terminate = False
    assert_same(session.run(None, {"n": np.array(3)}, options), [np.float32([3])])
    session.model.unload().result(PATIENCE)  # It waits for what still runs.


def test_terminate_refuses_later_runs():
    def call(engine):
        options = engine.RunOptions()
        options.terminate = True
        engine.InferenceSession(PAIR).run(None, {"x": X}, options)

    assert_same_handler_catches(call)


def test_a_dropped_session_frees_its_model_without_the_collector():
    session = ort.InferenceSession(PAIR)
    session.run(None, {"x": X}, ort.RunOptions())
    queue_of_model = session.model._queue
    gc.disable()
    try:
        del session
        until_sync(lambda: queue_of_model.closed)
    finally:
        gc.enable()


def test_a_session_can_be_copied_but_not_pickled(session):
    assert_same(copy.copy(session).run(None, {"x": X}), ANSWERS)
    for attempt in pickle.dumps, copy.deepcopy:
        assert_same_handler_catches(lambda e, attempt=attempt: attempt(e.InferenceSession(PAIR)))
