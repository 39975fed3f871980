"""Putting float filters on the device, and filling in the structs that use them."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import attrs
import numpy as np

from calrt_zynqmp.driver import formats
from calrt_zynqmp.driver.args import (
    ConcatArgs,
    ConvArgs,
    DeconvArgs,
    ImageInputArgs,
    ImageOutputArgs,
    KernelArgs,
    SplitConvArgs,
)
from calrt_zynqmp.driver.checks import convolved_size, require_range, require_window
from calrt_zynqmp.driver.errors import CommandError
from calrt_zynqmp.driver.routines import Driver


class Allocations(AbstractContextManager):
    """Buffers that are freed together, by `close` or at the end of a `with` block."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._addresses: list[int] = []

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def nbytes(self) -> int:
        return sum(map(self.driver.memory_size, self._addresses))

    def close(self) -> None:
        while self._addresses:
            self.driver.free(self._addresses.pop())

    def malloc(self, size: int) -> int:
        self._addresses.append(self.driver.malloc(size))
        return self._addresses[-1]

    def upload(self, data: np.ndarray) -> int:
        """Allocate, write and flush an array's bytes."""
        address = self.malloc(data.nbytes)
        self.driver.write(address, data)
        self.driver.flush(address, data.nbytes)
        return address

    def output(self, height: int, width: int, channels: int) -> ImageOutputArgs:
        """Room for a feature map and its scale pair."""
        return ImageOutputArgs(address=self.malloc(formats.image_bytes(height, width, channels)))


class _Pass(NamedTuple):
    filter_num: int
    filter_address: int
    filter_scale: np.ndarray
    sb_address: int


class ConvWeights:
    """OIHW filters on the device, in as many passes as `filter_cap` demands.

    The convolution gives `scale * (filters . x) + bias`. The buffers belong to `owner`.
    """

    def __init__(
        self,
        owner: Allocations,
        filters: np.ndarray,
        *,
        scale: np.ndarray | float = 1.0,
        bias: np.ndarray | float = 0.0,
        groups: int = 1,
    ) -> None:
        _require_filters(filters, groups)
        self._count, _, self._height, self._width = filters.shape
        self._groups = groups
        filter_cap = owner.driver.device_info().filter_cap
        capacity = formats.filters_per_pass(filters[0].size, filter_cap)
        if capacity < (1 if groups == 1 else self._count // groups):
            raise CommandError(
                f"filter_cap {filter_cap} holds {capacity} filters of {filters[0].size} elements; "
                "split the convolution by group or by input channel"
            )
        scales, biases = (np.broadcast_to(values, self._count) for values in (scale, bias))
        step = capacity if groups == 1 else self._count
        self._passes = []
        for part in (slice(start, start + step) for start in range(0, self._count, step)):
            stored, pair, ratios = formats.format_filters(filters[part], groups=groups)
            table = formats.format_scale_bias(scales[part] * ratios, biases[part], groups=groups)
            self._passes.append(_Pass(len(ratios), owner.upload(stored), pair, owner.upload(table)))

    def arguments(
        self,
        scratch: Allocations,
        image: ImageInputArgs,
        output: ImageOutputArgs,
        *,
        stride_h: int = 1,
        stride_w: int = 1,
        relu_enabled: bool = False,
    ) -> SplitConvArgs:
        """The struct for `Driver.conv`. With several passes, their results lie in `scratch`."""
        kernel = KernelArgs(
            height=self._height, width=self._width, stride_h=stride_h, stride_w=stride_w
        )
        outputs, joined = [output], None
        if len(self._passes) > 1:
            require_window(kernel, image)
            height, width = convolved_size(kernel, image)
            outputs = [scratch.output(height, width, one.filter_num) for one in self._passes]
            joined = ConcatArgs(
                images_in=tuple(part.address for part in outputs),
                scales_in=tuple(part.scale_address for part in outputs),
                image_out=output.address,
                scale_out=output.scale_address,
                channel_num=tuple(one.filter_num for one in self._passes),
                height=height,
                width=width,
            )
        commands = tuple(
            ConvArgs(
                relu_enabled=relu_enabled,
                sb_address=one.sb_address,
                filter_address=one.filter_address,
                filter_scale_address=one.filter_scale,
                filter_num=one.filter_num,
                group_num=self._groups,
                kernel=kernel,
                image=image,
                output=part,
            )
            for one, part in zip(self._passes, outputs, strict=True)
        )
        return SplitConvArgs(conv_arg=commands, concat_arg=joined)


class DeconvWeights:
    """The filters of a transposed convolution, [input channels, filters per group, side, side].

    They become `stride` ordinary convolutions, each of which makes every `stride`-th row.
    """

    def __init__(
        self,
        owner: Allocations,
        filters: np.ndarray,
        *,
        stride: int,
        pad: int = 0,
        scale: np.ndarray | float = 1.0,
        bias: np.ndarray | float = 0.0,
        groups: int = 1,
    ) -> None:
        _require_filters(filters, groups)
        channels, per_group, side, other_side = filters.shape
        require_range(1, side, stride=stride)
        require_range(0, side - 1, pad=pad)
        if side != other_side or side % stride:
            raise CommandError(
                f"a {side}x{other_side} kernel must be square, and a multiple of stride {stride}"
            )
        self._groups, self._count = groups, groups * per_group
        self._side = taps = side // stride
        self._pad, remainder = divmod(side - pad - 1, stride)
        self._omit = stride - 1 - remainder

        def for_each_column(values: np.ndarray | float) -> np.ndarray:
            grouped = np.broadcast_to(values, self._count).reshape(groups, 1, per_group)
            return grouped.repeat(stride, axis=1).reshape(-1)

        rotated = filters[:, :, ::-1, ::-1].reshape(groups, -1, per_group, *(taps, stride) * 2)
        # To [row phase, group, column phase, filter, channel, row tap, column tap].
        phases = rotated[..., ::-1].transpose(4, 0, 6, 2, 1, 3, 5)
        self._phases = [
            ConvWeights(
                owner,
                phase.reshape(-1, channels // groups, taps, taps),
                scale=for_each_column(scale),
                bias=for_each_column(bias),
                groups=groups,
            )
            for phase in phases
        ]

    def arguments(
        self,
        scratch: Allocations,
        image: ImageInputArgs,
        output: ImageOutputArgs,
        *,
        relu_enabled: bool = False,
    ) -> DeconvArgs:
        """The struct for `Driver.deconv`. The sub-convolutions' results lie in `scratch`."""
        padded = attrs.evolve(image, pad_height=self._pad, pad_width=self._pad)
        height, width = convolved_size(KernelArgs(height=self._side, width=self._side), padded)
        channels = len(self._phases) * self._count
        return DeconvArgs(
            group_num=self._groups,
            filter_num=self._count,
            omit_size=self._omit,
            sub_output_height=height,
            sub_output_width=width,
            output=output,
            split_conv_args=tuple(
                phase.arguments(
                    scratch,
                    padded,
                    scratch.output(height, width, channels),
                    relu_enabled=relu_enabled,
                )
                for phase in self._phases
            ),
        )


def _require_filters(filters: np.ndarray, groups: int) -> None:
    if filters.ndim != 4 or not filters.size or not np.isfinite(filters).all():
        raise CommandError(f"filters must be finite, with four axes; these are {filters.shape}")
    if groups < 1 or len(filters) % groups:
        raise CommandError(f"{groups} groups do not divide filters of shape {filters.shape}")
