"""Rotary position embeddings, which turn pairs of a head's elements by their token's angles."""

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, INT64, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_at_least,
    require_broadcasts_to,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)


def shape_in_heads(x: TensorType, heads: int) -> Shape:
    """`[rows, tokens, heads * depth]` as `[rows, heads, tokens, depth]`, which stays as it is."""
    require_rank(x, 3, 4)
    if x.rank == 4:
        return x.shape
    rows, tokens, width = x.shape
    if heads < 1 or width % heads:
        raise ModelError(f"a width of {width} does not divide into {heads} heads")
    return rows, heads, tokens, width // heads


def split_heads(x: np.ndarray, heads: int) -> np.ndarray:
    rows, heads, tokens, depth = shape_in_heads(TensorType.of(x), heads)
    return x if x.ndim == 4 else x.reshape(rows, tokens, heads, depth).swapaxes(1, 2)


def join_heads(x: np.ndarray) -> np.ndarray:
    rows, heads, tokens, depth = x.shape
    return x.swapaxes(1, 2).reshape(rows, tokens, heads * depth)


def require_tables(cos: TensorType, sin: TensorType, depth: int) -> None:
    """They have a row for each position, and may cover only the first part of a head."""
    require_rank(cos, 2, 2)
    require_shape(sin, cos.shape, "the sine cache")
    if 2 * cos.shape[1] > depth:
        raise ModelError(f"the cosine cache has {cos.shape[1]} angles, for a depth of {depth}")


def look_up(table: np.ndarray, positions: np.ndarray, lowest: int = 0) -> np.ndarray:
    outside = positions[(positions < lowest) | (positions >= len(table))]
    if outside.size:
        raise InputError(f"position {outside[0]} is out of range for a cache of {len(table)}")
    return table[positions]


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: int) -> np.ndarray:
    """`x` is in heads, and the angles broadcast to `[rows, tokens, pairs]`."""
    pairs, y = cos.shape[-1], widen(x).copy()
    cos, sin = (widen(angles)[..., None, :, :] for angles in (cos, sin))
    turned = y[..., : 2 * pairs]
    first, second = turned[..., :pairs], turned[..., pairs:]
    if interleaved:
        first, second = turned[..., ::2], turned[..., 1::2]
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
    return y.astype(x.dtype, copy=False)


@attrs.frozen
class _Rotary(Operator):
    interleaved: int = 0
    num_heads: int = 0
    rotary_embedding_dim: int = 0

    def heads(self, x: TensorType, cos: TensorType) -> int:
        return self.num_heads

    def infer_types(self, x: TensorType, *_: TensorType | None) -> tuple[TensorType]:
        return (TensorType(x.dtype, x.shape),)

    def _check_angles(self, x: TensorType, cos: TensorType, sin: TensorType) -> Shape:
        require_dtype(x, FLOATS)
        require_same_dtype(x, cos, sin)
        require_rank(cos, 2, 3)
        require_shape(sin, cos.shape, "the sine cache")
        require_at_least("rotary_embedding_dim", (self.rotary_embedding_dim,), 0)
        shape = shape_in_heads(x, self.heads(x, cos))
        turned = self.rotary_embedding_dim or shape[3]
        if turned > shape[3] or turned != 2 * cos.shape[-1]:
            raise ModelError(
                f"the cosine cache has {cos.shape[-1]} angles, "
                f"to turn {turned} elements of a head's {shape[3]}"
            )
        return shape

    def _rotated(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        heads = self.heads(TensorType.of(x), TensorType.of(cos))
        y = rotate(split_heads(x, heads), cos, sin, self.interleaved)
        return y if x.ndim == 4 else join_heads(y)


@operator("RotaryEmbedding", since=23)
class RotaryEmbedding(_Rotary):
    def check(
        self, x: TensorType, cos: TensorType, sin: TensorType, positions: TensorType | None = None
    ) -> None:
        rows, _, tokens, depth = self._check_angles(x, cos, sin)
        if positions is None:
            require_rank(cos, 3, 3)
            require_broadcasts_to(cos, (rows, tokens, cos.shape[2]), "the cosine cache")
        else:
            require_tables(cos, sin, depth)
            require_dtype(positions, (INT64,))
            require_rank(positions, 2, 2)
            require_broadcasts_to(positions, (rows, tokens), "position_ids")

    def compute(
        self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray, positions: np.ndarray | None = None
    ) -> np.ndarray:
        if positions is not None:
            cos, sin = (look_up(table, positions, -len(table)) for table in (cos, sin))
        return self._rotated(x, cos, sin)


@operator("RotaryEmbedding", domain="com.microsoft")
@attrs.frozen
class ContribRotaryEmbedding(_Rotary):
    """A single position is that of each row's first token."""

    is_packed_batching: int = 0
    """It only lets a row be longer than the cache, as any may be here."""
    scale: float = 1.0

    def __attrs_post_init__(self) -> None:
        if self.scale != 1:
            raise UnsupportedError("scale is not 1; ONNX Runtime defines no meaning for that")

    def heads(self, x: TensorType, cos: TensorType) -> int:
        if self.num_heads or x.rank != 3 or not cos.shape[-1]:
            return self.num_heads
        return x.shape[2] // (2 * cos.shape[-1])

    def check(self, x: TensorType, positions: TensorType, cos: TensorType, sin: TensorType) -> None:
        if self.rotary_embedding_dim and not self.num_heads and x.rank == 3:
            raise ModelError("rotary_embedding_dim needs num_heads")
        rows, _, tokens, depth = self._check_angles(x, cos, sin)
        require_tables(cos, sin, depth)
        require_dtype(positions, (INT64,))
        wanted = (1,) * positions.rank if positions.rank < 2 else (rows, tokens)
        require_shape(positions, wanted, "position_ids")

    def compute(
        self, x: np.ndarray, positions: np.ndarray, cos: np.ndarray, sin: np.ndarray
    ) -> np.ndarray:
        if positions.ndim < 2:
            positions = positions + np.arange(x.shape[-2])
        return self._rotated(x, look_up(cos, positions), look_up(sin, positions))
