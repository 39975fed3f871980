"""Operators that only rewrites create. Most have no `compute`: they always run as kernels."""

from typing import Any, Literal

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOAT32, INDICES, INT64
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.formula import Formula, Role
from calrt_async.kernels.weight_formats import FLOATS, WeightFormat
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import (
    broadcast,
    require_dtype,
    require_same_dtype,
    require_scalar,
    require_shape,
    sole_integer,
)
from calrt_async.ops.conv import Convolution, ConvTranspose
from calrt_async.ops.detection import require_boxes
from calrt_async.ops.matmul import product_shape
from calrt_async.ops.pooling import AveragePool
from calrt_async.ops.recurrent import Recurrent

UINT8, INT8, INT32 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32)


class KernelOnly(Operator):
    __slots__ = ()


@attrs.frozen
class Affine(KernelOnly):
    """`x * scale + shift` inside one of the model's operators, which may therefore round once."""

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(FLOAT32, broadcast(*[x.shape for x in inputs])),)


@attrs.frozen
class Quotient(Affine):
    """`x * (high + low)`, where the two are the leading and further digits of a reciprocal."""


@attrs.frozen
class Centre(KernelOnly):
    """Quantized codes less their zero point, as floats."""

    def infer_types(self, x: TensorType, zero: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(FLOAT32, broadcast(x.shape, zero.shape)),)


@attrs.frozen
class Total(Centre):
    """The sum of two int32, as a float."""


@attrs.frozen
class Encode(KernelOnly):
    """Round, add a zero point and saturate."""

    dtype: np.dtype

    def infer_types(self, x: TensorType, zero: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.dtype, broadcast(x.shape, zero.shape)),)


@attrs.frozen
class Snap(Encode):
    """`Encode`, then `Centre` with the same zero point."""

    def infer_types(self, x: TensorType, zero: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(FLOAT32, broadcast(x.shape, zero.shape)),)


@attrs.frozen
class Whole(KernelOnly):
    """Floats that are known to be whole and in range, as integers."""

    dtype: np.dtype

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.dtype, x.shape),)


@attrs.frozen(kw_only=True)
class PackedProduct(KernelOnly):
    """Inputs: x and the packed weights; with bytes, also the last three fields of `GemmRecord`."""

    weight_shape: Shape
    format: WeightFormat = FLOATS

    def check(self, x: TensorType, _weights: TensorType, *zeros: TensorType | None) -> None:
        require_dtype(x, (self.operand,))
        if zeros and zeros[0] is not None:
            require_dtype(zeros[0], (self.operand,))
            require_shape(zeros[0], (1,) * zeros[0].rank, "the zero point")

    @property
    def column_axis(self) -> int:
        """Of the result, from the back."""
        raise NotImplementedError

    @property
    def operand(self) -> np.dtype:
        return self.format.operand

    @property
    def result(self) -> np.dtype:
        return self.format.sums


@attrs.frozen(kw_only=True)
class PackedMatMul(PackedProduct):
    @property
    def column_axis(self) -> int:
        return -1

    def infer_types(self, x: TensorType, *_: Any) -> tuple[TensorType, ...]:
        return (TensorType(self.result, product_shape(x.shape, self.weight_shape)),)


@attrs.frozen(kw_only=True)
class PackedGather(KernelOnly):
    """Columns of a `PackedMatMul`'s weights, each as a row. Inputs: the indices and the weights."""

    weight_shape: Shape
    format: WeightFormat
    is_strict: bool
    """Whether an index out of range is an error. Otherwise it gives zeros."""

    def check(self, indices: TensorType, _weights: TensorType) -> None:
        require_dtype(indices, INDICES)

    def infer_types(self, indices: TensorType, _weights: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(FLOAT32, (*indices.shape, self.weight_shape[0])),)


@attrs.frozen(kw_only=True)
class PackedConv(PackedProduct):
    conv: Convolution
    method: Literal["gemm", "depthwise", "winograd"] = "gemm"
    patch: int = 0
    """Outputs along each side of a Winograd patch."""
    codes: np.dtype | None = None
    """The type of a depthwise one's pixels, if they are bytes. Its sums are floats all the same."""

    @property
    def operand(self) -> np.dtype:
        return self.format.operand if self.codes is None else self.codes

    @property
    def column_axis(self) -> int:
        return 1 - len(self.weight_shape)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a matrix product with a row for each pixel."""
        is_plain = self.method == "gemm" and self.conv.group == 1 and not any(self.conv.pads or ())
        return is_plain and {*self.weight_shape[2:], *(self.conv.strides or ())} == {1}

    def infer_types(self, x: TensorType, *_: Any) -> tuple[TensorType, ...]:
        window = self.conv.window(x, TensorType(x.dtype, self.weight_shape))
        return (TensorType(self.result, (x.shape[0], self.weight_shape[0], *window.output)),)


@attrs.frozen
class MeanOfCodes(KernelOnly):
    """An average pooling of codes less their zero point, which is the second input."""

    pool: AveragePool

    def infer_types(self, x: TensorType, _zero: TensorType) -> tuple[TensorType, ...]:
        self.pool.check(pixels := TensorType(FLOAT32, x.shape))
        return self.pool.infer_types(pixels)


def tap_length(op: Convolution, weight_shape: Shape) -> int:
    """Elements of a window that are contiguous in a channels-last image."""
    whole_rows = op.group == 1 and tuple(op.dilations[-1:]) in ((), (1,))
    return weight_shape[1] * (weight_shape[-1] if whole_rows else 1)


@attrs.frozen
class Interleave(KernelOnly):
    """Ends a transposed convolution: spreads the channels for each phase over the image.

    Inputs: the convolution's input for its shape, and the channels for each of `blocks`.
    """

    conv: ConvTranspose
    weight_shape: Shape
    blocks: tuple[tuple[range, ...], ...]
    """Phases along each axis. Those in no block are zero."""

    def infer_types(self, x: TensorType, *_blocks: TensorType) -> tuple[TensorType, ...]:
        return self.conv.infer_types(x, TensorType(x.dtype, self.weight_shape))


@attrs.frozen
class PackedRecurrent(KernelOnly):
    """A recurrent layer whose W is packed as one matrix, and its R gate by gate."""

    layer: Recurrent
    weight_shapes: tuple[Shape, Shape]

    def check(self, x: TensorType, _w: TensorType, _r: TensorType, *rest: Any) -> None:
        self.layer.check(x, *self._weights(), *rest)

    def infer_types(self, x: TensorType, *_: Any) -> tuple[TensorType, ...]:
        return self.layer.infer_types(x, *self._weights())

    def _weights(self) -> list[TensorType]:
        return [TensorType(FLOAT32, shape) for shape in self.weight_shapes]


@attrs.frozen
class Suppress(KernelOnly):
    """NonMaxSuppression, into room for all that it could keep. Also gives how many it did keep."""

    static_inputs = (2,)

    is_centred: bool

    def check(self, boxes: TensorType, scores: TensorType, _most: Any, *limits: Any) -> None:
        require_boxes(boxes.shape, scores.shape)
        for x, name in zip(limits, ("iou_threshold", "score_threshold"), strict=False):
            require_scalar(x, name)
        require_dtype(boxes, (FLOAT32,))
        require_same_dtype(boxes, scores, *limits)

    def infer_types(
        self, _boxes: TensorType, scores: TensorType, most: TensorType, *_: Any
    ) -> tuple[TensorType, ...]:
        room = scores.shape[0] * scores.shape[1] * self.each_class(scores, most)
        return TensorType(INT64, (room, 3)), TensorType(INT64, (1,))

    def each_class(self, scores: TensorType, most: TensorType) -> int:
        return _within(sole_integer(most, "max_output_boxes_per_class"), scores.shape[2])


@deferred
def _within(count: int, most: int) -> int:
    return max(min(count, most), 0)


@attrs.frozen(eq=False)
class Fused(KernelOnly):
    """A formula over the inputs. A `producer` takes the first `arity`, and its result stands in."""

    formula: Formula
    dtypes: tuple[np.dtype, ...]
    roles: tuple[Role, ...]
    """Both are of the formula's operands."""
    result: np.dtype
    producer: Operator | None = None
    arity: int = 0
    at: int = 0
    """Which operand the producer gives. Sums are always the first."""
