"""Proves from the graph that requests can be joined along axis 0 without changing any answer."""

import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from calrt_async.compiler.row_independence.facts import BatchAxis, Fact
from calrt_async.compiler.row_independence.proof import draft_of, follow, refusal
from calrt_async.core.graph import Graph
from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.errors import CalrtError, InputError, ModelError
from calrt_async.ops.registry import OperatorRegistry

log = logging.getLogger(__name__)

_CACHED_SHAPES = 4096
_TRIAL_EXTENTS = (64, 48, 224, 1)  # for dynamic axes, until the model accepts one

_RowTypes = tuple[tuple[np.dtype, Shape], ...]


class RowIndependence:
    """Raises `UnsupportedError`, with the reason, for a graph whose rows may affect each other."""

    def __init__(self, graph: Graph, operators: OperatorRegistry) -> None:
        for info in graph.inputs:
            _require_batch_axis(info)
        self._graph = graph
        self._draft = draft_of(graph, operators)
        self._holds = lru_cache(_CACHED_SHAPES)(self._try)
        # The reasons to refuse hardly depend on the other axes, so any shape that runs shows them.
        # If none of these does, `holds_for` alone decides.
        for extent in _TRIAL_EXTENTS:
            try:
                if (trial := _trial_types(graph, extent)) is not None:
                    self._prove(trial)
                break
            except (ModelError, InputError):
                continue

    def holds_for(self, inputs: Sequence[np.ndarray]) -> bool:
        """Whether requests whose rows have the types of these may be joined."""
        return self._holds(tuple((x.dtype, x.shape[1:]) for x in inputs))

    def _try(self, row_types: _RowTypes) -> bool:
        try:
            self._prove(row_types)
        except CalrtError as error:
            log.info("rows of shapes %s run unmerged: %s", [row for _, row in row_types], error)
            return False
        return True

    def _prove(self, row_types: _RowTypes) -> None:
        rows = [Fact(TensorType(dtype, (1, *shape)), BatchAxis(0)) for dtype, shape in row_types]
        for info, fact in zip(self._graph.outputs, follow(self._draft, rows), strict=True):
            if fact.batch != BatchAxis(0) or fact.type.shape[0] != 1 or fact.slope is not None:
                makers = [node.label for node in self._graph.nodes if info.name in node.outputs]
                subject = " of ".join([f"output {info.name!r}", *makers])
                raise refusal(subject, "its axis 0 does not hold one independent result a row")


def _require_batch_axis(info: TensorInfo) -> None:
    subject = f"input {info.name!r}"
    if info.sequence or info.optional or info.shape == ():
        raise refusal(subject, "it is not a tensor with a batch axis")
    if info.shape and isinstance(info.shape[0], int):
        raise refusal(subject, f"its axis 0 is fixed at {info.shape[0]}")


def _trial_types(graph: Graph, extent: int) -> _RowTypes | None:
    types = []
    for info in graph.inputs:
        if info.dtype is None or info.shape is None:
            return None
        shape = [size if isinstance(size, int) else extent for size in info.shape[1:]]
        types.append((info.dtype, tuple(shape)))
    return tuple(types)
