import numpy as np
import pytest

from calrt_async.core import limits
from calrt_async.errors import CalrtError, InputError
from tests.support.differential import assert_model_agrees, assert_node_agrees, normal
from tests.support.models import parse_model, run_compiled

EDITS = parse_model("""
g (float[3, 2] x, float[2] item, int64 insert, int64 erase) => (float[3, 2] y, int64 length) {
    rows = SplitToSequence <keepdims = 0> (x)
    longer = SequenceInsert (rows, item, insert)
    shorter = SequenceErase (longer, erase)
    y = ConcatFromSequence <axis = 0, new_axis = 1> (shorter)
    length = SequenceLength (rows)
}""")


def edit_feed(insert, erase):
    return {
        "x": normal(3, 2),
        "item": normal(2),
        "insert": np.array(insert),
        "erase": np.array(erase),
    }


@pytest.mark.parametrize(("insert", "erase"), [(0, -1), (3, 0), (-3, 2), (-1, -4)])
def test_edits_leave_their_input_as_it_was(insert, erase):
    assert_model_agrees(EDITS, edit_feed(insert, erase))


@pytest.mark.parametrize(("insert", "erase"), [(4, 0), (-4, 0), (0, 4), (0, -5)])
def test_position_out_of_range(insert, erase):
    with pytest.raises(InputError, match="out of range"):
        run_compiled(EDITS, edit_feed(insert, erase))


@pytest.mark.parametrize("split", [None, 2, 9, [1, 0, 4]])
def test_split_to_sequence(split):
    assert_node_agrees("SplitToSequence", normal(2, 5), split, axis=-1)


def test_sequence_that_grows_for_ever_meets_the_size_limit(monkeypatch):
    model = parse_model("""g (float[0] x) => (seq(float[0]) y) {
        none = SequenceEmpty ()
        y = Loop ("", "", none) <body = b (int64 i, bool c, seq(float[0]) s)
            => (bool again, seq(float[0]) longer) {
            again = Identity (c)
            longer = SequenceInsert (s, x)
        }>
    }""")
    monkeypatch.setattr(limits, "MAX_BYTES", 1 << 14)
    with pytest.raises(CalrtError, match="the limit is"):
        run_compiled(model, {"x": normal(0)})


def test_empty_optional_has_no_element():
    model = parse_model("""g () => (float[1] y) {
        nothing = Optional <type: type_proto = float[1]> ()
        y = OptionalGetElement (nothing)
    }""")
    with pytest.raises(InputError, match="empty"):
        run_compiled(model, {})
