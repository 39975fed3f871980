"""The output types of ONNX Runtime's own operators, for which the onnx package has no schema.

A rule sees the types of a node's inputs, and its integer attributes. It gives what holds if the
node is valid: the operator itself refuses any other.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Final

import numpy as np

from calrt_async.core.graph import Node
from calrt_async.core.tensors import Dimension, TensorInfo
from calrt_async.formats.onnx_contrib import CONTRIB_DOMAIN

_Shape = tuple[Dimension, ...]
_UNKNOWN: Final = TensorInfo("", None, None)


class _Inputs(dict[int, TensorInfo]):
    """By position. An omitted input is not in it, but reads as one of which nothing is known."""

    def __missing__(self, index: int) -> TensorInfo:
        return _UNKNOWN


_Rule = Callable[[_Inputs, Mapping[str, int]], list[TensorInfo]]


def output_types(node: Node, types: Mapping[str, TensorInfo]) -> Sequence[TensorInfo]:
    """The types of the node's first outputs, as far as they are known."""
    rule = _RULES.get((node.domain, node.op_type))
    if rule is None:
        return ()
    given = {index: types.get(name, _UNKNOWN) for index, name in enumerate(node.inputs) if name}
    integers = {name: value for name, value in node.attributes.items() if isinstance(value, int)}
    return rule(_Inputs(given), integers)


def _like_first(x: _Inputs, _: Mapping[str, int]) -> list[TensorInfo]:
    return [_tensor(x[0].dtype, x[0].shape)]


def _block_product(x: _Inputs, attributes: Mapping[str, int]) -> list[TensorInfo]:
    shape, columns = x[0].shape, attributes.get("N" if attributes.get("transB", 1) else "K", -1)
    return [_tensor(x[0].dtype, (*shape[:-1], columns) if shape and columns >= 0 else None)]


def _gather_block_quantized(x: _Inputs, attributes: Mapping[str, int]) -> list[TensorInfo]:
    data, indices, bits = x[0].shape, x[1].shape, attributes.get("bits", 4)
    axis = attributes.get("gather_axis", 0)
    if not data or indices is None or not -len(data) <= axis < len(data) or bits not in (2, 4, 8):
        return [_tensor(x[2].dtype, None)]
    if x[0].dtype == np.uint8:  # each byte of the last axis holds several values
        data = (*data[:-1], _times(data[-1], 8 // bits))
    axis %= len(data)
    return [_tensor(x[2].dtype, (*data[:axis], *indices, *data[axis + 1 :]))]


def _group_query_attention(x: _Inputs, attributes: Mapping[str, int]) -> list[TensorInfo]:
    heads, groups = attributes.get("num_heads", 0), attributes.get("kv_num_heads", 0)
    if heads < 1 or groups < 1:
        return []
    rows, queries, width = _axes(x[0], 3)
    depth = _over(width, heads if 1 in x else heads + 2 * groups)
    # Two codes of a 4-bit cache share a byte.
    stored = _over(depth, 2) if attributes.get("kv_cache_bit_width") == 4 else depth
    present = _tensor(x[3 if 3 in x else 0].dtype, (rows, groups, None, stored))
    scores = _tensor(x[0].dtype, (rows, heads, queries, None))
    return [_tensor(x[0].dtype, (rows, queries, _times(depth, heads))), present, present, scores]


def _multi_head_attention(x: _Inputs, attributes: Mapping[str, int]) -> list[TensorInfo]:
    heads, dtype = attributes.get("num_heads", 0), x[0].dtype
    if heads < 1:
        return []
    rows, queries, width = _axes(x[0], 3)
    depth: Dimension = _over(width, heads)
    if 1 not in x:  # all three are packed into the first
        rows, queries, _, _, depth = _axes(x[0], 5)
    value_depth = _axes(x[2], 4)[3] or _over(_axes(x[2], 3)[2], heads) if 2 in x else depth
    return [
        _tensor(dtype, (rows, queries, _times(value_depth, heads))),
        _tensor(dtype, (rows, heads, None, depth)),
        _tensor(dtype, (rows, heads, None, value_depth)),
        _tensor(dtype, (rows, heads, queries, None)),
    ]


def _tokenizer(x: _Inputs, _: Mapping[str, int]) -> list[TensorInfo]:
    return [_tensor(np.dtype(object), x[0].shape and (*x[0].shape, None))]


def _murmur_hash(x: _Inputs, attributes: Mapping[str, int]) -> list[TensorInfo]:
    return [_tensor(np.dtype(np.uint32 if attributes.get("positive", 1) else np.int32), x[0].shape)]


def _tensor(dtype: np.dtype | None, shape: _Shape | None) -> TensorInfo:
    return TensorInfo("", dtype, shape)


def _axes(x: TensorInfo, rank: int) -> _Shape:
    return x.shape if x.shape is not None and len(x.shape) == rank else (None,) * rank


def _times(size: Dimension, factor: int) -> int | None:
    return size * factor if isinstance(size, int) else None


def _over(size: Dimension, parts: int) -> int | None:
    return size // parts if isinstance(size, int) else None


_RULES: Final[dict[tuple[str, str], _Rule]] = {
    (CONTRIB_DOMAIN, "GatherBlockQuantized"): _gather_block_quantized,
    (CONTRIB_DOMAIN, "GroupQueryAttention"): _group_query_attention,
    (CONTRIB_DOMAIN, "MatMulBnb4"): _block_product,
    (CONTRIB_DOMAIN, "MatMulNBits"): _block_product,
    (CONTRIB_DOMAIN, "MultiHeadAttention"): _multi_head_attention,
    (CONTRIB_DOMAIN, "MurmurHash3"): _murmur_hash,
    (CONTRIB_DOMAIN, "RotaryEmbedding"): _like_first,
    (CONTRIB_DOMAIN, "Tokenizer"): _tokenizer,
}
