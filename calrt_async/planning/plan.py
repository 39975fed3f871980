"""A plan: the steps for one set of input shapes. It is immutable, and shared by threads."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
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

JUMP, WINDOW = "jump", "window"
"""Kinds of step. A window that fails is a Slice with another shape than was planned for."""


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

    @cached_property
    def has_jumps(self) -> bool:
        return JUMP in self.costs.kinds

    def part_at(self, step: int) -> Stretch | NumpyStep:
        """The part of the schedule that has this step, from that step on."""
        part = self.schedule[bisect_right(self.schedule, step, key=itemgetter(0)) - 1]
        if isinstance(part, Stretch) and part.first < step:
            return Stretch(step, part.first + part.length - step)
        return part

    @property
    def nbytes(self) -> int:
        """About what the plan itself takes."""
        total = self.table.nbytes + self.literals.nbytes + 256 * len(self.nodes)
        for step in self.schedule:
            if type(step) is NumpyStep:
                arrays = [x for x in step.inputs if isinstance(x, np.ndarray) and x.base is None]
                total += sum([x.nbytes for x in arrays])
        return total


_NOTHING = np.empty(0)
NO_PLAN = Plan(
    table=_NOTHING, addresses=(), schedule=(), costs=Costs((), _NOTHING, _NOTHING, np.inf, False),
    nodes=(), literals=_NOTHING, arena_bytes=0, outputs=(), nanoseconds=np.inf, shareable=False,
)  # fmt: skip
"""What templates and caches keep for the inputs on which planning raised `NoPlan`."""
