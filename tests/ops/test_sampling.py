import numpy as np
import pytest

from calrt_async.errors import ModelError
from tests.support.differential import assert_node_agrees, normal, run_outputs


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "image"),
    [("nearest", (4, 5)), ("linear", (4, 5)), ("cubic", (4, 5)), ("linear", (3, 4, 2))],
)
def test_grid_sample_inside_and_far_outside(mode, image, padding, align):
    grid = 2 * normal(2, *(3, 5, 2)[: len(image)], len(image))
    options = {"mode": mode, "padding_mode": padding, "align_corners": align, "opset": 20}
    assert_node_agrees("GridSample", normal(2, 3, *image), grid, **options)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_that_is_not_finite_spoils_only_its_own_points(padding):
    grid = np.float32([[[[np.nan, 0], [np.inf, -1e38], [0, 0]]]])
    (y,) = run_outputs("GridSample", np.ones((1, 1, 2, 2), np.float32), grid, padding_mode=padding)
    assert y[0, 0, 0, 2] == 1


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 1), (1, 2), (2, 4)])
def test_deformable_convolution(group, offset_group):
    x, w = normal(2, 4, 6, 5), normal(6, 4 // group, 3, 2)
    offset, mask = normal(2, 12 * offset_group, 3, 4), normal(2, 6 * offset_group, 3, 4)
    options = {"group": group, "offset_group": offset_group, "opset": 22}
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    assert_node_agrees("DeformConv", x, w, offset, normal(6), mask, **options, **geometry)


def test_offsets_must_fit_the_output():
    with pytest.raises(ModelError, match="offset has shape"):
        run_outputs("DeformConv", normal(1, 1, 3, 3), normal(1, 1, 2, 2), normal(1, 8, 3, 3))


def test_a_sample_outside_the_image_is_zero_whatever_the_image_holds():
    x = np.full((1, 1, 2, 2), np.nan, np.float32)
    (y,) = run_outputs("GridSample", x, np.full((1, 1, 1, 2), 9, np.float32))
    assert y.item() == 0


def test_a_large_deformable_convolution_without_offsets_is_a_plain_one():
    x, w = normal(1, 2, 80, 80), normal(3, 2, 3, 3)
    (y,) = run_outputs("DeformConv", x, w, np.zeros((1, 18, 78, 78), np.float32))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    np.testing.assert_allclose(y, np.einsum("nchwij,ocij->nohw", windows, w), atol=1e-4)


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 2, 3), (1, 2, 3, 4, 5), (3, 2, 2, 4, 3)])
def test_affine_grid_also_for_a_batch_of_one(size, align):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    assert_node_agrees("AffineGrid", theta, np.array(size), align_corners=align, opset=20)
