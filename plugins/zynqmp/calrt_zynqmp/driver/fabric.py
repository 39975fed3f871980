"""The programmable logic: its state, and the commands that it carries out.

Each command checks everything before it writes anything, and returns what it cost.
"""

import math

import numpy as np

from calrt_async.backend import Executor, Graph
from calrt_zynqmp.boards import Cost
from calrt_zynqmp.driver import datapaths, formats
from calrt_zynqmp.driver.args import (
    BypassArgs,
    ConvArgs,
    DataType,
    DWconvArgs,
    EWAddArgs,
    ImageInputArgs,
    ImageOutputArgs,
    InplaceArgs,
    LayoutType,
    NormalizeArgs,
    NormalizeParameterArgs,
    PoolingArgs,
    PoolingMode,
    PowerParameterArgs,
    ResizeArgs,
    ScaleArgs,
)
from calrt_zynqmp.driver.checks import (
    MAX_POOLING_SIDE,
    UINT16,
    UINT32,
    convolved_size,
    fit_windows,
    require_aligned,
    require_pair,
    require_range,
    require_window,
)
from calrt_zynqmp.driver.datapaths import FLOAT, HALF, Epilogue
from calrt_zynqmp.driver.errors import CommandError
from calrt_zynqmp.driver.formats import HALF_BYTES, align_to_x, fp16_2_fp32
from calrt_zynqmp.driver.kernels import Kernels
from calrt_zynqmp.driver.memory import SharedMemory

DEFAULT_LEAKY_SLOPE = formats.fp32_2_fp16(0.1)

_DTYPES: dict[DataType, np.dtype] = {DataType.FP16: HALF, DataType.FP32: FLOAT}
_REORDERINGS = {
    (LayoutType.CHW, LayoutType.HWC): (0, 2, 3, 1),
    (LayoutType.HWC, LayoutType.CHW): (0, 3, 1, 2),
}


class Fabric:
    def __init__(self, memory: SharedMemory, filter_cap: int) -> None:
        self.kernels = Kernels()
        self._memory = memory
        self._filter_cap = filter_cap
        self.reset()

    def reset(self) -> None:
        self.flags = InplaceArgs()
        self.power = PowerParameterArgs()
        self.norm: NormalizeParameterArgs | None = None
        self.leaky_slope = DEFAULT_LEAKY_SLOPE
        self._sums_of_squares: np.ndarray | None = None

    def conv(self, args: ConvArgs) -> Cost:
        image, kernel, count, groups = args.image, args.kernel, args.filter_num, args.group_num
        x = self._read_image(image)
        require_window(kernel, image)
        require_range(1, UINT32, filter_num=count, group_num=groups)
        if count % groups or image.channels % groups:
            raise CommandError(
                f"{groups} groups do not divide {image.channels} channels and {count} filters"
            )
        shape = (count, image.channels // groups, kernel.height, kernel.width)
        elements = math.prod(shape[1:])
        capacity = formats.filters_per_pass(elements, self._filter_cap)
        if count // groups > capacity:
            raise CommandError(
                f"filter_cap {self._filter_cap} holds {capacity} filters of {elements} elements "
                f"in one pass, not {count // groups}"
            )
        height, width = convolved_size(kernel, image)
        image_scale = require_pair("image.scale_address", image.scale_address)
        filter_scale = require_pair("filter_scale_address", args.filter_scale_address)
        stored = self._read(args.filter_address, formats.filter_bytes(count, elements, groups))
        table = self._read(args.sb_address, formats.scale_bias_bytes(count, groups))
        scale, bias = formats.parse_scale_bias(table, count, groups)

        pads = (image.pad_height, image.pad_width, image.pad_height, image.pad_width)
        epilogue = self._epilogue(args.relu_enabled)

        def build() -> Graph:
            filters = formats.parse_filters(stored, shape, groups).copy()
            return datapaths.convolution(filters, groups, kernel, pads, epilogue)

        key = ("conv", args.filter_address, shape, groups, kernel, pads, epilogue)
        compiled = self.kernels.cached(self._memory.derived(args.filter_address), key, build)
        multiplier = scale * (image_scale[0] * filter_scale[0])
        inputs = [x, image_scale[1:], multiplier[:, None, None], bias[:, None, None]]
        self._write_image(compiled, inputs, args.output, (height, width, count))
        return Cost(1, height * width * stored.size, stored.size // HALF_BYTES)

    def dwconv(self, args: DWconvArgs) -> Cost:
        image, kernel, channels = args.image, args.kernel, args.image.channels
        x = self._read_image(image)
        require_range(1, 1, sub_conv_num=args.sub_conv_num)
        rows, columns, pads = fit_windows(kernel, image, args.out_height, args.out_width)
        lanes = align_to_x(channels, formats.BIAS_NUM_ALIGNMENT)
        taps = kernel.height * kernel.width
        stored = self._read(args.filter_address, taps * lanes * HALF_BYTES).view(HALF)
        bias = self._read(args.bias_address, lanes * HALF_BYTES).view(HALF)[:channels]
        epilogue = self._epilogue(args.relu_enabled)

        def build() -> Graph:
            filters = stored.reshape(1, kernel.height, kernel.width, lanes)[..., :channels]
            filters = filters.transpose(3, 0, 1, 2).astype(FLOAT, order="C")
            return datapaths.depthwise(filters, kernel, pads, epilogue)

        key = ("dwconv", args.filter_address, channels, kernel, pads, epilogue)
        compiled = self.kernels.cached(self._memory.derived(args.filter_address), key, build)
        shape = (args.out_height, args.out_width, channels)
        inputs = [x[:, :rows, :columns], bias.astype(FLOAT)[:, None, None]]
        self._write_image(compiled, inputs, args.output, shape)
        return Cost(1, args.out_height * args.out_width * lanes * taps, x.size)

    def pool(self, args: PoolingArgs) -> Cost:
        image, kernel = args.image, args.kernel
        x = self._read_image(image)
        require_range(PoolingMode.MAX, PoolingMode.AVERAGE, mode=args.mode)
        require_range(0, UINT16, kernel_reciprocal=args.kernel_reciprocal)
        require_range(1, MAX_POOLING_SIDE, kernel_height=kernel.height, kernel_width=kernel.width)
        rows, columns, pads = fit_windows(kernel, image, args.out_height, args.out_width)
        inputs = [x[:, :rows, :columns]]
        datapath = datapaths.max_pool
        if args.mode == PoolingMode.AVERAGE:
            datapath = datapaths.average_pool
            factor = fp16_2_fp32(args.kernel_reciprocal) * kernel.height * kernel.width
            inputs.append(np.array([factor], FLOAT))
        compiled = self.kernels.plain(datapath, image.channels, kernel, pads, self._epilogue())
        shape = (args.out_height, args.out_width, image.channels)
        self._write_image(compiled, inputs, args.output, shape)
        return Cost(1, 0, x.size)

    def ewadd(self, args: EWAddArgs) -> Cost:
        first, second = self._read_image(args.image0), self._read_image(args.image1)
        if first.shape != second.shape:
            raise CommandError(
                f"the images must have one shape, not {first.shape[1:]} and {second.shape[1:]}"
            )
        require_range(0, UINT16, const0=args.const0, const1=args.const1)
        weights = fp16_2_fp32(args.const0), fp16_2_fp32(args.const1)
        epilogue = self._epilogue(args.relu_enabled)
        compiled = self.kernels.plain(datapaths.weighted_sum, *weights, epilogue)
        self._write_image(compiled, [first, second], args.output, first.shape[1:])
        return Cost(1, 0, first.size)

    def scale(self, args: ScaleArgs) -> Cost:
        image = args.image
        x = self._read_image(image)
        pitch = formats.row_pitch(image.width, image.channels)
        period = formats.channel_alignment(image.channels)
        if (args.wc_alignment, args.channel_alignment) != (pitch, period):
            raise CommandError(
                f"wc_alignment and channel_alignment must be {pitch} and {period}, "
                f"not {args.wc_alignment} and {args.channel_alignment}"
            )
        # The fabric walks along each row, and starts the vectors again whenever they run out.
        row = image.width * image.channels
        laps = -(-row // period)
        vectors = [
            np.tile(self._read(address, period * HALF_BYTES).view(HALF).astype(FLOAT), laps)[:row]
            for address in (args.scale_address, args.bias_address)
        ]
        compiled = self.kernels.plain(datapaths.multiply_add, self._epilogue())
        rows = (image.height, 1, row)
        self._write_image(compiled, [x.reshape(1, *rows), *vectors], args.output, rows)
        return Cost(1, 0, x.size)

    def resize(self, args: ResizeArgs) -> Cost:
        x = self._read_map(
            args.input_image_address, args.input_height, args.input_width, args.image_channel
        )
        require_range(1, UINT32, output_height=args.output_height, output_width=args.output_width)
        shape = (args.output_height, args.output_width, args.image_channel)
        self._read(args.output_image_address, formats.image_bytes(*shape))  # bounds its size
        rows = _nearest(args.output_height, args.height_ratio, args.input_height)
        columns = _nearest(args.output_width, args.width_ratio, args.input_width)
        compiled = self.kernels.plain(datapaths.convert, HALF, HALF, None, self._epilogue())
        output = ImageOutputArgs(
            address=args.output_image_address, scale_address=args.output_scale_address
        )
        self._write_image(compiled, [x.take(columns, axis=2).take(rows, axis=1)], output, shape)
        return Cost(1, 0, max(x.size, math.prod(shape)))

    def bypass(self, args: BypassArgs) -> Cost:
        image = args.image
        require_range(
            0,
            1,
            input_data_type=args.input_data_type,
            output_data_type=args.output_data_type,
            input_layout_type=args.input_layout_type,
            output_layout_type=args.output_layout_type,
        )
        require_range(1, UINT32, height=image.height, width=image.width, channels=image.channels)
        source, target = _DTYPES[args.input_data_type], _DTYPES[args.output_data_type]
        shapes = {
            LayoutType.HWC: (1, image.height, image.width, image.channels),
            LayoutType.CHW: (1, image.channels, image.height, image.width),
        }
        size = image.height * image.width * image.channels
        x = self._read(image.address, size * source.itemsize).view(source)
        if self.flags.normalize_enable:
            self._gather_squares(x, args)
        order = _REORDERINGS.get((args.input_layout_type, args.output_layout_type))
        compiled = self.kernels.plain(datapaths.convert, source, target, order, self._epilogue())
        y = self._claim(args.output, size * target.itemsize).view(target)
        inputs = [x.reshape(shapes[args.input_layout_type])]
        self._finish(compiled, inputs, args.output, y.reshape(shapes[args.output_layout_type]))
        return Cost(1, 0, size * max(source.itemsize, target.itemsize) // HALF_BYTES)

    def normalize(self, args: NormalizeArgs) -> Cost:
        height, width = args.image_height, args.image_width
        x = self._read_map(args.input_image_address, height, width, args.image_channel)
        sums = self._sums_of_squares
        if sums is None or sums.size != height * width:
            raise CommandError(
                f"no sums of squares are held for {height * width} pixels: first bypass the image "
                "with normalize_enable set"
            )
        compiled = self.kernels.plain(datapaths.normalize, self._epilogue())
        output = ImageOutputArgs(
            address=args.output_image_address, scale_address=args.output_scale_address
        )
        self._write_image(compiled, [sums.reshape(1, height, width, 1), x], output, x.shape[1:])
        return Cost(1, 0, x.size)

    def _gather_squares(self, x: np.ndarray, args: BypassArgs) -> None:
        norm = self.norm
        if norm is None or norm.channel * norm.height_width != x.size:
            raise CommandError(f"config_norm_param does not describe these {x.size} elements")
        if (args.input_data_type, args.input_layout_type) != (DataType.FP16, LayoutType.HWC):
            raise CommandError("normalize_enable needs an fp16 HWC input")
        sums = np.empty((1, 1, norm.height_width, 1), FLOAT)
        pixels = x.reshape(1, 1, norm.height_width, norm.channel)
        self.kernels.run(self.kernels.plain(datapaths.sum_of_squares), [pixels], sums)
        self._sums_of_squares = sums

    def _epilogue(self, relu_enabled: bool = False) -> Epilogue:
        power = slope = None
        if self.flags.power_enable:
            given = self.power
            power = fp16_2_fp32(given.shift), fp16_2_fp32(given.scale), fp16_2_fp32(given.power)
        if relu_enabled or self.flags.relu_enable:
            slope = 0.0
        elif self.flags.leaky_relu_enable:
            slope = fp16_2_fp32(self.leaky_slope)
        return Epilogue(power, slope)

    def _read(self, address: int, size: int) -> np.ndarray:
        require_aligned(address)
        return self._memory.fabric_read(address, size)

    def _read_image(self, image: ImageInputArgs) -> np.ndarray:
        return self._read_map(image.address, image.height, image.width, image.channels)

    def _read_map(self, address: int, height: int, width: int, channels: int) -> np.ndarray:
        require_range(1, UINT32, height=height, width=width, channels=channels)
        raw = self._read(address, formats.image_bytes(height, width, channels))
        return formats.image_view(raw, height, width, channels)[None]

    def _claim(self, output: ImageOutputArgs, size: int) -> np.ndarray:
        require_aligned(output.address)
        require_pair("output.scale_address", output.scale_address)
        return self._memory.fabric_write(output.address, size)

    def _write_image(
        self,
        compiled: Executor,
        inputs: list[np.ndarray],
        output: ImageOutputArgs,
        shape: tuple[int, ...],
    ) -> None:
        raw = self._claim(output, formats.image_bytes(*shape))
        self._finish(compiled, inputs, output, formats.image_view(raw, *shape)[None])

    def _finish(
        self, compiled: Executor, inputs: list[np.ndarray], output: ImageOutputArgs, y: np.ndarray
    ) -> None:
        result = self.kernels.run(compiled, inputs, y)
        output.scale_address[:] = formats.scale_pair(formats.largest_magnitude(result))


def _nearest(count: int, ratio_bits: int, extent: int) -> np.ndarray:
    """For each output pixel along one axis, the input pixel under its centre."""
    require_range(0, UINT32, ratio=ratio_bits)
    ratio = float(np.uint32(ratio_bits).view(np.float32))
    if not 1 / UINT32 <= ratio <= extent:
        raise CommandError(
            f"a ratio must be the fp32 bits of input size / output size; {ratio_bits:#x} is {ratio}"
        )
    return np.minimum(((np.arange(count) + 0.5) * ratio).astype(np.intp), extent - 1)
