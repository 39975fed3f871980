"""The rules for attention and rotary embedding, and for the calls that stand for them."""

from collections.abc import Iterable

from calrt_async.compiler import head_ops
from calrt_async.compiler.attention_ops import Append, Attend, AttendPages
from calrt_async.compiler.row_independence.facts import BatchAxis, Entangled, NodeFacts
from calrt_async.compiler.row_independence.rules import RULES, Rule, aligned, match
from calrt_async.ops.attention import Attention
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import sole_integer
from calrt_async.ops.group_query_attention import GroupQueryAttention
from calrt_async.ops.multi_head_attention import MultiHeadAttention
from calrt_async.ops.rotary import ContribRotaryEmbedding, RotaryEmbedding


def _by_rows(
    node: NodeFacts, rows: Iterable[int], *, spread: Iterable[int] = (), rank: int = 4
) -> BatchAxis:
    """The inputs in `rows` have theirs on axis 0, and those in `spread` broadcast to `rank`."""
    rows, spread = ([index for index in given if node.get(index)] for given in (rows, spread))
    node.require_fixed(but=(*rows, *spread))
    for index in rows:
        node.batch(index)
    operands = [(node[index], {0: 0}) for index in rows]
    batch = match(operands + [aligned(node[index], rank) for index in spread])
    if batch.axis:
        raise Entangled("its rows are not on its first axis")
    return batch


def _require_own_positions(node: NodeFacts, tokens: int, total: int) -> None:
    if tokens == sole_integer(node[total].type, "the total length"):
        raise Entangled("in a first prompt, all rows count from the first one's position")


def _group_query(node: NodeFacts) -> BatchAxis:
    if node.op.do_rotary and node.get(9):
        _require_own_positions(node, node.shape[1], total=6)
    return _by_rows(node, (0, 1, 2, 3, 4, 5, 9, 16), spread=(10,))


def _rotate(node: NodeFacts) -> BatchAxis:
    if node.get(4):
        _require_own_positions(node, node.shape[2], total=4)
    return _by_rows(node, (0, 3))


def _rotary(node: NodeFacts) -> BatchAxis:
    if node.get(3):
        return _by_rows(node, (0,), spread=(3,), rank=2)
    return _by_rows(node, (0,), spread=(1, 2), rank=3)


def _rotate_halves(node: NodeFacts) -> BatchAxis:
    batch = RULES["Add"](node)
    if not isinstance(batch, BatchAxis) or batch.axis == len(node.shape) - 1:
        raise Entangled("it works across the batch axis")
    return batch


def _append(node: NodeFacts) -> BatchAxis:
    is_blank = node[0].is_fixed and not node[0].type.shape[2]
    return _by_rows(node, (1, 2) if is_blank else (0, 1, 2))


def _pad_mask(node: NodeFacts) -> list[BatchAxis | None]:
    """Of the keys, it reads only how many there are."""
    if node.batch(1).axis or (node[0].batch and node.batch().axis == len(node.shape) - 1):
        raise Entangled("it works across the batch axis")
    return [node[0].batch]


def _band(node: NodeFacts) -> list[BatchAxis | None]:
    batch = _by_rows(node, range(4))
    return [batch if node.get(3) else None]


ATTENTION_RULES: dict[type[Operator], Rule] = {
    Attention: lambda node: _by_rows(node, (0, 1, 2, 4, 5, 6), spread=(3,)),
    GroupQueryAttention: _group_query,
    MultiHeadAttention: lambda node: _by_rows(node, (0, 1, 2, 4, 6, 7), spread=(5,)),
    RotaryEmbedding: _rotary,
    ContribRotaryEmbedding: lambda node: _by_rows(node, (0, 1) if node[1].type.rank > 1 else (0,)),
    Append: _append,
    Attend: lambda node: _by_rows(node, (0, 1, 2, 4, 5), spread=(3,)),
    AttendPages: lambda node: _by_rows(node, range(6)),
    head_ops.Band: _band,
    head_ops.CausalQueries: lambda node: _by_rows(node, (0, 1)),
    head_ops.CountKeys: lambda node: _by_rows(node, (0,)),
    head_ops.GroupQueries: lambda node: _by_rows(node, (0, 1, 2)),
    head_ops.JoinHeads: lambda node: _by_rows(node, (0,)),
    head_ops.PaddingBias: lambda node: _by_rows(node, (0, 2)),
    head_ops.PadMask: _pad_mask,
    head_ops.Rotate: _rotate,
    head_ops.RotateHalves: _rotate_halves,
    head_ops.SlideCache: _append,
    head_ops.SplitHeads: lambda node: _by_rows(node, (0,)),
}
