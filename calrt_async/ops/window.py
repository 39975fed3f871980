"""The geometry of a window that slides over the spatial axes of a tensor."""

from collections.abc import Iterator
from itertools import product
from typing import Any, ClassVar, NamedTuple

import attrs

from calrt_async.core.limits import check_size
from calrt_async.core.tensors import Shape
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import require_at_least, require_choice

Index = tuple[Any, ...]


class Window(NamedTuple):
    """Along each spatial axis, tap `k` of output `o` reads `o * stride + k * dilation - begin`.

    The last window of a pool may hang over `pads_end`; such taps count for nothing. In a
    transposed convolution input and output swap roles, and a negative `pads_end` stands for
    outputs that no tap reaches.
    """

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads_begin: Shape
    pads_end: Shape
    output: Shape

    def taps(self, places: Shape, extents: Shape) -> Iterator[tuple[Index, Index, Index]]:
        """Slide to `places` positions over an image of `extents`, skipping the padding.

        For each tap this gives three indices into trailing axes: of its weight, of the positions
        at which it falls inside the image, and of the pixels that it falls on.
        """
        axes = [self._axis_taps(axis, places[axis], extents[axis]) for axis in range(len(places))]
        for combination in product(*axes):
            weight, positions, pixels = zip(*combination, strict=True)
            yield (..., *weight), (..., *positions), (..., *pixels)

    def _axis_taps(self, axis: int, places: int, extent: int) -> Iterator[tuple[int, slice, slice]]:
        stride = self.strides[axis]
        for tap in range(self.kernel[axis]):
            offset = tap * self.dilations[axis] - self.pads_begin[axis]
            first = max(-(offset // stride), 0)
            last = min((extent - 1 - offset) // stride, places - 1)
            if first <= last:
                pixels = slice(first * stride + offset, last * stride + offset + 1, stride)
                yield tap, slice(first, last + 1), pixels


@attrs.frozen(kw_only=True)
class Windowed(Operator):
    """The attributes that convolutions and pools share. An empty list means the default."""

    first_window_may_overhang: ClassVar[bool] = False
    kernel_shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    auto_pad: str = "NOTSET"

    def __attrs_post_init__(self) -> None:
        modes = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        require_choice("auto_pad", self.auto_pad or "NOTSET", modes)
        require_at_least("kernel_shape", self.kernel_shape, 1)
        require_at_least("strides", self.strides, 1)
        require_at_least("dilations", self.dilations, 1)
        require_at_least("pads", self.pads, 0)
        if any(self.pads) and self.auto_pad == "VALID":
            raise ModelError(f"auto_pad VALID contradicts pads {list(self.pads)}")
        # Kernels multiply these by sizes, which must not overflow.
        if max((0, *self.kernel_shape, *self.strides, *self.dilations, *self.pads)) >= 2**31:
            raise ModelError("kernel_shape, strides, dilations and pads must be less than 2**31")

    def spelled_out(self, kernel: Shape, rank: int) -> tuple[Shape, Shape, Shape]:
        """The strides, dilations and pads for `rank` spatial axes."""
        strides, dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        pads = self.pads or (0,) * (2 * rank)
        if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
            raise ModelError(
                f"kernel {list(kernel)}, strides {list(strides)}, dilations {list(dilations)} and "
                f"pads {list(pads)} do not all fit {rank} spatial axes"
            )
        return strides, dilations, pads

    def slide(self, shape: Shape, kernel: Shape, ceil_mode: bool = False) -> Window:
        """Place `kernel` over a tensor of `shape`, whose first axes are batch and channels."""
        rank = len(shape) - 2
        strides, dilations, pads = self.spelled_out(kernel, rank)
        begins, ends, output, padded = list(pads[:rank]), list(pads[rank:]), [], []
        for axis, extent in enumerate(shape[2:]):
            stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
            # Some converters write `pads` beside `auto_pad`, which then decides.
            if self.auto_pad.startswith("SAME"):
                total = max((-(-extent // stride) - 1) * stride + span - extent, 0)
                begins[axis] = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
                ends[axis] = total - begins[axis]
            padded.append(extent + begins[axis] + ends[axis])
            places, rest = divmod(padded[axis] - span + stride, stride)
            # Rounding up adds a window only if that starts before the padding at the end.
            if ceil_mode or (places == 0 and self.first_window_may_overhang):
                places += -(-rest // stride)
                places -= (places - 1) * stride >= extent + begins[axis]
            if places < 1 and extent:
                raise ModelError(
                    f"a window of {span} does not fit in axis {axis + 2} of shape {list(shape)}"
                )
            output.append(max(places, 0))
        check_size((*shape[:2], *padded))
        return Window(kernel, strides, dilations, tuple(begins), tuple(ends), tuple(output))
