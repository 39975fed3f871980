"""What rewrites make of every spelling of attention, and of the cache that it reads."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from calrt_async.compiler.internal_ops import INT32, KernelOnly
from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.kernels.pages import MaskRecord, Part, RowRecord
from calrt_async.kernels.records import ATTENTION_DEPTH, ATTENTION_KEYS
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import (
    integers,
    require_broadcasts_to,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_scalar,
    require_shape,
)
from calrt_async.ops.softmax import Softmax

CACHE_DTYPES = (FLOAT32, np.dtype(np.float16))


@attrs.frozen(kw_only=True)
class Attend(KernelOnly):
    """`softmax(cap(scale * q @ k.T) + mask) @ v`, where groups of query heads share a key head.

    Inputs:
        q: float32 `[rows, heads, queries, depth]`.
        k, v: float32 or float16 `[rows, groups, keys, depth]`. The depth of `v` may differ.
        mask: Optional float32 that broadcasts to `[rows, heads, queries, keys]`.
        lengths: Optional int32 `[rows]`: how many of the keys each row has.
        fresh: With `causal`. Only its axis 2 counts, as the number of keys that are new. The first
            query stands at the first of those, or at key 0 if the row has fewer.
        sinks: Optional float32 `[heads]`: a further score, which has no value.

    A query to which `lengths` and `window` leave no key gives zeros.
    """

    scale: float | None = None
    """By default, one over the root of the depth."""
    softcap: float = 0.0
    causal: bool = False
    window: int = 0
    """With `causal`, how many keys a query sees, its own included. 0 means all."""
    zero_masked_rows: bool = False
    """Whether a query gives zeros, and not NaN, if the mask has -inf for all of its keys."""
    zero_nan_rows: bool = False
    """Whether it gives zeros if its weights are NaN for any reason."""

    def check(
        self,
        q: TensorType,
        k: TensorType,
        v: TensorType,
        mask: TensorType | None = None,
        lengths: TensorType | None = None,
        fresh: TensorType | None = None,
        sinks: TensorType | None = None,
    ) -> None:
        for x in (q, k, v):
            require_rank(x, 4, 4)
        for x in filter(None, (q, mask, sinks)):
            require_dtype(x, (FLOAT32,))
        require_dtype(k, CACHE_DTYPES)
        require_same_dtype(k, v)
        (rows, heads, queries, depth), (_, groups, keys, value_depth) = q.shape, v.shape
        require_shape(k, (rows, groups, keys, depth), "the key")
        require_shape(v, (rows, groups, keys, value_depth), "the value")
        if not groups or heads % groups:
            raise ModelError(f"{heads} query heads cannot share {groups} key heads evenly")
        if not 0 < depth <= ATTENTION_DEPTH or value_depth > ATTENTION_DEPTH:
            raise UnsupportedError(
                f"heads have depths of {depth} and {value_depth}; "
                f"the range is 1 to {ATTENTION_DEPTH}"
            )
        if keys > ATTENTION_KEYS or queries * heads > ATTENTION_KEYS:
            raise UnsupportedError(f"there are over {ATTENTION_KEYS:,} keys or queries")
        require_broadcasts_to(mask, (rows, heads, queries, keys), "the mask")
        require_shape(sinks, (heads,), "the sinks")
        _require_lengths(lengths, rows)
        if fresh is not None:
            require_rank(fresh, 3)

    def infer_types(
        self, q: TensorType, k: TensorType, v: TensorType, *_: Any
    ) -> tuple[TensorType]:
        return (TensorType(q.dtype, (*q.shape[:3], v.shape[3])),)


@attrs.frozen
class Append(KernelOnly):
    """Concat along axis 2, but each row's new keys end at its own length, as `Attend` counts it.

    Inputs: `past` and `new` as `[rows, groups, keys, depth]`, int32 `lengths`, and a `total`. The
    result has `total` keys, or as many as `past` if that is more, and zeros after the new ones. An
    empty past has any depth.
    """

    static_inputs = (3,)

    def infer_types(
        self, past: TensorType, new: TensorType, lengths: TensorType, total: TensorType
    ) -> tuple[TensorType]:
        require_rank(past, 4, 4)
        require_rank(new, 4, 4)
        require_dtype(new, CACHE_DTYPES)
        require_same_dtype(past, new)
        rows, groups, fresh, depth = new.shape
        _require_lengths(lengths, rows)
        if past.shape[2]:
            require_shape(past, (rows, groups, past.shape[2], depth), "the past")
        require_scalar(total, "the total length")
        (keys,) = integers(total.value)
        if keys < fresh:
            raise ModelError(f"the total length is {keys}, but {fresh} keys are new")
        return (TensorType(new.dtype, (rows, groups, max(keys, past.shape[2]), depth)),)


class Factor(NamedTuple):
    """What one number does to the scores, where attention is spelt out."""

    divides: bool
    is_cap: bool
    """Whether it follows a tanh."""


class Route(NamedTuple):
    """From keys or values to the product that reads them. Numbers index the parts' results."""

    repeat: tuple[int, ...]
    """An Unsqueeze, an Expand and a Reshape that should repeat each head. Or none."""
    turn: tuple[int, ...]
    """A Transpose of the last two axes, perhaps between two Reshapes. Or none."""
    end: int
    """What the product reads. A cast from float16 may lead to it."""


@attrs.frozen(eq=False, kw_only=True)
class Attention(KernelOnly):
    """Attention that a model spells out.

    Inputs: q, k, v, the mask if any, each of the `factors`, and what else `parts` read.
    """

    parts: tuple[tuple[Operator, tuple[int, ...]], ...]
    """What this stands for, which still runs where the shapes turn out not to suit the kernel.

    Each part's arguments index the inputs, followed by the results of the parts before it.
    """
    preparing: int
    """How many of the first parts only lead from k, v and the mask to what the others read."""
    sizing: tuple[int, ...]
    """Which of those are arithmetic on shapes."""
    static_inputs: tuple[int, ...]  # type: ignore[misc]
    keys: Route
    values: Route
    mask_end: int
    """The mask as it is added, which may be cut to the length of the keys."""
    softmax: Softmax
    factors: tuple[Factor, ...]
    attend: Attend
    """Before the factors are applied."""


@attrs.frozen
class InLines(KernelOnly):
    """A bias as it is, but with its keys contiguous, so that no layer need copy it."""

    def infer_types(self, x: TensorType) -> tuple[TensorType]:
        return (TensorType(x.dtype, x.shape),)


@attrs.frozen
class AttendPages(KernelOnly):
    """Writes new keys and values into a session's pages, and attends to all that those hold.

    Inputs: q, the new keys, the new values, and a `RowRecord` for each row; then optionally a
    `MaskRecord` for each row, `Attend`'s `fresh` and `sinks`, and each of the `factors`.
    """

    attend: Attend
    keys: Part
    values: Part
    factors: tuple[Factor, ...] = ()

    def check(
        self,
        q: TensorType,
        k: TensorType,
        v: TensorType,
        rows: TensorType,
        masks: TensorType | None = None,
        fresh: TensorType | None = None,
        sinks: TensorType | None = None,
        *_factors: TensorType,
    ) -> None:
        self.attend.check(q, k, v, fresh=fresh, sinks=sinks)
        if self.attend.causal and (fresh or q).shape[2] != k.shape[2]:
            raise ModelError("the first query does not stand at the first new key")
        for new, part in ((k, self.keys), (v, self.values)):
            require_dtype(new, (part.dtype,))
            require_shape(new, (q.shape[0], part.groups, new.shape[2], part.depth), "a new entry")
        for table, record in ((rows, RowRecord), (masks, MaskRecord)):
            if table is not None:
                require_dtype(table, (INT64,))
                require_shape(table, (q.shape[0], len(record._fields)), "a table of records")

    def infer_types(self, *inputs: Any) -> tuple[TensorType]:
        return self.attend.infer_types(*inputs)


def _require_lengths(lengths: TensorType | None, rows: int) -> None:
    if lengths is not None:
        require_dtype(lengths, (INT32,))
        require_shape(lengths, (rows,), "the lengths")
