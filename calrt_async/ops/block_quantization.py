"""ONNX Runtime's operators on weights of a few bits, which have a scale for each block."""

import attrs
import ml_dtypes
import numpy as np

from calrt_async.core.dtypes import FLOAT32, HALVES, INDICES, NARROW_FLOATS
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_at_least,
    require_choice,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
    resolve_axis,
)
from calrt_async.ops.matmul import product_shape

_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_REALS = HALVES | {FLOAT32}
NIBBLES = frozenset(map(np.dtype, (ml_dtypes.int4, ml_dtypes.uint4)))


def unpack_fields(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` values along the last axis, whose bytes hold their lowest bits first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)[..., :count]


def is_block_size(size: int) -> bool:
    return size >= 16 and size.bit_count() == 1


def _require_block_size(size: int) -> None:
    if not is_block_size(size):
        raise ModelError(f"block_size is {size}; expected a power of two, and at least 16")


def _require_rows(x: TensorType | None, rows: int, length: int, name: str) -> None:
    """Older exports flatten what newer ones give a row for each column of the result."""
    if x is not None and x.shape != (rows * length,):
        require_shape(x, (rows, length), name)


@operator("MatMulNBits", domain="com.microsoft")
@attrs.frozen(kw_only=True)
class MatMulNBits(Operator):
    K: int
    N: int
    block_size: int
    bits: int = 4
    accuracy_level: int = 0
    weight_prepacked: int = 0

    def __attrs_post_init__(self) -> None:
        if self.weight_prepacked:
            raise UnsupportedError("weights that are prepacked for a GPU cannot be read")
        if self.bits not in (2, 4, 8):
            raise UnsupportedError(f"bits is {self.bits}, but only 2, 4 and 8 are implemented")
        require_at_least("K and N", (self.K, self.N), 0)
        require_choice("accuracy_level", self.accuracy_level, range(5))
        _require_block_size(self.block_size)

    @property
    def blocks(self) -> int:
        return -(-self.K // self.block_size)

    def check(
        self,
        a: TensorType,
        b: TensorType,
        scales: TensorType,
        zeros: TensorType | None = None,
        groups: TensorType | None = None,
        bias: TensorType | None = None,
    ) -> None:
        require_dtype(a, _REALS)
        require_dtype(b, (_UINT8,))
        require_same_dtype(a, scales, bias)
        require_shape(bias, (self.N,), "the bias")
        whole = (self.N, self.blocks, self.block_size * self.bits // 8)
        if not b.size and b.rank == 3 and all(map(_is_or_zero, b.shape, whole)):
            return  # this stands for weights that are all zero
        require_shape(b, whole, "B")
        _require_rows(scales, self.N, self.blocks, "the scales")
        if zeros is not None:
            require_dtype(zeros, (_UINT8, a.dtype))
            length = -(-self.blocks * self.bits // 8) if zeros.dtype == _UINT8 else self.blocks
            _require_rows(zeros, self.N, length, "the zero points")
        if groups is not None:
            require_dtype(groups, (_INT32,))
            if groups.shape != (self.blocks * self.block_size,):
                require_shape(groups, (self.K,), "g_idx")

    def infer_types(self, a: TensorType, *_: TensorType | None) -> tuple[TensorType, ...]:
        return (TensorType(a.dtype, product_shape(a.shape, (self.K, self.N))),)

    def compute(
        self,
        a: np.ndarray,
        b: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        bias: np.ndarray | None = None,
    ) -> np.ndarray:
        if b.size:
            y = a.astype(FLOAT32, copy=False) @ self._weights(b, scales, zeros, groups).T
        else:
            y = np.zeros((*a.shape[:-1], self.N), FLOAT32)
        return (y if bias is None else y + bias.astype(FLOAT32)).astype(a.dtype, copy=False)

    def _weights(
        self, b: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, groups: np.ndarray | None
    ) -> np.ndarray:
        block = np.arange(self.K) // self.block_size if groups is None else groups[: self.K]
        if not 0 <= block.min() <= block.max() < self.blocks:
            raise InputError(f"g_idx names a block outside the {self.blocks} that there are")
        weights = unpack_fields(b.reshape(self.N, -1), self.bits, self.K).astype(FLOAT32)
        if zeros is None:
            weights -= 1 << self.bits - 1
        else:
            zeros = zeros.reshape(self.N, -1)
            if zeros.dtype == _UINT8:
                zeros = unpack_fields(zeros, self.bits, self.blocks)
            weights -= zeros.astype(FLOAT32)[:, block]
        weights *= scales.reshape(self.N, -1).astype(FLOAT32)[:, block]
        return weights


def _is_or_zero(size: int, expected: int) -> bool:
    return size in (0, expected)


# What the sixteen codes of bitsandbytes stand for: a float of four bits, or the normal's quantiles.
_FP4_MAGNITUDES = np.array([0, 1, 128, 192, 64, 96, 32, 48], FLOAT32) / 192
_NF4 = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
], FLOAT32)  # fmt: skip
_CODE_BOOKS = np.concatenate((_FP4_MAGNITUDES, -_FP4_MAGNITUDES)), _NF4


@operator("MatMulBnb4", domain="com.microsoft")
@attrs.frozen(kw_only=True)
class MatMulBnb4(Operator):
    """The blocks run on through a matrix of N rows, and a byte holds its first code on top."""

    K: int
    N: int
    block_size: int
    quant_type: int
    training_mode: int = 0
    transB: int = 1

    def __attrs_post_init__(self) -> None:
        require_at_least("K and N", (self.K, self.N), 0)
        require_choice("quant_type", self.quant_type, range(len(_CODE_BOOKS)))
        _require_block_size(self.block_size)

    @property
    def weight_shape(self) -> tuple[int, int]:
        return (self.K, self.N) if self.transB else (self.N, self.K)

    def check(self, a: TensorType, b: TensorType, scales: TensorType) -> None:
        require_dtype(a, _REALS)
        require_dtype(b, (_UINT8,))
        require_same_dtype(a, scales)
        for name, given, share in (("B", b, 2), ("absmax", scales, self.block_size)):
            if given.size != (wanted := -(-self.K * self.N // share)):
                raise ModelError(f"{name} has {given.size} elements; expected {wanted}")

    def infer_types(self, a: TensorType, *_: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(a.dtype, product_shape(a.shape, self.weight_shape)),)

    def compute(self, a: np.ndarray, b: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return (a.astype(FLOAT32, copy=False) @ self.weights(b, scales)).astype(a.dtype, copy=False)

    def weights(self, b: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """In float32, as the right side of the product."""
        book, count = _CODE_BOOKS[self.quant_type], self.K * self.N
        pairs = np.stack(np.meshgrid(book, book, indexing="ij"), -1).reshape(-1, 2)
        values = pairs.take(b.ravel(), 0).ravel()[:count]
        values *= scales.astype(FLOAT32).repeat(min(self.block_size, count))[:count]
        matrix = values.reshape(self.N, self.K)
        return matrix.T if self.transB else matrix


@operator("GatherBlockQuantized", domain="com.microsoft")
@attrs.frozen(kw_only=True)
class GatherBlockQuantized(Operator):
    """Unlike Gather, it gives zeros for an index that is out of range."""

    bits: int = 4
    block_size: int = 128
    gather_axis: int = 0
    quantize_axis: int = 1

    def __attrs_post_init__(self) -> None:
        if self.block_size:
            _require_block_size(self.block_size)

    def check(
        self,
        data: TensorType,
        indices: TensorType,
        scales: TensorType,
        zeros: TensorType | None = None,
    ) -> None:
        require_dtype(data, {_UINT8, *NIBBLES, *NARROW_FLOATS})
        require_dtype(indices, INDICES)
        require_dtype(scales, _REALS)
        require_same_dtype(data, zeros)
        require_rank(data, 1)
        require_rank(scales, data.rank, data.rank)
        gathered, along = self._axes(data.rank)
        is_real = data.dtype in NARROW_FLOATS
        if is_real and zeros is not None:
            raise ModelError(f"data of type {data.dtype} takes no zero points")
        if not is_real:
            _require_block_size(self.block_size)
            require_choice("bits", self.bits, (2, 4, 8) if data.dtype == _UINT8 else (4,))
        if data.dtype == _UINT8 and gathered:
            raise ModelError("gather_axis must be 0 for data of type uint8")
        blocks = list(self._unpacked(data.dtype, data.shape))
        blocks[along] = -(-blocks[along] // self.block_size) if self.block_size else 1
        if is_real:  # one scale may serve the whole of another axis
            pairs = enumerate(zip(scales.shape, blocks, strict=True))
            blocks = [1 if own == 1 and axis != along else n for axis, (own, n) in pairs]
        require_shape(scales, tuple(blocks), "the scales")
        if data.dtype == _UINT8:
            blocks[-1] = -(-blocks[-1] * self.bits // 8)
        require_shape(zeros, tuple(blocks), "the zero points")

    def infer_types(
        self, data: TensorType, indices: TensorType, scales: TensorType, *_: TensorType | None
    ) -> tuple[TensorType, ...]:
        shape, (axis, _along) = self._unpacked(data.dtype, data.shape), self._axes(data.rank)
        return (TensorType(scales.dtype, (*shape[:axis], *indices.shape, *shape[axis + 1 :])),)

    def compute(
        self,
        data: np.ndarray,
        indices: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray | None = None,
    ) -> np.ndarray:
        shape, (axis, along) = self._unpacked(data.dtype, data.shape), self._axes(data.ndim)
        result = (*shape[:axis], *indices.shape, *shape[axis + 1 :])
        if not data.size:
            return np.zeros(result, scales.dtype)
        wanted, count = indices.reshape(-1).astype(np.int64), shape[axis]
        positions = [np.arange(size) for size in shape]
        positions[axis] = wanted % count
        codes = self._values_at(data, positions)
        positions[along] //= self.block_size or shape[along]
        if zeros is not None:
            codes -= self._values_at(zeros, positions)
        elif data.dtype == _UINT8:
            codes -= 1 << self.bits - 1
        y = codes * self._values_at(scales, list(map(np.mod, positions, scales.shape)))
        np.moveaxis(y, axis, 0)[(wanted < -count) | (wanted >= count)] = 0
        return y.reshape(result).astype(scales.dtype, copy=False)

    def _axes(self, rank: int) -> tuple[int, int]:
        return resolve_axis(self.gather_axis, rank), resolve_axis(self.quantize_axis, rank)

    def _unpacked(self, dtype: np.dtype, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] * (8 // self.bits)) if dtype == _UINT8 else shape

    def _values_at(self, x: np.ndarray, positions: list[np.ndarray]) -> np.ndarray:
        """As float32, on the grid that has these positions along each axis."""
        if x.dtype != _UINT8:
            return x[np.ix_(*positions)].astype(FLOAT32)
        byte, shift = np.divmod(positions[-1] * self.bits, 8)
        fields = x[np.ix_(*positions[:-1], byte)] >> shift.astype(np.uint8)
        return (fields & (1 << self.bits) - 1).astype(FLOAT32)
