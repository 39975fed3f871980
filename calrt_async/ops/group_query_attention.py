"""ONNX Runtime's GroupQueryAttention: rotary embedding, a cache and causal attention in one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOAT32, FLOATS, INT32, INT64, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.ops.attention import (
    blend,
    capped,
    checked_lengths,
    count_past,
    require_matching_heads,
    scaled_scores,
    shares_of,
)
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    known,
    require_at_least,
    require_broadcasts_to,
    require_choice,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
    sole_integer,
)
from calrt_async.ops.normalization import RMSNormalization
from calrt_async.ops.rotary import (
    join_heads,
    look_up,
    require_tables,
    rotate,
    shape_in_heads,
    split_heads,
)

_MOST_KEYS = np.iinfo(np.int32).max
_QUANTIZATIONS = ("NONE", "PER_TENSOR", "PER_CHANNEL")


class Inputs(NamedTuple):
    """The node's, as names, types or arrays."""

    query: Any
    key: Any = None
    value: Any = None
    past_key: Any = None
    past_value: Any = None
    last_keys: Any = None
    """`seqlens_k`: each row's count of keys, less one."""
    total: Any = None
    cos: Any = None
    sin: Any = None
    positions: Any = None
    bias: Any = None
    sinks: Any = None
    key_scale: Any = None
    value_scale: Any = None
    query_norm: Any = None
    key_norm: Any = None
    query_counts: Any = None


def resident(lengths: Any, capacity: int, window: int) -> Any:
    """How many of a row's latest keys a sliding cache holds. It drops them in strides."""
    stride = capacity - window + 1
    return lengths + np.minimum(capacity - lengths, 0) // stride * stride


def require_new_keys(queries: int, fresh: int, key: TensorType, value: TensorType) -> None:
    require_shape(value, key.shape, "the value")
    if fresh and fresh != queries:  # Layers that share another's cache bring none.
        raise ModelError(f"there are {queries} queries, but {fresh} new keys")


@operator("GroupQueryAttention", domain="com.microsoft")
@attrs.frozen
class GroupQueryAttention(Operator):
    static_inputs = (6,)
    num_heads: int
    kv_num_heads: int
    causal: int = 1
    do_rotary: int = 0
    rotary_interleaved: int = 0
    local_window_size: int = -1
    sliding_window_cache: int = 0
    scale: float = 0.0
    softcap: float = 0.0
    smooth_softmax: int = -1
    qk_output: int = 0
    qk_norm_epsilon: float = 1e-6
    q_norm_epsilon: float = 0.0
    k_norm_epsilon: float = 0.0
    k_quant_type: str = "NONE"
    v_quant_type: str = "NONE"
    kv_cache_bit_width: int = 0
    output_count: int = 1

    def __attrs_post_init__(self) -> None:
        require_at_least("a count of heads", (self.num_heads, self.kv_num_heads), 1)
        if self.num_heads % self.kv_num_heads:
            raise ModelError(f"{self.num_heads} heads do not form {self.kv_num_heads} groups")
        for name in ("causal", "do_rotary", "rotary_interleaved", "sliding_window_cache"):
            require_choice(name, getattr(self, name), (0, 1))
        require_choice("qk_output", self.qk_output, (1, 2) if self.output_count > 3 else (0, 1, 2))
        require_choice("k_quant_type", self.k_quant_type, _QUANTIZATIONS)
        is_quantized = self.k_quant_type != "NONE"
        kinds = _QUANTIZATIONS[1:] if is_quantized else ("NONE",)
        require_choice("v_quant_type", self.v_quant_type, kinds)
        require_choice(
            "kv_cache_bit_width", self.kv_cache_bit_width, (4, 8) if is_quantized else (0,)
        )
        if not self.causal and self.local_window_size >= 0:
            raise ModelError("local_window_size needs causal attention")
        if self.sliding_window_cache and self.local_window_size < 1:
            raise ModelError("sliding_window_cache needs a local_window_size")

    @property
    def norms(self) -> list[RMSNormalization]:
        """Of each head of the queries and of the keys, if the node has weights for them."""
        epsilons = (self.q_norm_epsilon, self.k_norm_epsilon)
        return [RMSNormalization(epsilon=own or self.qk_norm_epsilon) for own in epsilons]

    def named(self, inputs: Sequence[Any]) -> Inputs:
        """Refuses a node that lacks one. Omitted inputs must be None."""
        if len(inputs) > len(Inputs._fields):
            raise UnsupportedError(f"inputs beyond the first {len(Inputs._fields)} are not known")
        x = Inputs(*inputs)
        bits = self.kv_cache_bit_width or None
        wanted: dict[str, tuple[Any, ...]] = {
            "key and value": (x.key, x.value),
            "past_key and past_value": (x.past_key, x.past_value),
            "do_rotary, cos_cache and sin_cache": (True, x.cos, x.sin) if self.do_rotary else (),
            "q_norm_weight and k_norm_weight": (x.query_norm, x.key_norm),
            "kv_cache_bit_width, k_scale and v_scale": (bits, x.key_scale, x.value_scale),
        }
        for names, group in wanted.items():
            if len({given is None for given in group}) > 1:
                raise ModelError(f"{names} must be given together")
        return x

    def infer_types(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        x = self.named(inputs)
        require_dtype(x.query, FLOATS)
        require_same_dtype(x.query, x.key, x.value, x.cos, x.sin, x.bias, x.sinks, x.query_norm)
        q, k = self._shapes(x)
        rows, heads, queries, depth = q
        total = sole_integer(x.total, "total_sequence_length")
        for counts in filter(None, (x.last_keys, x.query_counts)):
            require_dtype(counts, (INT32,))
            require_shape(counts, (rows, 1) if counts.rank == 2 else (rows,), "a vector of lengths")
        if self.do_rotary:
            require_tables(x.cos, x.sin, depth)
            if x.positions is not None:
                require_dtype(x.positions, (INT64,))
                require_shape(x.positions, (rows, queries), "position_ids")
        require_shape(x.bias, x.bias and (*x.bias.shape[:-1], total), "attention_bias")
        require_broadcasts_to(x.bias, (rows, heads, queries, total), "attention_bias")
        require_shape(x.sinks, (heads,), "head_sink")
        for weights in (x.query_norm, x.key_norm):
            require_shape(weights, (depth,), "a norm's weight")
        present = self._present(x, k, total)
        y = TensorType(x.query.dtype, (rows, queries, heads * depth))
        scores = TensorType(y.dtype, (*q[:3], total))
        return (y, present, present, scores)[: self.output_count]

    def _shapes(self, x: Inputs) -> tuple[Shape, Shape]:
        for given in filter(None, x[:3]):
            require_rank(given, 3, 3)
        heads, groups = self.num_heads, self.kv_num_heads
        if x.key is None:
            rows, _, tokens, depth = shape_in_heads(x.query, heads + 2 * groups)
            return (rows, heads, tokens, depth), (rows, groups, tokens, depth)
        q, k = shape_in_heads(x.query, heads), shape_in_heads(x.key, groups)
        require_matching_heads(q, k, k)
        require_new_keys(q[2], k[2], x.key, x.value)
        return q, k

    def _present(self, x: Inputs, k: Shape, total: int) -> TensorType:
        dtype, depth = x.query.dtype, k[3]
        if self.kv_cache_bit_width:
            for scale, kind in (x.key_scale, self.k_quant_type), (x.value_scale, self.v_quant_type):
                require_dtype(scale, (FLOAT32,))
                if scale.size != (1 if kind == "PER_TENSOR" else k[1] * depth):
                    raise ModelError(f"a {kind} scale has shape {list(scale.shape)}")
            dtype = np.dtype(np.int8 if self.kv_cache_bit_width == 8 else np.uint8)
            depth = -(-depth * self.kv_cache_bit_width // 8)
        for past in filter(None, (x.past_key, x.past_value)):
            require_dtype(past, (dtype,))
        keys = count_past(x.past_key, x.past_value, (*k[:3], depth), (*k[:3], depth))
        least = 0 if self.sliding_window_cache else k[2]
        if total < least:
            raise ModelError(f"the total length is {total}, but {least} keys are new")
        wanted = self.local_window_size if self.sliding_window_cache else total
        return TensorType(dtype, (*k[:2], keys if keys >= wanted else wanted, depth))

    def compute(
        self,
        query: np.ndarray,
        key: np.ndarray | None,
        value: np.ndarray | None,
        past_key: np.ndarray | None,
        past_value: np.ndarray | None,
        last_keys: np.ndarray,
        total: np.ndarray,
        *others: np.ndarray | None,
    ) -> tuple[np.ndarray, ...]:
        x = Inputs(query, key, value, past_key, past_value, last_keys, total, *others)
        q, k, v = self._in_heads(x)
        lengths = checked_lengths(last_keys.ravel(), 0, _MOST_KEYS - 1, "seqlens_k") + 1
        counts = np.minimum(lengths, q.shape[2])
        if x.query_counts is not None:
            given, counts = counts, x.query_counts.ravel()
            if np.any((counts < 0) | (counts > given)):
                raise InputError(
                    f"query_seqlens is {counts.tolist()}; at most {given.tolist()} fit"
                )
        places = (lengths - counts)[:, None] + np.arange(q.shape[2])
        if self.do_rotary:
            q, k = self._rotated(x, q, k, places)

        room = self._present(Inputs(*map(known, x)), k.shape, total.item())
        present = np.zeros((2, *room.shape), room.dtype)
        y = np.zeros(q.shape, q.dtype)
        scores = np.zeros((*q.shape[:3], total.item() if self.output_count > 3 else 0), q.dtype)
        for row, length in enumerate(lengths.tolist()):
            fresh = [z[row, :, : counts[row]] for z in (k, v)]
            k_row, v_row = self._extend(x, row, fresh, length, present[:, row])
            first = length - k_row.shape[2]
            y[row], shown = self._attend(x, row, q[row, None], k_row, v_row, places[row], first)
            if self.output_count > 3:
                scores[row, ..., first:length] = shown
        return (join_heads(y), *present, scores)[: self.output_count]

    def _in_heads(self, x: Inputs) -> list[np.ndarray]:
        heads, groups = self.num_heads, self.kv_num_heads
        if x.key is None:
            parts = np.split(split_heads(x.query, heads + 2 * groups), (heads, heads + groups), 1)
        else:
            parts = [*map(split_heads, x[:3], (heads, groups, groups))]
        if x.query_norm is not None:
            parts[:2] = map(RMSNormalization.compute, self.norms, parts, (x.query_norm, x.key_norm))
        return parts

    def _rotated(
        self, x: Inputs, q: np.ndarray, k: np.ndarray, places: np.ndarray
    ) -> list[np.ndarray]:
        tokens = np.arange(q.shape[2])
        if x.positions is not None:
            is_first_prompt = len(tokens) == x.total.item() and x.query_counts is None
            places = x.positions[:1, :1] + tokens if is_first_prompt else x.positions
        if x.query_counts is not None:  # Padding may reach beyond the tables.
            places = np.where(tokens < x.query_counts.reshape(-1, 1), places, 0)
        cos, sin = look_up(x.cos, places), look_up(x.sin, places)
        return [rotate(y, cos, sin, self.rotary_interleaved) if y.size else y for y in (q, k)]

    def _extend(
        self, x: Inputs, row: int, fresh: list[np.ndarray], length: int, present: np.ndarray
    ) -> list[np.ndarray]:
        """Fill a row of the presents, and give the keys and values that its queries may read."""
        held, kept, capacity = length - fresh[0].shape[1], length, present.shape[2]
        if self.sliding_window_cache:
            held, kept = (resident(n, capacity, self.local_window_size) for n in (held, kept))
        past = 0 if x.past_key is None else x.past_key.shape[2]
        is_indexed = x.bias is not None or self.output_count > 3
        if held > past or kept > capacity or (is_indexed and length > x.total.item()):
            raise InputError(
                f"seqlens_k holds {length - 1}, which does not fit a past of {past} "
                f"and a total length of {x.total.item()}"
            )
        staged = []
        pasts, scales = (x.past_key, x.past_value), (x.key_scale, x.value_scale)
        for out, new, old, scale in zip(present, fresh, pasts, scales, strict=True):
            if scale is not None:
                scale = scale.reshape((-1, 1, new.shape[2]) if scale.size > 1 else ())
            keys = new if scale is None else _encoded(new, scale, self.kv_cache_bit_width)
            keys = np.concatenate((old[row, :, :held], keys), 1) if held else keys
            out[:, :kept] = keys[:, keys.shape[1] - kept :]
            staged.append((keys if scale is None else _decoded(keys, new.shape[2]) * scale)[None])
        return staged

    def _attend(
        self,
        x: Inputs,
        row: int,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        places: np.ndarray,
        first: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """One row's output and `output_qk`. Its keys start at the place `first`."""
        scores = capped(scaled_scores(q, k, self.scale or None), self.softcap)
        end = first + k.shape[2]
        if x.bias is not None:
            bias = np.broadcast_to(x.bias, (len(x.query), *q.shape[1:3], x.total.item()))
            scores += widen(bias[row, ..., first:end])
        behind = places[:, None] - np.arange(first, end)
        is_seen = (behind >= 0) | (not self.causal)
        if self.local_window_size >= 0:
            is_seen &= behind < self.local_window_size
        sinks: Any = 0.0 if self.smooth_softmax == 1 else -np.inf
        if x.sinks is not None:
            sinks = widen(x.sinks)[:, None, None]
        shares = shares_of(np.where(is_seen, scores, -np.inf), sinks)
        shown = np.where(is_seen, scores, 0) if self.qk_output == 1 else shares
        return blend(shares, v)[0], shown[0]


def _encoded(x: np.ndarray, scale: np.ndarray, bits: int) -> np.ndarray:
    """Signed bytes, or else pairs of codes from 0 to 15, the first in the lower half."""
    most = (1 << bits - 1) - 1
    codes = np.clip(np.rint(widen(x) * np.where(scale == 0, 0, 1 / scale)), -most - 1, most)
    if bits == 8:
        return codes.astype(np.int8)
    codes = (np.pad(codes, ((0, 0), (0, 0), (0, x.shape[2] % 2))) + 8).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _decoded(codes: np.ndarray, depth: int) -> np.ndarray:
    if codes.dtype == np.int8:
        return codes.astype(FLOAT32)
    pairs = np.stack((codes & 15, codes >> 4), -1)
    return pairs.reshape(*codes.shape[:2], 2 * codes.shape[2])[..., :depth].astype(FLOAT32) - 8
