"""Layers: one node, or a few fused ones, and the commands that run them on one sample."""

from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Literal

import attrs
import numpy as np

from calrt_async.backend import Node
from calrt_zynqmp.driver import (
    Allocations,
    BypassArgs,
    ConcatArgs,
    DataType,
    Driver,
    EWAddArgs,
    ImageInputArgs,
    InplaceArgs,
    KernelArgs,
    LayoutType,
    NormalizeArgs,
    NormalizeParameterArgs,
    PoolingArgs,
    PoolingMode,
    Register,
    ResizeArgs,
    ScaleArgs,
    format_channel_vector,
    fp32_2_fp16,
    fp32_bits,
    row_pitch,
)
from calrt_zynqmp.driver.checks import MAX_POOLING_SIDE
from calrt_zynqmp.driver.formats import channel_alignment
from calrt_zynqmp.lowering.saturation import RELU, Bounds
from calrt_zynqmp.lowering.tensors import Image, without_row_padding

_LEAKY_RELU = InplaceArgs(leaky_relu_enable=True)


@attrs.frozen
class Window:
    """A kernel, and the padding before the image. The output's size implies that after it."""

    kernel: KernelArgs
    padding: tuple[int, int] | Literal["SAME_UPPER", "SAME_LOWER"]

    def pads(self, x: Image, y: Image) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return self.padding
        spare = self.padding == "SAME_LOWER"
        rows, columns = self.overhang(x, y)
        return (max(rows, 0) + spare) // 2, (max(columns, 0) + spare) // 2

    def overhang(self, x: Image, y: Image) -> tuple[int, int]:
        """How many more rows and columns the windows span than `x` has."""
        kernel = self.kernel
        return (
            (y.height - 1) * kernel.stride_h + kernel.height - x.height,
            (y.width - 1) * kernel.stride_w + kernel.width - x.width,
        )


@attrs.define(eq=False, kw_only=True)
class Layer:
    light: ClassVar[bool] = False
    """It does so little that it is not worth moving a tensor for."""
    elementwise: ClassVar[bool] = False
    """Its inputs are broadcast to the shape of its output."""
    rectifies: ClassVar[bool] = False
    """A following ReLU can be left to the in-place flags."""
    keeps_sign: ClassVar[bool] = False
    """It makes no negative value of inputs that have none."""

    inputs: tuple[str, ...]
    channels_last: bool | None = False
    """How it needs its tensors laid out; None if either way will do."""
    nodes: list[Node] = attrs.field(factory=list)
    negative_slope: float | None = None
    bounds: Bounds | None = None
    """What its result is clipped to, last of all."""

    @property
    def output(self) -> str:
        return self.nodes[-1].outputs[0]

    @property
    def is_linear(self) -> bool:
        return self.negative_slope is None and self.bounds is None

    def absorb(self, follower: "Layer") -> bool:
        """Take over the work of the layer that alone reads this one, if that is possible."""
        if type(follower) is Copy:
            both = self.bounds and follower.bounds and self.bounds.within(follower.bounds)
            self.bounds = both or self.bounds or follower.bounds
            return True
        if not (self.rectifies and self.is_linear and isinstance(follower, Rectifier)):
            return False
        self.negative_slope = follower.negative_slope
        return True

    def load(self, owner: Allocations) -> None:
        """Put the weights on the device."""

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        raise NotImplementedError

    def rectifying(self, driver: Driver) -> AbstractContextManager[None]:
        if self.negative_slope is None:
            return nullcontext()
        if self.negative_slope == 0:
            return driver.inplace(RELU)
        driver.write_register(Register.LEAKY_SLOPE, fp32_2_fp16(self.negative_slope))
        return driver.inplace(_LEAKY_RELU)


@attrs.define(eq=False, kw_only=True)
class AffineLayer(Layer):
    """A layer that ends in `scale * y + bias` for each channel, into which more can be folded."""

    rectifies = True

    scale: np.ndarray
    bias: np.ndarray

    def absorb(self, follower: Layer) -> bool:
        if not isinstance(follower, Scale):
            return super().absorb(follower)
        same_channels = (
            follower.channels_last == self.channels_last and follower.scale.size == self.scale.size
        )
        if not self.is_linear or not (follower.channels_last is None or same_channels):
            return False
        self.scale = self.scale * follower.scale
        self.bias = self.bias * follower.scale + follower.bias
        return True


@attrs.define(eq=False, kw_only=True)
class Scale(AffineLayer):
    """Batch norm or arithmetic with a constant. With either layout allowed, that is a scalar."""

    light = elementwise = True

    _addresses: tuple[int, ...] = ()

    def load(self, owner: Allocations) -> None:
        vectors = (self.scale, self.bias)
        self._addresses = tuple(owner.upload(format_channel_vector(v)) for v in vectors)

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        (x,) = inputs
        if self.channels_last is None:
            x = x._replace(width=x.width * x.channels, channels=1)
        args = ScaleArgs(
            scale_address=self._addresses[0],
            bias_address=self._addresses[1],
            wc_alignment=row_pitch(x.width, x.channels),
            channel_alignment=channel_alignment(x.channels),
            image=x.as_input(),
            output=y.as_output(),
        )
        with self.rectifying(scratch.driver):
            scratch.driver.scale(args)


@attrs.define(eq=False, kw_only=True)
class Copy(Layer):
    """A pass through the fabric, row padding and all: a quantizer that no layer has absorbed."""

    light = elementwise = rectifies = keeps_sign = True

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        (x,) = inputs
        pitch = row_pitch(x.width, x.channels)
        rows = ImageInputArgs(address=x.address, height=x.height, width=pitch, channels=1)
        with self.rectifying(scratch.driver):
            _copy(scratch.driver, rows, y)


@attrs.define(eq=False, kw_only=True)
class Rectifier(Copy):
    """A ReLU on its own: a copy with a flag set."""


@attrs.define(eq=False, kw_only=True)
class Sum(Layer):
    light = elementwise = rectifies = True

    second_weight: float

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        args = EWAddArgs(
            const1=fp32_2_fp16(self.second_weight),
            image0=inputs[0].as_input(),
            image1=inputs[1].as_input(),
            output=y.as_output(),
        )
        with self.rectifying(scratch.driver):
            scratch.driver.ewadd(args)


@attrs.define(eq=False, kw_only=True)
class Pool(Layer):
    keeps_sign = True

    mode: PoolingMode
    window: Window | None
    """None to pool the whole image."""

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        driver, (x,) = scratch.driver, inputs
        if self.window is None and max(x.height, x.width) > MAX_POOLING_SIDE:
            # Only a dynamic shape gets here; a fixed one this large is refused at load.
            pixels = driver.fetch_image(x.address, *x.shape).astype(np.float32)
            reduce = np.max if self.mode == PoolingMode.MAX else np.mean
            y.scale[:] = driver.store_image(y.address, reduce(pixels, axis=(0, 1), keepdims=True))
            return
        window = self.window or Window(KernelArgs(height=x.height, width=x.width), (0, 0))
        driver.pool(
            PoolingArgs(
                mode=self.mode,
                kernel_reciprocal=fp32_2_fp16(1 / (window.kernel.height * window.kernel.width)),
                kernel=window.kernel,
                image=x.as_input(*window.pads(x, y)),
                output=y.as_output(),
                out_height=y.height,
                out_width=y.width,
            )
        )


@attrs.define(eq=False, kw_only=True)
class Resize(Layer):
    keeps_sign = True

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        (x,) = inputs
        scratch.driver.resize(
            ResizeArgs(
                input_image_address=x.address,
                output_image_address=y.address,
                input_height=x.height,
                input_width=x.width,
                image_channel=x.channels,
                output_height=y.height,
                output_width=y.width,
                height_ratio=fp32_bits(x.height / y.height),
                width_ratio=fp32_bits(x.width / y.width),
                output_scale_address=y.scale,
            )
        )


@attrs.define(eq=False, kw_only=True)
class Normalize(Layer):
    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        driver, (x,) = scratch.driver, inputs
        dense = without_row_padding(scratch, x)
        driver.config_norm_param(
            NormalizeParameterArgs(channel=x.channels, height_width=x.height * x.width)
        )
        with driver.inplace(InplaceArgs(normalize_enable=True)):
            _copy(driver, dense.as_input(), y._replace(address=scratch.output(*x.shape).address))
        driver.normalize(
            NormalizeArgs(
                input_image_address=x.address,
                output_image_address=y.address,
                image_height=x.height,
                image_width=x.width,
                image_channel=x.channels,
                output_scale_address=y.scale,
            )
        )


@attrs.define(eq=False, kw_only=True)
class Concat(Layer):
    light = keeps_sign = True

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        scratch.driver.concat(concat_arguments(inputs, y))


@attrs.define(eq=False, kw_only=True)
class Flatten(Layer):
    """Each sample becomes one pixel, whose channels are its values in CHW order."""

    light = keeps_sign = True

    def run(self, scratch: Allocations, inputs: list[Image], y: Image) -> None:
        dense = without_row_padding(scratch, inputs[0])
        _copy(scratch.driver, dense.as_input(), y, LayoutType.CHW)


def concat_arguments(parts: list[Image], y: Image) -> ConcatArgs:
    return ConcatArgs(
        images_in=tuple(part.address for part in parts),
        scales_in=tuple(part.scale for part in parts),
        channel_num=tuple(part.channels for part in parts),
        image_out=y.address,
        scale_out=y.scale,
        height=y.height,
        width=y.width,
    )


def _copy(driver: Driver, x: ImageInputArgs, y: Image, layout: LayoutType = LayoutType.HWC) -> None:
    driver.bypass(
        BypassArgs(
            input_data_type=DataType.FP16,
            output_data_type=DataType.FP16,
            output_layout_type=layout,
            image=x,
            output=y.as_output(),
        )
    )
