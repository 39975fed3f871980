"""An open device, with the routines in which the CPU takes part."""

from collections.abc import Sequence

import numpy as np

from calrt_async.backend import parse_settings
from calrt_zynqmp.driver import formats
from calrt_zynqmp.driver.args import (
    ConcatArgs,
    DeconvArgs,
    GroupConvArgs,
    ImageOutputArgs,
    SplitArgs,
    SplitConvArgs,
)
from calrt_zynqmp.driver.checks import UINT32, require_pair, require_range
from calrt_zynqmp.driver.errors import CommandError
from calrt_zynqmp.driver.ioctls import IoctlDevice
from calrt_zynqmp.settings import BoardSettings


def open_device(*, board: str = "zu5", filter_cap: int = 2048, memory_mb: int = 1024) -> "Driver":
    """Open a simulated board of its own. Close it, or use it in a `with` block."""
    given = {"board": board, "filter_cap": filter_cap, "memory_mb": memory_mb}
    return Driver("zynqmp", parse_settings(BoardSettings, given, backend="zynqmp"))


class Driver(IoctlDevice):
    """An open device. Any thread may call it; calls block, and run one at a time."""

    def conv(self, args: SplitConvArgs) -> None:
        if not args.conv_arg or (len(args.conv_arg) > 1 and args.concat_arg is None):
            raise CommandError("a split convolution needs one pass, or several and a concat_arg")
        with self._lock:
            for one_pass in args.conv_arg:
                self.conv_basic(one_pass)
            if args.concat_arg is not None:
                self.concat(args.concat_arg)

    def group_conv(self, args: GroupConvArgs) -> None:
        with self._lock:
            for group in args.conv_args:
                self.conv(group)
            self.concat(args.concat_arg)

    def deconv(self, args: DeconvArgs) -> None:
        """Run the sub-convolutions, then weave their pixels together and crop with the CPU."""
        stride, groups, count = len(args.split_conv_args), args.group_num, args.filter_num
        height, width, omit = args.sub_output_height, args.sub_output_width, args.omit_size
        require_range(1, UINT32, sub_conv_num=stride, group_num=groups, filter_num=count)
        require_range(0, (min(height, width) * stride - 1) // 2, omit_size=omit)
        if count % groups:
            raise CommandError(f"{groups} groups do not divide {count} filters")
        pair = require_pair("output.scale_address", args.output.scale_address)
        with self._lock:
            phases, pairs = [], []
            for phase in args.split_conv_args:
                self.conv(phase)
                result = _result_of(phase)
                pixels = self.fetch_image(result.address, height, width, stride * count)
                phases.append(pixels.reshape(height, width, groups, stride, -1).swapaxes(2, 3))
                pairs.append(result.scale_address)
            woven = np.stack(phases[::-1], axis=1).reshape(height * stride, width * stride, count)
            cropped = woven[omit : height * stride - omit, omit : width * stride - omit]
            self._store(args.output.address, [cropped])
            pair[:] = formats.widest(pairs)

    def concat(self, args: ConcatArgs) -> None:
        """Join feature maps by channel, with the CPU. It flushes and invalidates for itself."""
        _require_lists(args.images_in, args.scales_in, args.channel_num)
        require_pair("scale_out", args.scale_out)
        with self._lock:
            pieces = [
                self._load(address, args.height, args.width, channels)
                for address, channels in zip(args.images_in, args.channel_num, strict=True)
            ]
            self._store(args.image_out, pieces)
            args.scale_out[:] = formats.widest(args.scales_in)

    def split(self, args: SplitArgs) -> None:
        """Part a feature map by channel, with the CPU. Each part takes the whole's scale pair."""
        _require_lists(args.images_out, args.scales_out, args.out_channel_nums)
        require_pair("scale_in", args.scale_in)
        bounds = np.cumsum(args.out_channel_nums)
        with self._lock:
            whole = self.fetch_image(args.image_in, args.height, args.width, int(bounds[-1]))
            pieces = np.split(whole, bounds[:-1], axis=2)
            for address, pair, piece in zip(args.images_out, args.scales_out, pieces, strict=True):
                self._store(address, [piece])
                pair[:] = args.scale_in

    def fetch_image(self, address: int, height: int, width: int, channels: int) -> np.ndarray:
        """Invalidate a feature map, and return its HWC halves without the row padding."""
        with self._lock:
            return self._load(address, height, width, channels).copy()

    def store_image(self, address: int, image: np.ndarray) -> np.ndarray:
        """Write an HWC image as fp16 with padded rows, flush it, and return its scale pair."""
        require_range(3, 3, rank=image.ndim)
        halves = image if image.dtype == np.float16 else formats.to_halves(image)
        with self._lock:
            self._store(address, [halves])
        return formats.scale_pair(formats.largest_magnitude(halves))

    def _load(self, address: int, height: int, width: int, channels: int) -> np.ndarray:
        require_range(1, UINT32, height=height, width=width, channels=channels)
        size = formats.image_bytes(height, width, channels)
        self.invalidate(address, size)
        return formats.image_view(self._memory.cpu_read(address, size), height, width, channels)

    def _store(self, address: int, pieces: Sequence[np.ndarray]) -> None:
        """Write images side by side, as the channels of one feature map."""
        height, width = pieces[0].shape[:2]
        channels = sum(piece.shape[2] for piece in pieces)
        require_range(1, UINT32, height=height, width=width, channels=channels)
        size = formats.image_bytes(height, width, channels)
        self.invalidate(address, size)
        raw = self._memory.cpu_write(address, size)
        np.concatenate(pieces, axis=2, out=formats.image_view(raw, height, width, channels))
        raw.reshape(height, -1)[:, width * channels * formats.HALF_BYTES :] = 0
        self.flush(address, size)


def _result_of(args: SplitConvArgs) -> ImageOutputArgs:
    joined = args.concat_arg
    if joined is None:
        return args.conv_arg[0].output
    return ImageOutputArgs(address=joined.image_out, scale_address=joined.scale_out)


def _require_lists(
    addresses: Sequence[int], pairs: Sequence[np.ndarray], channels: Sequence[int]
) -> None:
    if not len(addresses) == len(pairs) == len(channels) > 0:
        raise CommandError("there must be an address, a scale pair and a channel count per image")
    for pair, count in zip(pairs, channels, strict=True):
        require_pair("each image's scale", pair)
        require_range(1, UINT32, channels=count)
