"""ONNX Runtime's MultiHeadAttention."""

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, INT32, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.attention import (
    blend,
    checked_lengths,
    count_past,
    joined,
    require_matching_heads,
    scaled_scores,
    shares_of,
)
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_at_least,
    require_broadcasts_to,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
    sole_integer,
)
from calrt_async.ops.rotary import join_heads, shape_in_heads, split_heads


def require_causal_order(queries: int, fresh: int) -> None:
    """For any other counts, ONNX Runtime masks all rows from the top left but for the last."""
    if queries > 1 and queries != fresh:
        raise UnsupportedError(f"unidirectional, with {queries} queries but {fresh} new keys")


def require_padding_mask(mask: TensorType, rows: int, queries: int, keys: int) -> None:
    """A vector gives where each row's keys end, and then, if twice as long, where they start."""
    require_dtype(mask, (INT32,))
    vectors = (rows,), (2 * rows,), (3 * rows + 2,)
    if mask.shape not in (*vectors, (rows, keys), (rows, 1), (1, 1), (rows, queries, keys)):
        raise ModelError(
            f"key_padding_mask has shape {list(mask.shape)}, "
            f"for {rows} rows of {queries} queries and {keys} keys"
        )


@operator("MultiHeadAttention", domain="com.microsoft")
@attrs.frozen
class MultiHeadAttention(Operator):
    """With a `past_length`, the past is a buffer of which only that many keys count."""

    static_inputs = (8,)
    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0
    output_count: int = 1

    def __attrs_post_init__(self) -> None:
        require_at_least("num_heads", (self.num_heads,), 1)

    def infer_types(
        self,
        query: TensorType,
        key: TensorType | None = None,
        value: TensorType | None = None,
        bias: TensorType | None = None,
        padding: TensorType | None = None,
        attention_bias: TensorType | None = None,
        past_key: TensorType | None = None,
        past_value: TensorType | None = None,
        past_length: TensorType | None = None,
        beams: TensorType | None = None,
    ) -> tuple[TensorType, ...]:
        require_dtype(query, FLOATS)
        require_same_dtype(query, key, value, bias, attention_bias, past_key, past_value)
        q, k, v = self._shapes(query, key, value)
        require_matching_heads(q, k, v)
        if (q[1], k[1]) != (self.num_heads, self.num_heads):
            raise ModelError(f"the inputs have {k[1]} heads, but num_heads is {self.num_heads}")
        require_shape(bias, (self.num_heads * (2 * q[3] + v[3]),), "the bias")
        if self.unidirectional == 1:
            require_causal_order(q[2], k[2])
        keys = kept = count_past(past_key, past_value, k, v) + k[2]
        if past_length is not None:
            keys, kept = sole_integer(past_length, "past_sequence_length") + k[2], kept - k[2]
            if not k[2] <= keys <= kept:
                raise ModelError(f"past_sequence_length leads to {keys} keys in a past of {kept}")
        if beams is not None:
            require_dtype(beams, (INT32,))
            require_rank(beams, 3, 3)
            if past_length is None or (beams.shape[0] * beams.shape[1], q[2]) != (q[0], 1):
                raise ModelError("cache_indirection needs past_sequence_length, and a query a beam")
            require_shape(beams, (*beams.shape[:2], kept), "cache_indirection")
        if padding is not None:
            require_padding_mask(padding, q[0], q[2], keys)
        require_broadcasts_to(attention_bias, (*q[:3], keys), "attention_bias")
        shapes = (q[0], q[2], q[1] * v[3]), (*k[:2], kept, k[3]), (*v[:2], kept, v[3])
        return tuple(TensorType(query.dtype, x) for x in (*shapes, (*q[:3], keys)))[
            : self.output_count
        ]

    def _shapes(
        self, query: TensorType, key: TensorType | None, value: TensorType | None
    ) -> list[Shape]:
        """In heads. Those that are left out are packed into the last that is given."""
        if key is not None and value is not None:
            require_rank(query, 3, 3)
            require_rank(value, key.rank, key.rank)
            return [shape_in_heads(x, self.num_heads) for x in (query, key, value)]
        packed, count = (query, 3) if key is None else (key, 2)
        if value is not None or packed.rank != 5 or packed.shape[3] != count:
            raise ModelError(f"an input of shape {list(packed.shape)} does not pack {count}")
        rows, tokens, heads, _, depth = packed.shape
        parts: list[Shape] = [(rows, heads, tokens, depth)] * count
        if key is not None:
            require_rank(query, 3, 3)
            parts.insert(0, shape_in_heads(query, self.num_heads))
        return parts

    def compute(
        self,
        query: np.ndarray,
        key: np.ndarray | None = None,
        value: np.ndarray | None = None,
        bias: np.ndarray | None = None,
        padding: np.ndarray | None = None,
        attention_bias: np.ndarray | None = None,
        past_key: np.ndarray | None = None,
        past_value: np.ndarray | None = None,
        past_length: np.ndarray | None = None,
        beams: np.ndarray | None = None,
    ) -> tuple[np.ndarray, ...]:
        q, k, v = self._in_heads([x for x in (query, key, value) if x is not None], bias)
        if past_length is None or past_key is None or past_value is None:
            present = k, v = joined(past_key, k), joined(past_value, v)
        else:
            start = past_length.item()
            present = _written(past_key, k, start), _written(past_value, v, start)
            k, v = (_history(x, start, start + k.shape[2], beams) for x in present)
        scores = scaled_scores(q, k, self.scale or None)
        rows, _, queries, keys = scores.shape
        if attention_bias is not None:
            scores += widen(attention_bias)
        if padding is not None:
            kept = np.arange(keys) < padding[:rows, None] if padding.ndim == 1 else padding > 0
            if padding.shape == (2 * rows,):
                kept &= np.arange(keys) >= padding[rows:, None]
            kept = kept[:, None] if kept.ndim == 3 else kept[:, None, None]
            scores += np.where(kept, 0, self.mask_filter_value).astype(scores.dtype)
        if self.unidirectional == 1:
            is_seen = np.tri(queries, keys, keys - queries, bool)
            scores = np.where(is_seen, scores, np.finfo(np.float32).min)
        y = join_heads(blend(shares_of(scores), v)).astype(query.dtype, copy=False)
        return (y, *present, scores.astype(query.dtype, copy=False))[: self.output_count]

    def _in_heads(self, given: list[np.ndarray], bias: np.ndarray | None) -> list[np.ndarray]:
        parts: list[np.ndarray] = []
        for x in given:
            parts += (
                [*x.transpose(3, 0, 2, 1, 4)] if x.ndim == 5 else [split_heads(x, self.num_heads)]
            )
        if bias is not None:
            width = self.num_heads * parts[0].shape[3]
            # Keys and values that come in heads are an earlier run's, and have had their bias.
            biased = 1 if given[-1].ndim == 4 else 3
            for index, own in enumerate(np.split(bias, (width, 2 * width))[:biased]):
                parts[index] = parts[index] + split_heads(own[None, None], self.num_heads)
        return parts


def _written(past: np.ndarray, new: np.ndarray, start: int) -> np.ndarray:
    present = past.copy()
    present[:, :, start : start + new.shape[2]] = new
    return present


def _history(present: np.ndarray, past: int, keys: int, beams: np.ndarray | None) -> np.ndarray:
    """Each row's keys. With `beams`, those of its past lie in the beams that it came through."""
    if beams is None:
        return present[:, :, :keys]
    groups, width, _ = beams.shape
    taken = checked_lengths(beams[:, :, :past], 0, width - 1, "cache_indirection")
    sources = (taken + width * np.arange(groups)[:, None, None]).reshape(len(present), 1, past, 1)
    return joined(np.take_along_axis(present[:, :, :past], sources, 0), present[:, :, past:keys])
