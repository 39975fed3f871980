"""Brief requests of models that have strings or maps at either end."""

import numpy as np
import pytest

from calrt_async.engine.brief import BriefExecutor
from calrt_async.engine.executor import Executor
from calrt_async.errors import InputError
from calrt_async.kernels.team import Seat
from tests.support.engine import compile_model
from tests.support.models import parse_model, run_onnxruntime

COLUMNS = """g (float[N, 1] age, string[N, 2] words) => (float[N, 2] scores) {
    scaled = ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>(age)
    word = Gather<axis = 1>(words, second)
    hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b"], zeros = 0>(word)
    all = Concat<axis = 1>(scaled, hot)
    scores = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0, 0.0, 5.0, 4.0], targets = 2>(all)
    named = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)
}"""  # noqa: E501
TEXT = """g (string[N] text) => (float[N, 2] counts) {
    lower = StringNormalizer<case_change_action = "LOWER", locale = "C">(text)
    tokens = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "#", tokenexp = "%s">(lower)
    counts = TfIdfVectorizer<
        mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0,
        ngram_counts = [0], ngram_indexes = [0, 1], pool_strings = ["red", "fox"]>(tokens)
}"""  # noqa: E501


def pipeline(text, *further_outputs, **constants):
    model = parse_model(text, **constants)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.opset_import.add(domain="com.microsoft", version=1)
    for name in further_outputs:
        model.graph.output.add(name=name)
    return model


def planned(model, *requests):
    """A brief executor whose program has seen these requests."""
    program = compile_model(model)
    for inputs in requests:
        Executor(program).run(inputs, Seat())
    return BriefExecutor(program)


def people(*words):
    ages = np.arange(len(words), dtype=np.float32)[:, None]
    return [ages, np.array([["?", word] for word in words], object)]


def test_strings_in_and_dictionaries_out():
    model = pipeline(COLUMNS, "named", second=1)
    brief = planned(model, people("a"), people(*"ab"))
    for inputs in (people("b"), people("a"), people(*"ba"), people("b")):
        expected = run_onnxruntime(model, dict(zip(["age", "words"], inputs, strict=True)))
        scores, named = brief.run(inputs)
        np.testing.assert_array_equal(scores, expected[0])
        assert named == expected[1]


def test_the_host_works_before_and_after_one_plan():
    stages = compile_model(pipeline(COLUMNS, "named", second=1)).staged.stages
    assert [type(stage).__name__ for stage in stages] == [*["HostCall"] * 2, "Segment", "HostCall"]


def test_a_failure_or_a_long_table_is_left_to_an_executor():
    model, table = pipeline(COLUMNS, "named", second=1), people(*"ab" * 1000)
    brief = planned(model, people("a"), table)
    assert brief.run(table) is None
    assert brief.run(people("z")) is None
    with pytest.raises(InputError, match="'z' is not a known category"):
        planned(model, people("z"))


def test_a_text_is_brief_only_if_it_is_short_and_its_pattern_is_plain():
    short, long = ([np.array([text], object)] for text in ("Red fox red", "a b " + "c" * 10**5))
    brief = planned(pipeline(TEXT % "[a-z]+"), short, long)
    assert brief.run(short)[0].tolist() == [[2, 1]]
    assert brief.run(long) is None
    assert planned(pipeline(TEXT % "red|fox"), short).run(short) is None


def test_the_shape_of_strings_is_brief():
    brief = planned(pipeline("g (string[N, M] x) => (int64[2] y) { y = Shape(x) }"))
    assert brief.run([np.full((2, 3), "a", object)])[0].tolist() == [2, 3]


def test_outputs_share_no_memory():
    text = """g (string[N] x) => (string[N, 1] column, string[N] same, float[1] fixed) {
        column = Unsqueeze(x, last)  same = Identity(x)  fixed = Identity(one) }"""
    x = np.array(["a", "b"], object)
    brief = planned(pipeline(text, last=[-1], one=np.float32([1])))
    for y in brief.run([x]):
        y[...] = 0
    assert [y.tolist() for y in brief.run([x])] == [[["a"], ["b"]], ["a", "b"], [1]]
