import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import InputError
from tests.support.differential import assert_node_agrees, normal, run_outputs, whole

SEEDS = st.integers(0, 99)


@given(
    seed=SEEDS,
    centred=st.integers(0, 1),
    most=st.sampled_from([0, 3, 2**63 - 1]),
    overlap=st.sampled_from([0, 0.2, 0.6, 1]),
    least=st.sampled_from([None, np.float32(0.3), np.float32(99)]),
)
def test_non_max_suppression(seed, centred, most, overlap, least):
    boxes, scores = np.abs(normal(2, 30, 4, seed=seed)), normal(2, 3, 30, seed=seed)
    inputs = (boxes, scores, most, np.float32(overlap), least)
    assert_node_agrees("NonMaxSuppression", *inputs, center_point_box=centred)


def regions(seed):
    """Some of them hang over the edges of a 9 by 11 image."""
    starts = 4 * normal(5, 2, seed=seed) + 3
    return np.hstack([starts, starts + 6 * np.abs(normal(5, 2, seed=seed + 1))])


@given(
    seed=SEEDS,
    mode=st.sampled_from(["avg", "max"]),
    ratio=st.integers(0, 3),
    opset=st.sampled_from([10, 16]),
)
def test_roi_align(seed, mode, ratio, opset):
    options = {"mode": mode, "sampling_ratio": ratio, "spatial_scale": 0.75, "opset": opset}
    inputs = (normal(2, 3, 9, 11), regions(seed), whole(0, 1, 5))
    assert_node_agrees("RoiAlign", *inputs, output_height=2, output_width=3, **options)


@given(seed=SEEDS, scale=st.sampled_from([0.5, 1.0]))
def test_max_roi_pool(seed, scale):
    rois = np.hstack([whole(0, 1, 5, 1), regions(seed)], dtype=np.float32)
    options = {"pooled_shape": [2, 4], "spatial_scale": scale}
    assert_node_agrees("MaxRoiPool", normal(2, 3, 9, 11), rois, **options)


@pytest.mark.parametrize(
    ("corner", "image", "message"),
    [
        (2, 1, "batch index"),
        (2, -1, "batch index"),
        (np.nan, 0, "not finite"),
    ],
)
def test_bad_regions(corner, image, message):
    with pytest.raises(InputError, match=message):
        run_outputs("RoiAlign", normal(1, 1, 4, 4), np.float32([[0, 0, corner, corner]]), [image])


def test_a_vast_region_costs_no_more_than_the_image():
    (y,) = run_outputs("RoiAlign", normal(1, 1, 4, 4), np.float32([[0, 0, 1e30, 1e30]]), [0])
    assert abs(y.item()) < 1e-20


def test_a_region_outside_the_image_is_zero_whatever_the_image_holds():
    x = np.full((1, 1, 2, 2), np.nan, np.float32)
    (y,) = run_outputs("RoiAlign", x, np.float32([[8, 8, 9, 9]]), np.array([0]))
    assert y.item() == 0
