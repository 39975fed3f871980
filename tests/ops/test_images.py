import io
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from calrt_async.errors import InputError, UnsupportedError
from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import assert_node_agrees, normal, run_outputs, whole

PAIRS = st.tuples(st.integers(1, 2), st.integers(1, 2))


@given(block=PAIRS, strides=PAIRS, dilations=PAIRS, begins=PAIRS)
def test_columns_to_image(block, strides, dilations, begins):
    image = np.array([5, 6])
    places = (image + begins - (np.array(block) - 1) * dilations - 1) // strides + 1
    columns = normal(2, 3 * np.prod(block), places.prod())
    options = {"strides": strides, "dilations": dilations, "pads": [*begins, 0, 0]}
    assert_node_agrees("Col2Im", columns, image, block, **options)


def test_columns_must_cover_the_image():
    with pytest.raises(InputError, match="blocks"):
        run_outputs("Col2Im", normal(1, 4, 5), [3, 3], [2, 2])


def test_damaged_image_decodes_to_an_empty_one():
    pixels, file = whole(0, 255, 9, 7, 3, dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    encoded = np.frombuffer(file.getvalue(), np.uint8)
    assert_close(run_outputs("ImageDecoder", encoded), [pixels], OPERATOR)
    for length in (0, 20, len(encoded) // 2):
        assert run_outputs("ImageDecoder", encoded[:length])[0].shape == (0, 0, 3)


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(UnsupportedError, match=r"calrt-async\[operators\]"):
        run_outputs("ImageDecoder", np.uint8([0]))
