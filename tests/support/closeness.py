"""How the tests compare a result with an oracle's."""

from typing import NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    """A float may be off by `relative` of itself, plus the greater of the next two."""

    relative: float = 0
    absolute: float = 0
    of_largest: float = 0  # a share of the largest finite value, as suits sums of products
    same_dtype: bool = True  # false for an oracle that computes in float64
    covers_narrow_types: bool = False  # otherwise bfloat16 and its like must be exact


KERNEL = Tolerance(of_largest=2e-5, same_dtype=False)
OPERATOR = Tolerance(relative=1e-4, absolute=1e-5)


def assert_close(got, expected, tolerance=KERNEL):
    """For tensors, absent optionals and nested lists of them. All but floats must be equal."""
    if expected is None:
        assert got is None
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_close(ours, theirs, tolerance)
    else:
        _assert_tensor_close(np.asarray(got), np.asarray(expected), tolerance)


def _assert_tensor_close(got, expected, tolerance):
    assert got.shape == expected.shape
    assert got.dtype == expected.dtype or not tolerance.same_dtype
    if expected.dtype.kind not in ("fV" if tolerance.covers_narrow_types else "f"):
        np.testing.assert_array_equal(got, expected)
        return
    relative = tolerance.relative
    if expected.dtype.name == "bfloat16":
        relative = max(relative, 2**-6)  # ONNX's own runner allows two units in the last place
    got, expected = got.astype(float), expected.astype(float)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    absolute = max(tolerance.absolute, tolerance.of_largest * largest)
    np.testing.assert_allclose(got, expected, relative, absolute)
