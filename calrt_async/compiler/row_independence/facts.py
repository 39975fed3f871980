"""What is known about a value for a batch of any size, stated by its form for a single row."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from calrt_async.core.tensors import Shape, TensorType


class Entangled(Exception):
    """A node may let one row's result depend on the other rows, or on their number."""


class BatchAxis(NamedTuple):
    """Where the rows lie: `axis` is [outer, batch, inner] flattened, as after merging heads."""

    axis: int
    inner: int = 1

    def at(self, axis: int) -> "BatchAxis":
        return BatchAxis(axis, self.inner)


@attrs.frozen(eq=False)
class Fact:
    """With a `batch` axis, each row's part is what it would be alone. Without, all rows share it.

    `slope` marks the exceptions, which may only ever serve as sizes and indices. Without `batch`
    the value grows by it with each row in the batch, like the output of Shape. With `batch` it
    grows from each row's part to the next, like the output of Range over the batch.
    """

    type: TensorType
    """In a batch of one row."""
    batch: BatchAxis | None = None
    slope: np.ndarray | None = None
    spoiled_by: str | None = None
    """The node that made the elements depend on the batch in some other way. The shape is sound."""

    @property
    def is_fixed(self) -> bool:
        return self.batch is None and self.slope is None and self.spoiled_by is None


@attrs.frozen
class NodeFacts:
    """One node: the facts about its inputs, and the shape of its first output for a single row."""

    op: Any
    """Each rule knows the class, and so the attributes, of the operators that it serves."""
    inputs: list[Fact | None]
    shape: Shape

    @property
    def types(self) -> list[TensorType | None]:
        return [fact.type if fact else None for fact in self.inputs]

    def get(self, index: int) -> Fact | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def __getitem__(self, index: int) -> Fact:
        fact = self.get(index)
        if fact is None:
            raise Entangled(f"it has no input {index}")
        return fact

    def require_fixed(self, *, but: tuple[int, ...]) -> None:
        for index, fact in enumerate(self.inputs):
            if fact and index not in but and not fact.is_fixed:
                raise Entangled(f"its input {index} depends on the batch")

    def batch(self, index: int = 0) -> BatchAxis:
        batch = self[index].batch
        if batch is None:
            raise Entangled(f"its input {index} is shared by all rows, but others are not")
        return batch
