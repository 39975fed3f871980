"""What rewrites make of every spelling of attention, and of the cache that it reads."""

from typing import Any

import attrs

from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.checks import require_rank, require_same_dtype, require_shape, single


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
    """

    scale: float | None = None
    """By default, one over the root of the depth."""
    softcap: float = 0.0
    causal: bool = False
    window: int = 0
    """With `causal`, how many keys a query sees, its own included. 0 means all."""
    zero_masked_rows: bool = False

    def infer_types(
        self, q: TensorType, k: TensorType, v: TensorType, *_: Any
    ) -> tuple[TensorType]:
        return (TensorType(q.dtype, (*q.shape[:3], v.shape[3])),)


@attrs.frozen
class Append(KernelOnly):
    """Concat along axis 2, but each row's new keys end at its own length, as `Attend` counts it.

    Inputs: `past` and `new` as `[rows, groups, keys, depth]`, int32 `lengths`, and a `total`. The
    result has `total` keys, or as many as `past` if that is more. An empty past has any depth.
    """

    static_inputs = (3,)

    def infer_types(
        self, past: TensorType, new: TensorType, lengths: TensorType, total: TensorType
    ) -> tuple[TensorType]:
        require_rank(past, 4, 4)
        require_same_dtype(past, new)
        rows, groups, fresh, depth = new.shape
        require_shape(lengths, (rows,), "the lengths")
        if past.shape[2]:
            require_shape(past, (rows, groups, past.shape[2], depth), "the past")
        keys = single(total.value, "the total length")
        if keys < fresh:
            raise ModelError(f"the total length is {keys}, but {fresh} keys are new")
        return (TensorType(new.dtype, (rows, groups, max(keys, past.shape[2]), depth)),)
