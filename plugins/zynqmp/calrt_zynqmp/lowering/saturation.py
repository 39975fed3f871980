"""Keeping a feature map within the range of a quantizer, on a fabric that can only rectify."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from calrt_zynqmp.driver import (
    Allocations,
    InplaceArgs,
    ScaleArgs,
    format_channel_vector,
    row_pitch,
)
from calrt_zynqmp.driver.formats import INT8_MAX, channel_alignment
from calrt_zynqmp.lowering.tensors import Image

RELU = InplaceArgs(relu_enable=True)


class Bounds(NamedTuple):
    """A range that holds zero. A Relu or a Clip may have been folded into it."""

    low: float
    high: float
    slack: float
    """A value this far outside would round to the last code anyway."""

    def within(self, other: "Bounds") -> "Bounds":
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Bounds(low, high, min(self.slack, other.slack))

    def from_above_only(self) -> "Bounds":
        return self._replace(low=-math.inf)


def saturate(scratch: Allocations, y: Image, bounds: Bounds) -> None:
    """Clip in place, on each side that the map's largest magnitude says it may exceed."""
    largest = float(y.scale[0]) * INT8_MAX - bounds.slack
    offset = 0.0
    if largest > -bounds.low:
        offset = bounds.low
        scale_all(scratch, y, y, 1, -offset, rectify=True)
    if largest > bounds.high:
        scale_all(scratch, y, y, -1, bounds.high - offset, rectify=True)
        scale_all(scratch, y, y, -1, bounds.high)
    elif offset:
        scale_all(scratch, y, y, 1, offset)


def scale_all(
    scratch: Allocations, x: Image, y: Image, factor: float, bias: float, *, rectify: bool = False
) -> None:
    """One scale command, with the same factor and bias for every channel."""
    x = x._replace(width=x.width * x.channels, channels=1)
    factors, biases = (scratch.upload(format_channel_vector(np.array([v]))) for v in (factor, bias))
    args = ScaleArgs(
        scale_address=factors,
        bias_address=biases,
        wc_alignment=row_pitch(x.width, 1),
        channel_alignment=channel_alignment(1),
        image=x.as_input(),
        output=y.as_output(),
    )
    with scratch.driver.inplace(RELU) if rectify else nullcontext():
        scratch.driver.scale(args)
