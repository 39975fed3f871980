"""The kernels that read between pixels, against ONNX's reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.closeness import assert_close
from tests.support.differential import positional_model
from tests.support.engine import random, run_native
from tests.support.models import run_reference


def assert_as_reference(op_type, *inputs, **options):
    model, feed = positional_model(op_type, inputs, **options)
    assert_close(run_native(model, feed), run_reference(model, feed)[0].astype(np.float32))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(padding):
    assert_as_reference("GridSample", random(2, 19, 3, 4), random(2, 2, 3, 2), padding_mode=padding)


def test_neighbouring_points_may_lie_in_different_images():
    assert_as_reference("GridSample", random(3, 2, 3, 4), random(3, 1, 1, 2) / 3)
    inputs = random(1, 4, 3, 3), random(2, 4, 1, 1), random(1, 4, 3, 3, seed=1)
    assert_as_reference("DeformConv", *inputs, offset_group=2)


def test_halves_are_sampled_as_floats():
    x, grid = random(1, 3, 3, 4, dtype=np.float16), random(1, 2, 3, 2, dtype=np.float16)
    (want,) = run_reference(*positional_model("GridSample", [np.float32(x), np.float32(grid)]))
    got = run_native(*positional_model("GridSample", [x, grid]))
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, want, atol=2e-3)


def test_no_coordinate_leads_outside_the_image():
    wild = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e19])
    grid = np.stack(np.meshgrid(wild, np.append(wild, np.float32(0))), -1)[None]
    assert not run_native(*positional_model("GridSample", [random(1, 3, 2, 2), grid])).any()


@given(st.integers(0, 2), st.sampled_from([1, 17]), st.sampled_from([4, 40]), st.integers(0, 99))
def test_roi_align(ratio, channels, reach, seed):
    """A region that reaches far has more samples than the kernel visits."""
    corners = np.abs(random(2, 4, seed=seed)) * np.float32([-reach, -2, reach, 4]) + 1
    options = {"output_height": 2, "sampling_ratio": ratio, "spatial_scale": 0.5}
    assert_as_reference("RoiAlign", random(2, channels, 4, 3), corners, [1, 0], **options)


def test_deformable_convolution():
    inputs = (
        random(1, 4, 4, 3),
        random(6, 2, 2, 2),
        random(1, 16, 3, 2),
        random(6),
        random(1, 8, 3, 2),
    )
    assert_as_reference("DeformConv", *inputs, group=2, offset_group=2)
