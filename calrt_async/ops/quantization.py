"""Linear quantization, and the products of quantized tensors.

`check` is strict here, because integer kernels without bounds checks rely on it.
"""

from typing import Final

import attrs
import ml_dtypes
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.cast import cast
from calrt_async.ops.checks import require_dtype, require_same_dtype, resolve_axis
from calrt_async.ops.conv import Convolution, convolve
from calrt_async.ops.matmul import product_shape

_UINT8: Final = np.dtype(np.uint8)
_INT32: Final = np.dtype(np.int32)
_BYTES: Final[frozenset[np.dtype]] = frozenset({_UINT8, np.dtype(np.int8)})
_WORDS: Final[frozenset[np.dtype]] = frozenset(map(np.dtype, ("uint16", "int16", "int32")))
_CODES: Final = _BYTES | _WORDS | dtypes.NARROW_INTEGERS | dtypes.NARROW_FLOATS
_REALS: Final = dtypes.FLOATS | {_INT32, np.dtype(ml_dtypes.float8_e8m0fnu)}


@attrs.frozen(kw_only=True)
class LinearQuantization(Operator):
    """How scales and zero points spread over a tensor: one for all, one a slice, or one a block."""

    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0

    def _check_parameters(self, x: TensorType, scale: TensorType, zero: TensorType | None) -> None:
        require_dtype(scale, _REALS)
        if self.block_size < 0:
            raise ModelError(f"block_size is {self.block_size}")
        if _is_single(scale) and (zero is None or _is_single(zero)):
            return
        axis = resolve_axis(self.axis, x.rank)
        expected: Shape = (x.shape[axis],)
        if self.block_size:
            blocks = -(-x.shape[axis] // self.block_size)
            expected = (*x.shape[:axis], blocks, *x.shape[axis + 1 :])
        for name, given in (("scale", scale), ("zero point", zero)):
            if given is not None and given.shape != expected:
                raise ModelError(
                    f"the {name} has shape {list(given.shape)}; "
                    f"expected {list(expected)} for an input of shape {list(x.shape)}"
                )

    def _spread(self, parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
        if parameter.size == 1:
            return parameter.reshape(())
        axis = resolve_axis(self.axis, x.ndim)
        if self.block_size:
            return parameter.take(np.arange(x.shape[axis]) // self.block_size, axis)
        return _along(parameter, axis, x.ndim)


@operator("QuantizeLinear", since=10)
@attrs.frozen(kw_only=True)
class QuantizeLinear(LinearQuantization):
    precision: int = 0
    saturate: int = 1

    def check(self, x: TensorType, scale: TensorType, zero: TensorType | None = None) -> None:
        require_dtype(x, _REALS)
        self._check_parameters(x, scale, zero)
        target = self._target(zero)
        require_dtype(TensorType(target, x.shape), _CODES)
        if zero is not None and zero.dtype != target:
            raise ModelError(f"the zero point is {zero.dtype}, but output_dtype is {target}")

    def infer_types(
        self, x: TensorType, scale: TensorType, zero: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        return (TensorType(self._target(zero), x.shape),)

    def compute(
        self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None
    ) -> np.ndarray:
        precision = dtypes.from_onnx(self.precision) if self.precision else scale.dtype
        if precision not in dtypes.FLOATS:
            precision = dtypes.FLOAT32
        ratio = dtypes.widen(x.astype(precision) / self._spread(scale, x).astype(precision))
        offset = None if zero is None else self._spread(zero, x).astype(ratio.dtype)
        target = self._target(zero)
        if target not in dtypes.NARROW_FLOATS:
            return _round_to(target, ratio, offset)
        shifted = ratio if offset is None else ratio + offset
        return cast(np.asarray(shifted), target, saturate=bool(self.saturate))

    def _target(self, zero: TensorType | np.ndarray | None) -> np.dtype:
        if self.output_dtype:
            return dtypes.from_onnx(self.output_dtype)
        return _UINT8 if zero is None else zero.dtype


@operator("DequantizeLinear", since=10)
@attrs.frozen(kw_only=True)
class DequantizeLinear(LinearQuantization):
    def check(self, x: TensorType, scale: TensorType, zero: TensorType | None = None) -> None:
        require_dtype(x, _CODES)
        require_dtype(TensorType(self._target(scale), x.shape), dtypes.FLOATS)
        if zero is not None:
            require_same_dtype(x, zero)
        self._check_parameters(x, scale, zero)

    def infer_types(
        self, x: TensorType, scale: TensorType, zero: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        return (TensorType(self._target(scale), x.shape),)

    def compute(
        self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None
    ) -> np.ndarray:
        y = x.astype(np.float32)
        if zero is not None:
            y -= self._spread(zero, x).astype(np.float32)
        y *= dtypes.widen(self._spread(scale, x))
        return y.astype(self._target(scale), copy=False)

    def _target(self, scale: TensorType | np.ndarray) -> np.dtype:
        return dtypes.from_onnx(self.output_dtype) if self.output_dtype else scale.dtype


@operator("DynamicQuantizeLinear", since=11)
@attrs.frozen
class DynamicQuantizeLinear(Operator):
    def check(self, x: TensorType) -> None:
        require_dtype(x, frozenset({dtypes.FLOAT32}))

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return TensorType(_UINT8, x.shape), TensorType(x.dtype, ()), TensorType(_UINT8, ())

    def compute(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        low, high = x.min(initial=0), x.max(initial=0)
        scale = np.asarray(1 if low == high else (high - low) / np.float32(255), np.float32)
        zero = _round_to(_UINT8, -low / scale, None)
        return _round_to(_UINT8, x / scale, zero), scale, zero


@operator("MatMulInteger", since=10)
@attrs.frozen
class MatMulInteger(Operator):
    """A zero point is one value, one for each row of `a`, or one for each column of `b`."""

    def check(
        self,
        a: TensorType,
        b: TensorType,
        a_zero: TensorType | None = None,
        b_zero: TensorType | None = None,
    ) -> None:
        _check_operand("A", a, None, a_zero, _row_shapes(a))
        _check_operand("B", b, None, b_zero, _column_shapes(b))
        product_shape(a.shape, b.shape)

    def infer_types(
        self, a: TensorType, b: TensorType, *zeros: TensorType | None
    ) -> tuple[TensorType, ...]:
        return (TensorType(_INT32, product_shape(a.shape, b.shape)),)

    def compute(
        self,
        a: np.ndarray,
        b: np.ndarray,
        a_zero: np.ndarray | None = None,
        b_zero: np.ndarray | None = None,
    ) -> np.ndarray:
        left = _centred(a, None if a_zero is None else _by_row(a_zero))
        return _wrap_to_int32(left @ _centred(b, b_zero))


@operator("QLinearMatMul", since=10)
@attrs.frozen
class QLinearMatMul(Operator):
    def check(
        self,
        a: TensorType,
        a_scale: TensorType,
        a_zero: TensorType,
        b: TensorType,
        b_scale: TensorType,
        b_zero: TensorType,
        y_scale: TensorType,
        y_zero: TensorType,
    ) -> None:
        # Per-row and per-column scales have no axis to follow once a vector operand drops one.
        matrices = min(a.rank, b.rank) > 1
        _check_operand("a", a, a_scale, a_zero, _row_shapes(a) if matrices else ())
        _check_operand("b", b, b_scale, b_zero, _column_shapes(b) if matrices else ())
        _check_operand("y", y_zero, y_scale, y_zero, ())
        product_shape(a.shape, b.shape)

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        a, _, _, b, _, _, _, y_zero = inputs
        return (TensorType(y_zero.dtype, product_shape(a.shape, b.shape)),)

    def compute(
        self,
        a: np.ndarray,
        a_scale: np.ndarray,
        a_zero: np.ndarray,
        b: np.ndarray,
        b_scale: np.ndarray,
        b_zero: np.ndarray,
        y_scale: np.ndarray,
        y_zero: np.ndarray,
    ) -> np.ndarray:
        sums = MatMulInteger().compute(a, b, a_zero, b_zero)
        return _requantize(sums, _by_row(a_scale), b_scale, y_scale, y_zero)


@operator("ConvInteger", since=10)
@attrs.frozen(kw_only=True)
class ConvInteger(Convolution):
    """The weights have one zero point, or one for each output channel."""

    def check(
        self,
        x: TensorType,
        w: TensorType,
        x_zero: TensorType | None = None,
        w_zero: TensorType | None = None,
    ) -> None:
        _check_operand("x", x, None, x_zero, ())
        _check_operand("w", w, None, w_zero, (w.shape[:1],))
        _convolved_shape(self, x, w)

    def infer_types(
        self, x: TensorType, w: TensorType, *zeros: TensorType | None
    ) -> tuple[TensorType, ...]:
        return (TensorType(_INT32, _convolved_shape(self, x, w)),)

    def compute(
        self,
        x: np.ndarray,
        w: np.ndarray,
        x_zero: np.ndarray | None = None,
        w_zero: np.ndarray | None = None,
    ) -> np.ndarray:
        return _convolve_codes(self, x, w, x_zero, w_zero)


@operator("QLinearConv", since=10)
@attrs.frozen(kw_only=True)
class QLinearConv(Convolution):
    def check(
        self,
        x: TensorType,
        x_scale: TensorType,
        x_zero: TensorType,
        w: TensorType,
        w_scale: TensorType,
        w_zero: TensorType,
        y_scale: TensorType,
        y_zero: TensorType,
        bias: TensorType | None = None,
    ) -> None:
        _check_operand("x", x, x_scale, x_zero, ())
        _check_operand("w", w, w_scale, w_zero, (w.shape[:1],))
        _check_operand("y", y_zero, y_scale, y_zero, ())
        _convolved_shape(self, x, w)
        if bias is not None and (bias.dtype != _INT32 or bias.shape != w.shape[:1]):
            raise ModelError(
                f"the bias is {bias.dtype} {list(bias.shape)}; expected int32 [{w.shape[0]}]"
            )

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, _, _, w, _, _, _, y_zero = inputs[:8]
        return (TensorType(y_zero.dtype, _convolved_shape(self, x, w)),)

    def compute(
        self,
        x: np.ndarray,
        x_scale: np.ndarray,
        x_zero: np.ndarray,
        w: np.ndarray,
        w_scale: np.ndarray,
        w_zero: np.ndarray,
        y_scale: np.ndarray,
        y_zero: np.ndarray,
        bias: np.ndarray | None = None,
    ) -> np.ndarray:
        sums = _convolve_codes(self, x, w, x_zero, w_zero)
        if bias is not None:
            sums += _along(bias, 1, x.ndim)
        return _requantize(sums, x_scale, _along(w_scale, 1, x.ndim), y_scale, y_zero)


def _is_single(parameter: TensorType) -> bool:
    return parameter.shape in ((), (1,))


def _row_shapes(a: TensorType) -> tuple[Shape, ...]:
    return (a.shape[-2:-1], (*a.shape[:-1], 1)) if a.rank > 1 else ()


def _column_shapes(b: TensorType) -> tuple[Shape, ...]:
    return (b.shape[-1:], (*b.shape[:-2], 1, b.shape[-1])) if b.rank > 1 else ()


def _check_operand(
    name: str,
    codes: TensorType,
    scale: TensorType | None,
    zero: TensorType | None,
    shapes: tuple[Shape, ...],
) -> None:
    """Require bytes, with parameters that are single values or have one of `shapes`."""
    require_dtype(codes, _BYTES)
    if scale is not None:
        require_dtype(scale, dtypes.FLOATS)
    if zero is not None:
        require_same_dtype(codes, zero)
    for kind, given in (("scale", scale), ("zero point", zero)):
        if given is not None and not _is_single(given) and given.shape not in shapes:
            allowed = " or ".join(["one value", *(str(list(shape)) for shape in shapes)])
            raise ModelError(
                f"the {kind} of {name} has shape {list(given.shape)}; expected {allowed}"
            )


def _convolved_shape(op: Convolution, x: TensorType, w: TensorType) -> Shape:
    return (x.shape[0], w.shape[0], *op.window(x, w).output)


def _convolve_codes(
    op: Convolution,
    x: np.ndarray,
    w: np.ndarray,
    x_zero: np.ndarray | None,
    w_zero: np.ndarray | None,
) -> np.ndarray:
    window = op.window(TensorType.of(x), TensorType.of(w))
    weights = _centred(w, None if w_zero is None else _along(w_zero, 0, w.ndim))
    return _wrap_to_int32(convolve(_centred(x, x_zero), weights, window, op.group))


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape(vector.size, *[1] * (rank - axis - 1))


def _by_row(parameter: np.ndarray) -> np.ndarray:
    return parameter[:, None] if parameter.ndim == 1 and parameter.size > 1 else parameter


def _squeezed(parameter: np.ndarray) -> np.ndarray:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _centred(codes: np.ndarray, zero: np.ndarray | None) -> np.ndarray:
    """In float64, which holds these sums exactly and which numpy multiplies much faster."""
    return codes.astype(np.float64) - (0 if zero is None else zero)


def _wrap_to_int32(sums: np.ndarray) -> np.ndarray:
    return np.asarray(sums).astype(np.int64).astype(_INT32)


def _requantize(
    sums: np.ndarray,
    x_scale: np.ndarray,
    w_scale: np.ndarray,
    y_scale: np.ndarray,
    y_zero: np.ndarray,
) -> np.ndarray:
    x_scale, w_scale, y_scale = (dtypes.widen(_squeezed(s)) for s in (x_scale, w_scale, y_scale))
    scaled = sums.astype(np.float32) * (x_scale * w_scale / y_scale)
    return _round_to(y_zero.dtype, scaled, _squeezed(y_zero))


def _round_to(dtype: np.dtype, x: np.ndarray, zero: np.ndarray | None) -> np.ndarray:
    """Round half to even, shift and saturate. NaN becomes the lowest code."""
    bounds = ml_dtypes.iinfo(dtype)
    # float32 cannot hold the largest int32.
    rounded = np.rint(x, dtype=np.float64 if dtype == _INT32 else None)
    shifted = rounded if zero is None else rounded + zero
    return np.asarray(np.fmin(np.fmax(shifted, int(bounds.min)), int(bounds.max))).astype(dtype)
