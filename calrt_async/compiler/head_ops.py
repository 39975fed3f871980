"""The calls around `Attend` that attention operators are taken apart into.

Those with a `compute` run as numpy steps. Most of the others only give views.
"""

from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core.dtypes import FLOAT32, INT32, INT64
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.attention import Attention, count_past
from calrt_async.ops.checks import (
    broadcast,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
    sole_integer,
)
from calrt_async.ops.group_query_attention import require_new_keys, resident
from calrt_async.ops.layout import Expand, Transpose
from calrt_async.ops.multi_head_attention import require_causal_order, require_padding_mask
from calrt_async.ops.rotary import require_tables, shape_in_heads
from calrt_async.ops.views import Reshape

_TOKENS_FIRST = Transpose(perm=(0, 2, 1, 3))


@attrs.frozen
class SplitHeads(KernelOnly):
    """From `[rows, tokens, heads * depth]` to `[rows, heads, tokens, depth]`."""

    heads: int

    def infer_types(self, x: TensorType) -> tuple[TensorType]:
        require_rank(x, 3, 3)
        return (TensorType(x.dtype, shape_in_heads(x, self.heads)),)


@attrs.frozen
class JoinHeads(KernelOnly):
    """The way back."""

    def infer_types(self, x: TensorType) -> tuple[TensorType]:
        rows, heads, tokens, depth = x.shape
        return (TensorType(x.dtype, (rows, tokens, heads * depth)),)


class Detour(NamedTuple):
    """What an export does to keys or values in heads, before an attention operator takes them."""

    repeating: Reshape | None
    """It ends an Unsqueeze of axis 2 and an Expand, which should repeat each head."""
    joining: Reshape | None
    """It follows a Transpose, and should lay the heads side by side."""

    def shapes(self, x: TensorType, sizes: Iterator[TensorType], heads: int) -> list[Shape]:
        """In turn: expanded, with its heads repeated, and in heads as the operator has them."""
        require_rank(x, 4, 4)
        y, expanded = x, TensorType(x.dtype, (*x.shape[:2], 1, *x.shape[2:]))
        if self.repeating:
            (expanded,) = Expand().infer_types(expanded, next(sizes))
            (y,) = self.repeating.infer_types(expanded, next(sizes))
        if not self.joining:
            return [expanded.shape, y.shape, y.shape]
        (turned,) = _TOKENS_FIRST.infer_types(y)
        (flat,) = self.joining.infer_types(turned, next(sizes))
        require_rank(flat, 3, 3)
        return [expanded.shape, y.shape, shape_in_heads(flat, heads)]


@attrs.frozen
class AsStored(KernelOnly):
    """Keys and values without their detours, if the shapes show that `Attend` then gives the same.

    If not, they take them, in numpy. Inputs: both, then the sizes that each detour reads.
    """

    static_inputs = tuple(range(2, 8))
    keys: Detour
    values: Detour
    heads: int

    def detours(self, k: TensorType, v: TensorType, *sizes: TensorType) -> list[list[Shape]]:
        """The shapes on each, or none if they can be spared."""
        given = iter(sizes)
        found = [self.keys.shapes(k, given, self.heads), self.values.shapes(v, given, self.heads)]
        for x, (expanded, repeated, final) in zip((k, v), found, strict=True):
            rows, groups, keys, depth = x.shape
            if len(expanded) != 5 or expanded[:2] + expanded[3:] != x.shape or groups != k.shape[1]:
                return found
            if not final == repeated == (rows, groups * expanded[2], keys, depth):
                return found
        return []

    def infer_types(
        self, k: TensorType, v: TensorType, *sizes: TensorType
    ) -> tuple[TensorType, ...]:
        shapes = [final for *_, final in self.detours(k, v, *sizes)] or [k.shape, v.shape]
        return tuple(TensorType(x.dtype, shape) for x, shape in zip((k, v), shapes, strict=True))

    def compute(self, k: np.ndarray, v: np.ndarray, *sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        results = [k, v]
        found = self.detours(*map(TensorType.of, (k, v, *sizes)))
        for index, (expanded, repeated, final) in enumerate(found):
            y = np.broadcast_to(results[index][:, :, None], expanded).reshape(repeated)
            if self.heads:
                rows, heads, keys, depth = final
                y = y.swapaxes(1, 2).reshape(rows, keys, heads, depth).swapaxes(1, 2)
            results[index] = y
        return tuple(results)


@attrs.frozen
class Rotate(KernelOnly):
    """GroupQueryAttention's rotary embedding, of heads in float32.

    Inputs: x, the two tables, and the rows' lengths, at which their tokens end. Or else the last
    are the tokens' positions and the total length: a first prompt counts on from the very first.
    """

    static_inputs = (4,)
    interleaved: int

    def infer_types(
        self,
        x: TensorType,
        cos: TensorType,
        sin: TensorType,
        given: TensorType,
        total: TensorType | None = None,
    ) -> tuple[TensorType]:
        rows, _, tokens, depth = x.shape
        require_same_dtype(x, cos, sin)
        require_tables(cos, sin, depth)
        require_dtype(given, (INT32 if total is None else INT64,))
        if total is None:
            require_shape(given, (rows,), "seqlens_k")
        else:
            require_shape(given, (rows, tokens), "position_ids")
        return (TensorType(x.dtype, x.shape),)


@attrs.frozen
class RotateHalves(KernelOnly):
    """`x * cos + concat(-x[..., half:], x[..., :half]) * sin`, for every shape that this takes."""

    half: int | None
    """None for the middle of the axis, whatever its size."""

    def half_of(self, depth: int) -> int:
        return depth // 2 if self.half is None else self.half

    def infer_types(self, x: TensorType, cos: TensorType, sin: TensorType) -> tuple[TensorType]:
        require_rank(x, 1)
        for given in (x, cos, sin):
            require_dtype(given, (FLOAT32,))
        return (TensorType(FLOAT32, broadcast(x.shape, cos.shape, sin.shape)),)

    def compute(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        half = self.half_of(x.shape[-1])
        return x * cos + np.concatenate((-x[..., half:], x[..., :half]), -1) * sin


@attrs.frozen
class CountKeys(KernelOnly):
    """The lengths that `Attend` takes: a number for each row, or a mask's sum, plus `missing`."""

    dtype: np.dtype
    missing: int = 0
    least: int = 1
    """A lower length is bad data."""
    sums: bool = False

    def infer_types(self, given: TensorType) -> tuple[TensorType]:
        require_dtype(given, (self.dtype,))
        require_rank(given, 2 if self.sums else 1, 2)
        if not self.sums:
            require_shape(given, (given.shape[0], 1)[: given.rank], "a vector of lengths")
        return (TensorType(INT32, given.shape[:1]),)


@attrs.frozen
class SlideCache(KernelOnly):
    """`Append` for a cache that keeps its size, and drops keys that have left the window.

    Its inputs are the same, though it needs no total. It gives the present, then all the keys that
    the new queries may read, and how many of those each row has.
    """

    window: int

    def infer_types(
        self, past: TensorType, new: TensorType, lengths: TensorType, _total: object = None
    ) -> tuple[TensorType, ...]:
        require_same_dtype(past, new)
        rows, groups, fresh, depth = new.shape
        require_shape(lengths, (rows,), "seqlens_k")
        held = count_past(past, past, new.shape, new.shape)
        capacity = held if held >= self.window else self.window
        present, staged = ((rows, groups, keys, depth) for keys in (capacity, held + fresh))
        return TensorType(new.dtype, present), TensorType(new.dtype, staged), lengths

    def compute(
        self, past: np.ndarray, new: np.ndarray, lengths: np.ndarray, _total: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        types = self.infer_types(*map(TensorType.of, (past, new, lengths)))
        present, staged = (np.zeros(y.shape, y.dtype) for y in types[:2])
        before = np.maximum(lengths - new.shape[2], 0)
        held, kept = (resident(n, present.shape[2], self.window) for n in (before, lengths))
        if np.any(held > past.shape[2]):
            raise InputError(f"seqlens_k does not fit a past of {past.shape[2]}")
        ends = held + (lengths - before)
        for row, (start, end) in enumerate(zip(held, ends, strict=True)):
            if start:
                staged[row, :, :start] = past[row, :, :start]
            staged[row, :, start:end] = new[row, :, : end - start]
            present[row, :, : kept[row]] = staged[row, :, end - kept[row] : end]
        return present, staged, ends


@attrs.frozen
class CausalQueries(KernelOnly):
    """MultiHeadAttention's queries as they are, once they are found to suit its new keys."""

    def infer_types(self, q: TensorType, new: TensorType) -> tuple[TensorType]:
        require_rank(new, 4, 4)
        require_causal_order(q.shape[2], new.shape[2])
        return (TensorType(q.dtype, q.shape),)


@attrs.frozen
class GroupQueries(KernelOnly):
    """The same for GroupQueryAttention's, and its new keys and values."""

    def infer_types(self, q: TensorType, k: TensorType, v: TensorType) -> tuple[TensorType]:
        require_new_keys(q.shape[2], k.shape[2], k, v)
        return (TensorType(q.dtype, q.shape),)


@attrs.frozen
class PadMask(KernelOnly):
    """A mask that hides any keys beyond its end. Inputs: it, the keys, and its width if fixed."""

    static_inputs = (2,)

    def infer_types(
        self, mask: TensorType, k: TensorType, width: TensorType | None = None
    ) -> tuple[TensorType]:
        require_rank(k, 4, 4)
        if width is not None:
            wanted = (*mask.shape[:-1], sole_integer(width, "the total length"))
            require_shape(mask, wanted, "attention_bias")
        is_short = mask.rank and mask.shape[-1] < k.shape[2]
        return (TensorType(mask.dtype, (*mask.shape[:-1], k.shape[2]) if is_short else mask.shape),)


@attrs.frozen
class PaddingBias(KernelOnly):
    """MultiHeadAttention's `key_padding_mask` as a mask to add.

    Inputs: that, and what to fill in. A vector of lengths also needs the keys.
    """

    def infer_types(
        self, mask: TensorType, fill: TensorType, k: TensorType | None = None
    ) -> tuple[TensorType]:
        require_dtype(mask, (INT32,))
        require_rank(mask, 1 if k else 2, 3)
        if k is not None and mask.rank == 1:
            require_rank(k, 4, 4)
            require_padding_mask(mask, k.shape[0], 1, k.shape[2])
            return (TensorType(FLOAT32, (k.shape[0], 1, 1, k.shape[2])),)
        queries = mask.shape[1] if mask.rank == 3 else 1
        return (TensorType(FLOAT32, (mask.shape[0], 1, queries, mask.shape[-1])),)


@attrs.frozen
class Band(KernelOnly):
    """The mask for a window of `Attention` that `Attend` cannot place by itself.

    Inputs: q, the keys, the new ones among them, and the rows' lengths if it has those.
    """

    attention: Attention

    def infer_types(
        self, q: TensorType, k: TensorType, new: TensorType, lengths: TensorType | None = None
    ) -> tuple[TensorType]:
        if (q.rank, k.rank) != (4, 4):
            raise ModelError(f"queries {list(q.shape)} and keys {list(k.shape)} do not match")
        rows = 1 if lengths is None else lengths.shape[0]
        return (TensorType(FLOAT32, (rows, 1, q.shape[2], k.shape[2])),)

    def compute(
        self, q: np.ndarray, k: np.ndarray, new: np.ndarray, lengths: np.ndarray | None = None
    ) -> np.ndarray:
        is_seen = self.attention.band(q.shape[2], k.shape[2], new.shape[2], lengths)
        return np.where(is_seen, np.float32(0), np.float32(-np.inf))
