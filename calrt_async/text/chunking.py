"""How a stream's tokens may be cut into steps, so that the answer is that of a single pass."""

import math
from collections.abc import Iterator

import attrs
import numpy as np

from calrt_async.core.graph import Graph

_TOKENS_FOR_A_STEP = 8
"""About so many of a prompt's tokens cost as much as a step of one."""


@attrs.frozen
class Chunking:
    takes_chunks: bool = True
    """Whether a step that follows a cache may have several tokens."""
    turning_length: float = math.inf
    """Past it, the model encodes all positions in another way, so that earlier keys are void."""

    def suits(self, cached: int, length: int) -> bool:
        """Whether a stream of `length` tokens can use a cache that was made for `cached`."""
        return (cached > self.turning_length) == (length > self.turning_length)

    def is_worth_reusing(self, seen: int, length: int) -> bool:
        """Whether to go on from a state, and not from the start."""
        rest = length - seen
        if self.takes_chunks or rest == 1:
            return True
        return self.suits(seen + 1, length) and rest * _TOKENS_FOR_A_STEP <= length

    def next_count(self, seen: int, length: int, wished: int) -> int:
        """The tokens for the next step, which may have to be more than `wished`."""
        if not self.takes_chunks:
            return 1 if seen else length
        if not self.suits(seen + wished, length) and length > self.turning_length:
            return int(self.turning_length) + 1 - seen
        return min(length - seen, wished)


def turning_length(graph: Graph) -> float:
    """Long-context models pick other rotary tables once the length is greater than a constant."""
    return min(_lengths_that_pick_tables(graph), default=math.inf)


def _lengths_that_pick_tables(graph: Graph) -> Iterator[int]:
    makers = {name: node for node in graph.nodes for name in node.outputs}
    for node in graph.nodes:
        if node.op_type != "If" or not graph.constants.keys() >= {*node.reads[1:]}:
            continue
        test = makers.get(node.inputs[0])
        if test is not None and test.op_type == "Greater":
            bound = graph.constants.get(test.inputs[1])
            if isinstance(bound, np.ndarray) and bound.size == 1 and bound.dtype.kind == "i":
                yield max(bound.item(), 0)
