"""Making images: from encoded files, and from columns of patches."""

import io
import math

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    integers,
    require_at_least,
    require_choice,
    require_dtype,
    require_rank,
)
from calrt_async.ops.extras import import_extra
from calrt_async.ops.window import Window, Windowed

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@operator("ImageDecoder", since=20)
@attrs.frozen(kw_only=True)
class ImageDecoder(Operator):
    """As ONNX specifies, what cannot be decoded gives an empty image."""

    dynamic = True

    pixel_format: str = "RGB"

    def __attrs_post_init__(self) -> None:
        require_choice("pixel_format", self.pixel_format, ("RGB", "BGR", "Grayscale"))
        import_extra("PIL.Image")

    def compute(self, encoded: np.ndarray) -> np.ndarray:
        pillow = import_extra("PIL.Image")
        mode, channels = ("L", 1) if self.pixel_format == "Grayscale" else ("RGB", 3)
        try:
            with pillow.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
                check_size((image.height, image.width, channels))
                pixels = np.atleast_3d(np.array(image.convert(mode)))
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError):
            return np.empty((0, 0, channels), np.uint8)
        return pixels[..., ::-1] if self.pixel_format == "BGR" else pixels


@operator("Col2Im", since=18)
@attrs.frozen(kw_only=True)
class Col2Im(Windowed):
    """Add patches back into the image from which a convolution would have read them."""

    static_inputs = (1, 2)

    def infer_types(
        self, columns: TensorType, image_shape: TensorType, block_shape: TensorType
    ) -> tuple[TensorType, ...]:
        require_dtype(columns, dtypes.NUMBERS)
        require_rank(columns, 3, 3)
        image = integers(image_shape.value)
        window = self._window(image, integers(block_shape.value))
        channels, excess = divmod(columns.shape[1], math.prod(window.kernel))
        if excess or columns.shape[2] != math.prod(window.output):
            raise ModelError(
                f"columns of shape {list(columns.shape)} are not {list(window.output)} blocks "
                f"of {list(window.kernel)}"
            )
        check_size((columns.shape[0], channels, *_padded(image, window)), columns.dtype.itemsize)
        return (TensorType(columns.dtype, (columns.shape[0], channels, *image)),)

    def compute(
        self, columns: np.ndarray, image_shape: np.ndarray, block_shape: np.ndarray
    ) -> np.ndarray:
        image = integers(image_shape)
        window = self._window(image, integers(block_shape))
        leading = (len(columns), columns.shape[1] // math.prod(window.kernel))
        blocks = dtypes.widen(columns).reshape(*leading, *window.kernel, *window.output)
        canvas = np.zeros((*leading, *_padded(image, window)), blocks.dtype)
        for tap in np.ndindex(*window.kernel):
            geometry = zip(tap, window.dilations, window.strides, window.output, strict=True)
            places = [slice(k * gap, k * gap + n * step, step) for k, gap, step, n in geometry]
            canvas[:, :, *places] += blocks[:, :, *tap]
        crop = [slice(pad, pad + size) for pad, size in zip(window.pads_begin, image, strict=True)]
        return canvas[:, :, *crop].astype(columns.dtype, copy=False)

    def _window(self, image: list[int], block: list[int]) -> Window:
        require_at_least("image_shape and block_shape", image + block, 1)
        return self.slide((1, 1, *image), tuple(block))


def _padded(image: list[int], window: Window) -> list[int]:
    return [sum(parts) for parts in zip(window.pads_begin, image, window.pads_end, strict=True)]
