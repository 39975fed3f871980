import array

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from calrt_async import InputError, TensorInfo
from calrt_async.devices.input_checks import InputChecker


def checker(dtype, shape=None, **kind):
    return InputChecker([TensorInfo("x", np.dtype(dtype), shape, **kind)])


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class NoImplicitConversion(OnlyDLPack):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("convert it yourself")


@pytest.mark.parametrize(
    "given",
    [
        [1, 2.0],
        (1, 2),
        range(1, 3),
        array.array("d", [1, 2]),
        np.array([1, 2], ">f4"),
        np.array([1, 2], ml_dtypes.bfloat16),
        np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), np.float32, offset=1),
        OnlyDLPack(np.float32([2, 1])[::-1]),
        NoImplicitConversion(np.float32([1, 2])),
    ],
)
def test_any_array_like_becomes_a_plain_array(given):
    (x,) = checker(np.float32, (2,)).check(given)
    np.testing.assert_array_equal(x, np.float32([1, 2]), strict=True)
    assert x.flags.c_contiguous and x.flags.aligned


def test_an_array_that_refuses_both_ways_is_quoted():
    with pytest.raises(InputError, match="convert it yourself"):
        checker(np.float32).check(NoImplicitConversion(np.array([1], ">f4")))


@settings(max_examples=300)
@given(
    st.data(),
    arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(),
    st.sampled_from(["?", "i1", "i4", "i8", "u1", "u4", "u8", "f2", "f4", "f8"]),
)
def test_integers_convert_exactly_when_every_value_fits(data, have, want):
    x = data.draw(arrays.arrays(have, st.integers(0, 2)))
    with np.errstate(all="ignore"):
        # Python compares its integers and floats exactly.
        fits = x.astype(want).tolist() == x.tolist()
    if fits:
        (y,) = checker(want).check(x)
        assert (y.dtype, y.tolist()) == (np.dtype(want), x.tolist())
    else:
        with pytest.raises(InputError, match="does not fit"):
            checker(want).check(x)


@pytest.mark.parametrize(
    ("given", "want", "message"),
    [
        (np.int64([2**40]), np.int32, r"'x' is int64.*int32.*1099511627776"),
        (np.float32([1]), np.int64, r"'x' is float32.*int64"),
        (np.int64([-1]), np.uint64, "-1 does not fit"),
        (np.int64([2**63 - 1]), np.float64, "does not fit"),
        (np.int8([9]), ml_dtypes.int4, "9 does not fit"),
        (np.float64([1e300]), np.float32, "does not fit"),
        ([1j], np.float32, "complex128"),
        (["1"], np.float32, "string"),
        ([2**70], np.int64, "object"),
        ([1], object, "expected strings"),
        ([b"\xff"], object, "UTF-8"),
        ([[1], [1, 2]], np.int64, "cannot be read as an array"),
        (None, np.float32, "is None"),
        (np.broadcast_to(np.float32(0), (1 << 40,)), np.float32, "too large"),
    ],
)
def test_lossy_cast(given, want, message):
    with pytest.raises(InputError, match=message):
        checker(want).check(given)


def test_floats_round_and_keep_their_infinities():
    (x,) = checker(np.float16).check([0.1, -np.inf, np.nan])
    np.testing.assert_array_equal(x, np.float16([0.1, -np.inf, np.nan]), strict=True)


def test_only_rank_and_fixed_sizes_bind():
    check = checker(np.float32, ("N", "N", 3)).check
    assert check(np.zeros((1, 2, 3), np.float32))[0].shape == (1, 2, 3)
    for shape in [(1, 2, 4), (2, 3), ()]:
        with pytest.raises(InputError, match=r"expected float32 \[N, N, 3\]"):
            check(np.zeros(shape, np.float32))
    assert checker(np.int64, ()).check(16000)[0].shape == ()


def test_names_are_checked_and_optional_inputs_may_be_left_out():
    number = np.dtype(np.int64)
    check = InputChecker(
        [TensorInfo("a", number, ()), TensorInfo("b", number, (), optional=True)]
    ).check
    assert check({"b": 2, "a": 1}) == [1, 2]
    assert check({"a": 1}) == [1, None]
    with pytest.raises(InputError, match="unknown input 'A' and missing input 'a'; the model"):
        check({"A": 1})
    with pytest.raises(InputError, match="mapping by name"):
        check([1, 2])


def test_strings_and_sequences():
    for texts in (["é\0", "b"], ["é\0".encode(), b"b"]):
        assert checker(object, (2,)).check(texts)[0].tolist() == ["é\0", "b"]
    (x,) = checker(object).check(np.array([["a"], ["b"]]).T)
    assert (x.dtype, x.tolist(), type(x[0, 0])) == (object, [["a", "b"]], str)
    (parts,) = checker(np.float32, sequence=True).check([[1], [2, 3]])
    assert [(part.dtype, part.tolist()) for part in parts] == [("f4", [1]), ("f4", [2, 3])]
    with pytest.raises(InputError, match="list of arrays"):
        checker(np.float32, sequence=True).check(np.zeros(2))
