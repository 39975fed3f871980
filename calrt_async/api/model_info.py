"""What a model says about itself, and how much memory it needs."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import attrs

from calrt_async._version import __version__
from calrt_async.backend.types import API_VERSION
from calrt_async.core.graph import ModelSource
from calrt_async.core.tensors import TensorInfo, TensorType
from calrt_async.errors import ModelError, UnsupportedError


@attrs.frozen(kw_only=True)
class ModelInfo:
    """A model's description. Text that its file does not give is empty."""

    name: str
    date: str
    """The model's "date" metadata; for a calbin without one, when the calbin was made."""
    revision: str
    producer: str
    """The program that exported the ONNX."""
    tool_version: str
    """The release of calrt-async that compiled the model: this one, or a calbin's maker."""
    api_version: int
    """The version of the backend API."""
    node_count: int
    """With the nodes of subgraphs and of expanded functions, and without constants."""
    parameter_bytes: int
    activation_bytes: int | None
    """The arena that one request needs. None unless the model is compiled for fixed shapes."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    csrs: tuple[str, ...]
    metadata: Mapping[str, str]


def describe_model(
    source: ModelSource, measure: Callable[[Sequence[TensorType]], int | None] | None = None
) -> ModelInfo:
    """`measure` gives the arena's size for input types; it is asked only if those are fixed."""
    graph, metadata = source.graph, source.metadata
    nodes = list(graph.walk())
    graphs = [graph, *(body for node in nodes for body in node.subgraphs.values())]
    types = [fixed for info in graph.inputs if (fixed := _fixed_type(info)) is not None]
    activation_bytes = None
    if measure is not None and len(types) == len(graph.inputs):
        try:
            activation_bytes = measure(types)
        except (UnsupportedError, ModelError):
            activation_bytes = None  # shapes inside depend on the data, or no request can run
    return ModelInfo(
        name=source.name,
        date=metadata.get("date", ""),
        revision=metadata.get("revision", ""),
        producer=metadata.get("producer", ""),
        tool_version=metadata.get("calrt_version", __version__),
        api_version=API_VERSION,
        node_count=len(nodes),
        parameter_bytes=sum(value.nbytes for g in graphs for value in g.constants.values()),
        activation_bytes=activation_bytes,
        inputs=graph.inputs,
        outputs=graph.outputs,
        csrs=source.csrs,
        metadata=MappingProxyType(dict(metadata)),
    )


def _fixed_type(info: TensorInfo) -> TensorType | None:
    """The one type that a declared tensor can have, if there is only one."""
    if info.dtype is None or info.shape is None or info.sequence or info.optional:
        return None
    shape = tuple(extent for extent in info.shape if isinstance(extent, int))
    return TensorType(info.dtype, shape) if shape == info.shape else None
