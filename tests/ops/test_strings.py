import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import ModelError
from tests.support.differential import assert_node_agrees, run_outputs, whole
from tests.support.models import parse_model, run_compiled

TEXTS = st.lists(st.text("aé- ", min_size=1, max_size=6), min_size=1, max_size=4).map(
    lambda texts: np.array(texts, object)
)


@given(texts=TEXTS, maxsplit=st.sampled_from([None, 1, 2]))
def test_split_and_concatenate(texts, maxsplit):
    assert_node_agrees("StringSplit", texts, delimiter="-", maxsplit=maxsplit, outputs=2)
    assert_node_agrees("StringConcat", texts[:, None], texts)


def test_pattern_that_would_backtrack_for_ever():
    texts = np.array(["a" * 200, "aab"], object)
    assert run_outputs("RegexFullMatch", texts, pattern="(a+)+b")[0].tolist() == [False, True]


def test_pattern_outside_re2_is_refused():
    with pytest.raises(ModelError, match="RE2"):
        run_outputs("RegexFullMatch", np.array(["aa"], object), pattern=r"(a)\1")


@given(
    mode=st.sampled_from(["TF", "IDF", "TFIDF"]), skips=st.integers(0, 3), least=st.integers(1, 3)
)
def test_n_gram_counts(mode, skips, least):
    assert_node_agrees(
        "TfIdfVectorizer",
        whole(0, 2, 3, 12),
        mode=mode,
        max_skip_count=skips,
        min_gram_length=least,
        max_gram_length=3,
        pool_int64s=[0, 2, 0, 1, 2, 2, 1, 0, 2],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[4, 0, 1, 3, 2],
        weights=[0.5, 1.5, 2.0, 3.0, 4.0],
    )


@pytest.mark.parametrize(("direction", "expected"), [(0, ["a b", "", "é"]), (1, ["é", "", "a b"])])
def test_a_scan_normalises_each_text_in_its_own_row(direction, expected):
    model = parse_model(f"""g (string[N,1] x) => (string[N,1] y) {{
        y = Scan<num_scan_inputs = 1, scan_input_directions = [{direction}],
            body = each (string[1] a) => (string[1] b) {{
                b = StringNormalizer<case_change_action = "LOWER", stopwords = ["the"]>(a) }}>(x)
    }}""")
    (y,) = run_compiled(model, {"x": np.array([["A b"], ["The"], ["É"]], object)})
    assert y.tolist() == [[text] for text in expected]
