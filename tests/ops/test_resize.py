import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.differential import (
    compare,
    each,
    ints,
    run_node,
    sample,
    shapes,
    some_axes,
)
from tests.support.models import run_reference

TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SCALES = st.sampled_from([0.5, 0.6, 0.75, 1, 1.5, 1.7, 2, 3])


def image(draw):
    return sample(draw, (draw(st.integers(1, 2)), draw(st.integers(1, 9)), *draw(each(2, 2, 11))))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@given(st.data())
def test_images_match_onnxruntime(mode, data):
    draw = data.draw
    x = image(draw)
    if draw(st.booleans()):
        target = [None, ints([*x.shape[:2], *draw(each(2, 1, 17))])]
        sizes = target[1]
    else:
        target = [np.float32([1, 1, draw(SCALES), draw(SCALES)])]
        sizes = np.floor(x.shape * target[0])
    # ONNX Runtime copies the input whenever the shape stays, even under a scale other than 1.
    assume(tuple(sizes) != x.shape)
    attributes = {"coordinate_transformation_mode": draw(st.sampled_from(TRANSFORMS))}
    if mode == "nearest":
        attributes["nearest_mode"] = draw(st.sampled_from(ROUNDINGS))
    elif mode == "cubic":
        attributes["cubic_coeff_a"] = draw(st.sampled_from([-0.5, -0.75]))
        attributes["exclude_outside"] = draw(st.integers(0, 1))
    compare(draw, "Resize", [x, None, *target], mode=mode, **attributes)


@given(st.data())
def test_any_axes_with_filters_and_regions_match_the_reference(data):
    draw = data.draw
    x = sample(draw, draw(shapes(1, 3, least=3, most=7)))
    axes = [axis % x.ndim for axis in draw(some_axes(x.ndim))]
    transform = draw(st.sampled_from(["half_pixel", "half_pixel_symmetric", "tf_crop_and_resize"]))
    roi, policy = None, draw(st.sampled_from(["stretch", "not_larger", "not_smaller"]))
    if transform == "tf_crop_and_resize":
        roi, policy = np.float32([0.21] * len(axes) + [1.13] * len(axes)), "stretch"
    compare(
        draw,
        "Resize",
        [x, roi, None, ints(draw(each(len(axes), 2, 9)))],
        oracles=[run_reference],
        axes=axes,
        mode=draw(st.sampled_from(["linear", "cubic"])),
        antialias=draw(st.integers(0, 1)),
        coordinate_transformation_mode=transform,
        keep_aspect_ratio_policy=policy,
        extrapolation_value=7.0,
    )


@given(st.sampled_from([("Upsample", 9), ("Resize", 10)]), st.data())
def test_older_forms_match_onnxruntime(form, data):
    op_type, opset = form
    scales = SCALES.filter(lambda scale: scale > 1 or (op_type == "Resize" and scale < 1))
    inputs = [image(data.draw), np.float32([1, 1, data.draw(scales), data.draw(scales)])]
    mode = data.draw(st.sampled_from(["nearest", "linear"]))
    compare(data.draw, op_type, inputs, opset=opset, mode=mode)


def test_a_coordinate_exactly_between_two_pixels_rounds_as_asked():
    # Output 4 of 8 lies at 3.5 of 7, which float32 arithmetic misses.
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    x = np.arange(7, dtype=np.float32)
    assert run_node("Resize", x, ints([8]), inputs=["x0", "", "", "x1"], **options)[4] == 4


def test_a_scale_just_below_its_decimal_keeps_the_last_output():
    assert run_node("Resize", np.zeros(10, np.float32), np.float32([0.7]), opset=10).shape == (7,)
