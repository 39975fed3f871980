"""A plan: the steps for one set of input shapes. It is immutable, and shared by threads."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from calrt_async.core.graph import Node
from calrt_async.core.tensors import TensorType
from calrt_async.ops.base import Operator
from calrt_async.planning.costs import Costs
from calrt_async.planning.strides import View

ARENA, WEIGHTS, LITERALS, FIRST_INPUT = range(4)
"""The regions that addresses refer to. After the inputs come the outputs."""

IMMEDIATE_SIZE = 8
"""Constants this small are known by value, and live in the plan."""


class StepInfo(NamedTuple):
    name: str
    """Of the node that the step stands for; if several were fused, of the one that leads them."""
    kind: str
    """"conv", "matmul", "attention", "elementwise", "copy", "numpy" and so on."""
    flops: int
    nbytes: int
    """Read and written."""


class Work(Protocol):
    """One plan that ran. The same object comes back for the same shapes; it can be a weak key."""

    @property
    def steps(self) -> Sequence[StepInfo]: ...


class NumpyCall(NamedTuple):
    op: Operator
    inputs: Sequence[View | None]
    outputs: Sequence[View]


class Step(NamedTuple):
    """A step as lowering describes it, apart from any node or place."""

    kind: str
    flops: int
    nbytes: int
    words: int
    tasks: int
    numpy: NumpyCall | None


class Stretch(NamedTuple):
    """Consecutive native steps."""

    first: int
    length: int


class Place(NamedTuple):
    """A tensor in a region."""

    region: int
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class NumpyStep(NamedTuple):
    first: int
    op: Operator
    inputs: Sequence[Place | np.ndarray | None]
    outputs: Sequence[Place]


@attrs.frozen(eq=False)
class Plan:
    table: np.ndarray
    addresses: Sequence[int]
    """Of each step in `table`."""
    schedule: Sequence[Stretch | NumpyStep]
    costs: Costs
    nodes: Sequence[Node]
    """For each step, to name in errors."""
    literals: np.ndarray
    """Small constants that depend on the shapes."""
    arena_bytes: int
    outputs: tuple[TensorType, ...]
    nanoseconds: float
    """A rough estimate for one thread; infinite if there are numpy steps."""
    shareable: bool
    """Whether waking other threads is worth it."""

    @cached_property
    def steps(self) -> Sequence[StepInfo]:
        return [
            StepInfo(node.name or node.outputs[0], kind, int(flops), int(nbytes))
            for node, kind, flops, nbytes in zip(self.nodes, *self.costs[:3], strict=True)
        ]

    @property
    def nbytes(self) -> int:
        """About what the plan itself takes."""
        total = self.table.nbytes + self.literals.nbytes + 256 * len(self.nodes)
        for step in self.schedule:
            if type(step) is NumpyStep:
                arrays = [x for x in step.inputs if isinstance(x, np.ndarray) and x.base is None]
                total += sum([x.nbytes for x in arrays])
        return total
