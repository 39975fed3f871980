"""Operators that reorder, repeat, join or divide tensors of any type."""

from itertools import accumulate

import attrs
import numpy as np

from calrt_async.core.open_sizes import same
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    broadcast,
    integers,
    known,
    listed,
    require_at_least,
    require_choice,
    require_rank,
    require_same_dtype,
    resolve_axis,
)


@operator("Transpose")
@attrs.frozen
class Transpose(Operator):
    perm: tuple[int, ...] | None = None

    def order(self, rank: int) -> tuple[int, ...]:
        """For each output axis, the input axis that it comes from."""
        if self.perm is None:
            return tuple(reversed(range(rank)))
        if sorted(self.perm) != list(range(rank)):
            raise ModelError(f"perm {list(self.perm)} is not a permutation of {rank} axes")
        return self.perm

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, tuple([x.shape[axis] for axis in self.order(x.rank)])),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order(x.ndim))


@operator("Expand", since=8)
class Expand(Operator):
    __slots__ = ()
    static_inputs = (1,)

    def infer_types(self, x: TensorType, shape: TensorType) -> tuple[TensorType, ...]:
        extents = tuple(integers(shape.value))
        require_at_least("sizes", extents, 0)
        return (TensorType(x.dtype, broadcast(x.shape, extents)),)

    def compute(self, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        y = np.empty(broadcast(x.shape, tuple(integers(shape))), x.dtype)
        y[...] = x
        return y


@operator("Tile", since=6)
class Tile(Operator):
    __slots__ = ()
    static_inputs = (1,)

    def infer_types(self, x: TensorType, repeats: TensorType) -> tuple[TensorType, ...]:
        counts = integers(repeats.value)
        require_at_least("repeats", counts, 0)
        if len(counts) != x.rank:
            raise ModelError(f"there are {len(counts)} repeats for rank {x.rank}")
        shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
        return (TensorType(x.dtype, tuple(shape)),)

    def compute(self, x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.tile(x, integers(repeats))


@operator("Concat", since=4)
@attrs.frozen
class Concat(Operator):
    axis: int

    def check(self, *inputs: TensorType) -> None:
        require_same_dtype(*inputs)

    def infer_types(self, first: TensorType, *others: TensorType) -> tuple[TensorType, ...]:
        rank = len(first.shape)
        axis = resolve_axis(self.axis, rank)
        if others and _is_blank_cache(first.shape, others[0].shape, axis):
            first, others = others[0], others[1:]
        before, total, after = first.shape[:axis], first.shape[axis], first.shape[axis + 1 :]
        for other in others:
            shape = other.shape
            if len(shape) != rank or shape[:axis] != before or shape[axis + 1 :] != after:
                raise ModelError(
                    f"shapes {list(first.shape)} and {list(shape)} do not join along axis {axis}"
                )
            total += shape[axis]
        return (TensorType(first.dtype, (*before, total, *after)),)

    def compute(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if others and _is_blank_cache(first.shape, others[0].shape, self.axis % first.ndim):
            return np.concatenate(others, self.axis)
        return np.concatenate((first, *others), self.axis)


def _is_blank_cache(past: Shape, new: Shape, axis: int) -> bool:
    """A cache without keys may have any depth: exports leave that open, and it starts as 0."""
    return len(past) == len(new) and same(past[axis], 0) and past[:axis] == new[:axis]


@operator("Split", since=2)
@attrs.frozen
class Split(Operator):
    static_inputs = (1,)
    axis: int = 0
    split: tuple[int, ...] | None = None
    num_outputs: int | None = None
    output_count: int = 1

    def sizes(self, x: TensorType, split: TensorType | None = None) -> list[int]:
        """The extent of each output along the axis."""
        extent, count = x.shape[resolve_axis(self.axis, x.rank)], self.output_count
        if self.num_outputs not in (None, count):
            raise ModelError(f"num_outputs is {self.num_outputs}, but the node has {count} outputs")
        sizes = listed(self.split, split)
        if not sizes:
            # Only `num_outputs` allows an uneven split, in which the last parts are smaller.
            part = -(-extent // count)
            sizes = [part] * count
            if self.num_outputs:
                sizes = [min(part, max(extent - index * part, 0)) for index in range(count)]
        if len(sizes) != count or sum(sizes) != extent or any(size < 0 for size in sizes):
            raise ModelError(f"an axis of {extent} does not split into {count} parts of {sizes}")
        return sizes

    def infer_types(self, x: TensorType, split: TensorType | None = None) -> tuple[TensorType, ...]:
        axis = resolve_axis(self.axis, x.rank)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        return tuple(TensorType(x.dtype, (*before, size, *after)) for size in self.sizes(x, split))

    def compute(self, x: np.ndarray, split: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        sizes = self.sizes(TensorType.of(x), known(split))
        return tuple(np.split(x, list(accumulate(sizes[:-1])), self.axis))


@attrs.frozen
class BlockShuffle(Operator):
    """Moves square blocks of pixels between an image's channels and its plane."""

    blocksize: int
    mode: str = "DCR"

    def __attrs_post_init__(self) -> None:
        require_at_least("blocksize", (self.blocksize,), 1)
        require_choice("mode", self.mode, ("DCR", "CRD"))

    def as_transpose(self, shape: Shape) -> tuple[Shape, tuple[int, ...]]:
        """The input's shape split into six axes, and the order in which the output has them."""
        raise NotImplementedError

    def check(self, x: TensorType) -> None:
        require_rank(x, 4, 4)

    def compute(self, x: np.ndarray) -> np.ndarray:
        split, order = self.as_transpose(x.shape)
        (y,) = self.infer_types(TensorType.of(x))
        return x.reshape(split).transpose(order).reshape(y.shape)


@operator("DepthToSpace")
class DepthToSpace(BlockShuffle):
    def as_transpose(self, shape: Shape) -> tuple[Shape, tuple[int, ...]]:
        (batch, channels, height, width), block = shape, self.blocksize
        if self.mode == "DCR":
            return (batch, block, block, channels // block**2, height, width), (0, 3, 4, 1, 5, 2)
        return (batch, channels // block**2, block, block, height, width), (0, 1, 4, 2, 5, 3)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        (batch, channels, height, width), block = x.shape, self.blocksize
        if channels % block**2:
            raise ModelError(f"{channels} channels do not fill blocks of {block} by {block}")
        return (TensorType(x.dtype, (batch, channels // block**2, height * block, width * block)),)


@operator("SpaceToDepth")
class SpaceToDepth(BlockShuffle):
    def as_transpose(self, shape: Shape) -> tuple[Shape, tuple[int, ...]]:
        (batch, channels, height, width), block = shape, self.blocksize
        split = (batch, channels, height // block, block, width // block, block)
        return split, (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        (batch, channels, height, width), block = x.shape, self.blocksize
        if height % block or width % block:
            raise ModelError(f"{height} by {width} pixels do not divide into blocks of {block}")
        return (TensorType(x.dtype, (batch, channels * block**2, height // block, width // block)),)
