"""Scaled dot-product attention: what all its operators share, and ONNX's own."""

import math

import attrs
import numpy as np

from calrt_async.core.dtypes import BOOL, FLOATS, INT64, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_at_least,
    require_broadcasts_to,
    require_choice,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from calrt_async.ops.rotary import join_heads, shape_in_heads, split_heads

DOUBLE_PRECISION = 11
"""As `softmax_precision` names it. Any other is computed in float32 at least."""


def require_matching_heads(q: Shape, k: Shape, v: Shape) -> None:
    """All are `[rows, heads, tokens, depth]`, and groups of query heads share a key head."""
    if (k[0], k[3]) != (q[0], q[3]) or v[:3] != k[:3] or not k[1] or q[1] % k[1]:
        raise ModelError(f"queries {list(q)}, keys {list(k)} and values {list(v)} do not match")


def count_past(
    past_key: TensorType | None, past_value: TensorType | None, k: Shape, v: Shape
) -> int:
    """The keys in a past that `k` and `v` are to join. An empty one may have any depth."""
    if past_key is None or past_value is None:
        if past_key is not past_value:
            raise ModelError("past_key and past_value must be given together")
        return 0
    require_rank(past_key, 4, 4)
    require_rank(past_value, 4, 4)
    count = past_key.shape[2]
    if count or past_value.shape[2]:
        require_shape(past_key, (*k[:2], count, k[3]), "past_key")
        require_shape(past_value, (*v[:2], count, v[3]), "past_value")
    return count


def joined(past: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    return new if past is None or not past.shape[2] else np.concatenate((past, new), 2)


def scaled_scores(q: np.ndarray, k: np.ndarray, scale: float | None) -> np.ndarray:
    rows, heads, queries, depth = q.shape
    grouped = widen(q).reshape(rows, k.shape[1], heads // k.shape[1] * queries, depth)
    scores = (grouped @ widen(k).swapaxes(2, 3)).reshape(rows, heads, queries, k.shape[2])
    return scores * (1 / math.sqrt(depth or 1) if scale is None else scale)


def capped(scores: np.ndarray, softcap: float) -> np.ndarray:
    return softcap * np.tanh(scores / softcap) if softcap > 0 else scores


def shares_of(scores: np.ndarray, sinks: np.ndarray | float = -np.inf) -> np.ndarray:
    """The softmax beside one further score. A row that is masked throughout gets zeros."""
    highest = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
    highest[highest == -np.inf] = 0
    powers = np.exp(scores - highest)
    total = powers.sum(-1, keepdims=True) + np.exp(sinks - highest)
    return powers / np.where(total == 0, 1, total)


def blend(shares: np.ndarray, v: np.ndarray) -> np.ndarray:
    rows, heads, queries, keys = shares.shape
    grouped = shares.reshape(rows, v.shape[1], heads // v.shape[1] * queries, keys)
    return (grouped @ widen(v)).reshape(rows, heads, queries, v.shape[3])


def checked_lengths(lengths: np.ndarray, least: int, most: int, name: str) -> np.ndarray:
    outside = lengths[(lengths < least) | (lengths > most)]
    if outside.size:
        raise InputError(f"{name} holds {outside[0]}; expected {least} to {most}")
    return lengths


@operator("Attention", since=23)
@attrs.frozen
class Attention(Operator):
    is_causal: int = 0
    q_num_heads: int = 0
    kv_num_heads: int = 0
    qk_matmul_output_mode: int = 0
    scale: float | None = None
    softcap: float = 0.0
    softmax_precision: int = 1
    left_window_size: int = -1
    right_window_size: int = -1
    opset: int = 23
    output_count: int = 1

    def __attrs_post_init__(self) -> None:
        require_choice("qk_matmul_output_mode", self.qk_matmul_output_mode, range(4))
        require_choice("softmax_precision", self.softmax_precision, (1, 10, DOUBLE_PRECISION, 16))
        require_at_least("a window's size", (self.left_window_size, self.right_window_size), -1)

    @property
    def reach(self) -> tuple[float, float]:
        """How many keys a query sees before its own, and after."""
        sizes = (self.left_window_size, 0 if self.is_causal else self.right_window_size)
        before, after = (math.inf if size < 0 else size for size in sizes)
        return before, after

    @property
    def pads_masks(self) -> bool:
        """Whether keys beyond the end of a mask are hidden. If not, it broadcasts."""
        return self.opset >= 24

    def infer_types(
        self,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        mask: TensorType | None = None,
        past_key: TensorType | None = None,
        past_value: TensorType | None = None,
        lengths: TensorType | None = None,
    ) -> tuple[TensorType, ...]:
        for x in (query, key, value):
            require_dtype(x, FLOATS)
            require_rank(x, query.rank, query.rank)
        require_same_dtype(query, key, past_key)
        require_same_dtype(value, past_value)
        q = shape_in_heads(query, self.q_num_heads)
        k, v = (shape_in_heads(x, self.kv_num_heads) for x in (key, value))
        require_matching_heads(q, k, v)
        keys = count_past(past_key, past_value, k, v) + k[2]
        if mask is not None:
            is_short = self.pads_masks and mask.rank and mask.shape[-1] < keys
            require_broadcasts_to(mask, (*q[:3], mask.shape[-1] if is_short else keys), "the mask")
        if lengths is not None:
            require_dtype(lengths, (INT64,))
            require_shape(lengths, q[:1], "nonpad_kv_seqlen")
            if past_key is not None:
                raise ModelError("nonpad_kv_seqlen cannot be combined with a past")
        shape = (*q[:3], v[3]) if query.rank == 4 else (q[0], q[2], q[1] * v[3])
        return (
            TensorType(query.dtype, shape),
            TensorType(key.dtype, (*k[:2], keys, k[3])),
            TensorType(value.dtype, (*v[:2], keys, v[3])),
            TensorType(query.dtype, (*q[:3], keys)),
        )[: self.output_count]

    def compute(
        self,
        query: np.ndarray,
        key: np.ndarray,
        value: np.ndarray,
        mask: np.ndarray | None = None,
        past_key: np.ndarray | None = None,
        past_value: np.ndarray | None = None,
        lengths: np.ndarray | None = None,
    ) -> tuple[np.ndarray, ...]:
        q = split_heads(query, self.q_num_heads)
        k = joined(past_key, split_heads(key, self.kv_num_heads))
        v = joined(past_value, split_heads(value, self.kv_num_heads))
        is_seen = self.band(q.shape[2], k.shape[2], key.shape[-2], lengths)
        raw = scaled_scores(q, k, self.scale)
        limited = capped(raw, self.softcap)
        bias = np.where(is_seen, self._bias(mask, k.shape[2]), -np.inf).astype(raw.dtype)
        scores = np.where(bias == -np.inf, bias, limited + bias)
        is_double = self.softmax_precision == DOUBLE_PRECISION
        shares = shares_of(scores.astype(np.float64) if is_double else scores)
        y = blend(shares.astype(raw.dtype, copy=False), v).astype(query.dtype, copy=False)
        shown = (raw, limited, scores, shares)[self.qk_matmul_output_mode]
        results = (y if query.ndim == 4 else join_heads(y), k, v, shown.astype(query.dtype))
        return results[: self.output_count]

    def band(self, queries: int, keys: int, fresh: int, lengths: np.ndarray | None) -> np.ndarray:
        """Which keys each query sees, but for the mask: `[rows or 1, 1, queries, keys]`."""
        ends, first = np.full((1, 1, 1, 1), keys), np.full((1, 1, 1, 1), keys - fresh)
        if lengths is not None:
            ends = checked_lengths(lengths, 0, keys, "nonpad_kv_seqlen").reshape(-1, 1, 1, 1)
            first = ends - queries
        (before, after), key = self.reach, np.arange(keys)
        places = first + np.arange(queries)[:, None]
        return (key >= places - before) & (key <= places + after) & (key < ends)

    def _bias(self, mask: np.ndarray | None, keys: int) -> np.ndarray | float:
        if mask is None:
            return 0.0
        bias = np.where(mask, 0.0, -np.inf) if mask.dtype == BOOL else mask.astype(np.float64)
        if self.pads_masks and mask.ndim and mask.shape[-1] < keys:
            widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
            return np.pad(bias, widths, constant_values=-np.inf)
        return bias
