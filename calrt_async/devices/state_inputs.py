"""Which of a model's inputs are a session's state, and what they hold at the start."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from calrt_async.core.graph import Graph
from calrt_async.core.steps import Carry
from calrt_async.core.tensors import Shape, TensorInfo
from calrt_async.errors import InputError

_PAST = "past_key_values"
_PRESENT = ("present", "present_key_values")
_LENGTH_LABEL = re.compile("past|seq|len", re.IGNORECASE)


class StateInput(NamedTuple):
    info: TensorInfo
    start: Shape | None
    """None if the model leaves that open."""
    batch_axis: int | None = None
    length_axis: int | None = None

    def zeros(self, sizes: Mapping[Any, int]) -> np.ndarray:
        """`sizes` has those of the named axes in the first step's other inputs."""
        if self.start is None or self.info.shape is None:
            raise InputError(
                f"the model does not declare the type of state input {self.info.name!r}, "
                "so the first step has to feed it"
            )
        shape = list(self.start)
        if self.batch_axis is not None:
            shape[self.batch_axis] = sizes.get(self.info.shape[self.batch_axis], 1)
        return np.zeros(shape, self.info.dtype)

    def nbytes(self, positions: int) -> int:
        shape = [positions if i == self.length_axis else n for i, n in enumerate(self.start or ())]
        return math.prod(shape) * np.dtype(self.info.dtype).itemsize


def find_state(graph: Graph, pairs: Any) -> tuple[Carry, list[StateInput]]:
    """`pairs` maps inputs to the outputs that feed them. With None, caches pair by name."""
    inputs, outputs = ({x.name: x for x in infos} for infos in (graph.inputs, graph.outputs))
    sources = _paired_by_name(graph) if pairs is None else pairs
    for name, source in sources.items():
        _check_pair(name, source, inputs, outputs)
    grown = _grown_axes(graph)
    states = [
        _describe(inputs[name], graph.types.get(sources[name] or ""), grown.get(name))
        for name in inputs
        if name in sources
    ]
    fed_back = set(sources.values())
    carry = Carry(
        sources={x.info.name: sources[x.info.name] for x in states},
        returned=tuple([name for name in outputs if name not in fed_back] or outputs),
        batch_axes={x.info.name: x.batch_axis for x in states if x.batch_axis is not None},
        settings=frozenset(name for name, x in inputs.items() if _is_fixed(x)),
        skips_blanks=pairs is None,
    )
    return carry, states


def _paired_by_name(graph: Graph) -> dict[str, str | None]:
    outputs = {info.name for info in graph.outputs}
    sources: dict[str, str | None] = {}
    for info in graph.inputs:
        if info.name.startswith(_PAST):
            twins = [prefix + info.name.removeprefix(_PAST) for prefix in _PRESENT]
            sources[info.name] = next((name for name in twins if name in outputs), None)
        elif info.name.startswith("past") and (twin := f"present{info.name[4:]}") in outputs:
            sources[info.name] = twin  # such as the state of a convolution, beside the cache
    if not any(sources.values()):
        raise InputError(
            f"the model has no {_PAST}.* input with a present.* output to match: say which output "
            f"feeds which input, as in session({{'state': 'next_state'}}); {_choices(graph)}"
        )
    return sources


def _choices(graph: Graph) -> str:
    inputs, outputs = ([x.name for x in infos[:12]] for infos in (graph.inputs, graph.outputs))
    return f"its inputs include {inputs}, and its outputs {outputs}"


def _check_pair(
    name: Any, source: Any, inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]
) -> None:
    if name not in inputs:
        raise InputError(f"the state {name!r} is none of the model's inputs: {list(inputs)[:12]}")
    if source is not None and source not in outputs:
        raise InputError(f"{source!r} is none of the model's outputs: {list(outputs)[:12]}")
    x, y = inputs[name], inputs[name] if source is None else outputs[source]
    for info in (x, y):
        if info.sequence or info.optional or (info.dtype is not None and info.dtype.hasobject):
            raise InputError(f"{info.name!r} cannot be state: it is not a tensor of numbers")
    if x.dtype is not None and y.dtype is not None and x.dtype != y.dtype:
        raise InputError(f"output {source!r} is {y.dtype}, and cannot feed {x.dtype} {name!r}")


def _grown_axes(graph: Graph) -> dict[str, int]:
    """For the values that something is appended to, along which axis."""
    axes = {}
    for node in graph.walk():
        if node.op_type == "Concat":
            axes.update(dict.fromkeys(node.inputs, node.attributes.get("axis", 1)))
        elif node.op_type.endswith("Attention"):
            axes.update(dict.fromkeys(node.inputs, -2))
    return axes


def _describe(info: TensorInfo, source: TensorInfo | None, grown: int | None) -> StateInput:
    if info.shape is None or info.dtype is None:
        return StateInput(info, None)
    shape = info.shape
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    lengths = [axis for axis in dynamic if _LENGTH_LABEL.search(str(shape[axis] or ""))]
    if grown is not None and shape:
        lengths.insert(0, grown % len(shape))
    length_axis = next((axis for axis in lengths if axis in dynamic), None)
    batch_axis = next((axis for axis in dynamic if axis != length_axis), None)
    inferred = source.shape if source and len(source.shape or ()) == len(shape) else None
    start = []
    for axis, size in enumerate(shape):
        if axis in dynamic and axis not in (batch_axis, length_axis):
            size = inferred[axis] if inferred else None
            if length_axis is None and not isinstance(size, int):
                length_axis = axis
        start.append(size if isinstance(size, int) else int(axis == batch_axis))
    return StateInput(info, tuple(start), batch_axis, length_axis)


def _is_fixed(info: TensorInfo) -> bool:
    return info.shape is not None and all(isinstance(size, int) for size in info.shape)
