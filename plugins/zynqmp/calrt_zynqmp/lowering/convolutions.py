"""The layers that have filters."""

import attrs
import numpy as np

from calrt_zynqmp.driver import (
    Allocations,
    ConvWeights,
    DeconvWeights,
    DWconvArgs,
    EWAddArgs,
    GroupConvArgs,
    SplitArgs,
    SplitConvArgs,
    format_depthwise,
)
from calrt_zynqmp.driver.formats import INT8_MAX, quantize_filters, scale_pair
from calrt_zynqmp.lowering.encodings import Encoding
from calrt_zynqmp.lowering.layers import AffineLayer, Window, concat_arguments
from calrt_zynqmp.lowering.saturation import scale_all
from calrt_zynqmp.lowering.tensors import Image, new_image

_CODE_TOLERANCE = 1e-3  # far more than float32 loses in multiplying by a step and dividing again


@attrs.define(eq=False, kw_only=True)
class Convolution(AffineLayer):
    """An int8 convolution whose every group fits the weight banks, in one pass or several."""

    filters: np.ndarray
    window: Window
    groups: int = 1
    filter_steps: np.ndarray | None = None
    """The scales with which the model stores the filters as codes, if it does."""
    _weights: list[ConvWeights] = attrs.field(factory=list)
    _input_pair: np.ndarray | None = None
    _input_offset: float = 0.0

    def keep_filter_codes(self) -> None:
        """Spare the filters a second rounding, if each is int8 times one step."""
        if self.filter_steps is None or self.filter_steps.size not in (1, len(self.filters)):
            return
        with np.errstate(all="ignore"):
            ratios = self.filters / self.filter_steps.reshape(-1, 1, 1, 1)
            codes = np.rint(ratios).astype(np.int8)
        if np.abs(ratios - codes).max() < _CODE_TOLERANCE:
            self.filters, self.scale = codes, self.scale * self.filter_steps.reshape(-1)

    def round_input_as(self, encoding: Encoding) -> None:
        """Have the fabric round the input to the model's own codes, less the middle one.

        Its int8 has no zero point. So the input is shifted first, and the bias makes up for that.
        """
        step, shift = encoding.scale, np.iinfo(encoding.dtype).min + 128 - int(encoding.zero)
        if shift:
            self._input_offset = float(np.float16(shift * step))
            step = self._input_offset / shift
            codes, peaks = quantize_filters(self.filters)
            sums = codes.sum(axis=1) * peaks / INT8_MAX
            self.bias = self.bias + self.scale * sums * self._input_offset
        self._input_pair = scale_pair(step * INT8_MAX)

    def load(self, owner: Allocations) -> None:
        self._weights = [
            ConvWeights(owner, self.filters, scale=self.scale, bias=self.bias, groups=self.groups)
        ]

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        args = self._arguments(scratch, self._weights[0], inputs[0], y)
        with self.rectifying(scratch.driver):
            scratch.driver.conv(args)

    def _arguments(
        self, scratch: Allocations, weights: ConvWeights, x: Image, y: Image
    ) -> SplitConvArgs:
        kernel = self.window.kernel
        top, left = self.window.pads(x, y)
        rows, columns = self.window.overhang(x, y)
        # The fabric pads both sides alike, and with what is no longer zero after a shift.
        fits = 0 <= 2 * top - rows < kernel.stride_h and 0 <= 2 * left - columns < kernel.stride_w
        if not fits or (self._input_offset and (top or left)):
            widths = ((top, max(rows - top, 0)), (left, max(columns - left, 0)), (0, 0))
            pixels = np.pad(scratch.driver.fetch_image(x.address, *x.shape), widths)
            x, top, left = new_image(scratch, *pixels.shape)._replace(scale=x.scale), 0, 0
            scratch.driver.store_image(x.address, pixels)
        if self._input_offset:
            plain, x = x, new_image(scratch, *x.shape)
            scale_all(scratch, plain, x, 1, -self._input_offset)
        if self._input_pair is not None:
            x = x._replace(scale=self._input_pair)
        image = x.as_input(top, left)
        return weights.arguments(
            scratch, image, y.as_output(), stride_h=kernel.stride_h, stride_w=kernel.stride_w
        )


@attrs.define(eq=False, kw_only=True)
class ConvolutionByGroup(Convolution):
    """Groups that each need several passes, and so run one by one."""

    def load(self, owner: Allocations) -> None:
        pieces = (np.split(whole, self.groups) for whole in (self.filters, self.scale, self.bias))
        self._weights = [
            ConvWeights(owner, filters, scale=scale, bias=bias)
            for filters, scale, bias in zip(*pieces, strict=True)
        ]

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        slices = _split(scratch, inputs[0], [self.filters.shape[1]] * self.groups)
        results = [new_image(scratch, y.height, y.width, y.channels // self.groups) for _ in slices]
        groups = tuple(
            self._arguments(scratch, *group)
            for group in zip(self._weights, slices, results, strict=True)
        )
        with self.rectifying(scratch.driver):
            scratch.driver.group_conv(
                GroupConvArgs(conv_args=groups, concat_arg=concat_arguments(results, y))
            )


@attrs.define(eq=False, kw_only=True)
class ConvolutionByChannel(Convolution):
    """Filters too deep for one command: each part of the channels gives a partial sum."""

    parts: int

    def load(self, owner: Allocations) -> None:
        self._weights = [
            ConvWeights(owner, filters, scale=self.scale, bias=self.bias if index == 0 else 0.0)
            for index, filters in enumerate(self._split_filters())
        ]

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        driver = scratch.driver
        slices = _split(scratch, inputs[0], [part.shape[1] for part in self._split_filters()])
        partial = new_image(scratch, *y.shape)
        add = EWAddArgs(image0=y.as_input(), image1=partial.as_input(), output=y.as_output())
        driver.conv(self._arguments(scratch, self._weights[0], slices[0], y))
        for weights, x in zip(self._weights[1:-1], slices[1:-1], strict=True):
            driver.conv(self._arguments(scratch, weights, x, partial))
            driver.ewadd(add)
        driver.conv(self._arguments(scratch, self._weights[-1], slices[-1], partial))
        with self.rectifying(driver):  # only the complete sum may be rectified
            driver.ewadd(add)

    def _split_filters(self) -> list[np.ndarray]:
        return np.array_split(self.filters, self.parts, axis=1)


@attrs.define(eq=False, kw_only=True)
class Depthwise(AffineLayer):
    filters: np.ndarray
    window: Window
    _filter_address: int = 0
    _bias_address: int = 0

    def load(self, owner: Allocations) -> None:
        scaled = self.filters[:, 0] * self.scale[:, None, None]
        self._filter_address = owner.upload(format_depthwise(scaled))
        self._bias_address = owner.upload(format_depthwise(self.bias))

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        (x,) = inputs
        args = DWconvArgs(
            filter_address=self._filter_address,
            bias_address=self._bias_address,
            kernel=self.window.kernel,
            image=x.as_input(*self.window.pads(x, y)),
            output=y.as_output(),
            out_height=y.height,
            out_width=y.width,
        )
        with self.rectifying(scratch.driver):
            scratch.driver.dwconv(args)


@attrs.define(eq=False, kw_only=True)
class Deconvolution(AffineLayer):
    filters: np.ndarray
    stride: int
    pad: int
    groups: int
    _weights: DeconvWeights = attrs.field(init=False)

    def load(self, owner: Allocations) -> None:
        self._weights = DeconvWeights(
            owner,
            self.filters,
            stride=self.stride,
            pad=self.pad,
            scale=self.scale,
            bias=self.bias,
            groups=self.groups,
        )

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        args = self._weights.arguments(scratch, inputs[0].as_input(), y.as_output())
        with self.rectifying(scratch.driver):
            scratch.driver.deconv(args)


def _split(scratch: Allocations, x: Image, channels: list[int]) -> list[Image]:
    slices = [new_image(scratch, x.height, x.width, count) for count in channels]
    scratch.driver.split(
        SplitArgs(
            image_in=x.address,
            scale_in=x.scale,
            images_out=tuple(part.address for part in slices),
            scales_out=tuple(part.scale for part in slices),
            out_channel_nums=tuple(channels),
            height=x.height,
            width=x.width,
        )
    )
    return slices
