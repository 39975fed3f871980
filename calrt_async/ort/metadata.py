"""What a session says about its model, in ONNX Runtime's words."""

from collections.abc import Iterable, Mapping

import attrs
import numpy as np
import onnx

from calrt_async.core.dtypes import ONNX_NUMBERS
from calrt_async.core.tensors import Dimension, TensorInfo

_NO_VERSION = 2**63 - 1


@attrs.frozen(eq=False)
class NodeArg:
    """An input or an output."""

    name: str
    type: str
    """Such as "tensor(float)" or "seq(map(int64,tensor(float)))"."""
    _shape: tuple[Dimension, ...] = attrs.field(repr=False)

    @property
    def shape(self) -> list[Dimension]:
        """Empty if the rank is unknown. The list is the caller's, who often fills in its gaps."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@attrs.define(eq=False, kw_only=True)
class ModelMetadata:
    """The free text of a model's file."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def read_metadata(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=_text(model.producer_name),
        graph_name=_text(model.graph.name),
        domain=_text(model.domain),
        description=_text(model.doc_string),
        graph_description=_text(model.graph.doc_string),
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={_text(x.key): _text(x.value) for x in model.metadata_props},
    )


def node_args(
    infos: Iterable[TensorInfo],
    values: Iterable[onnx.ValueInfoProto],
    inferred: Mapping[str, TensorInfo],
) -> tuple[NodeArg, ...]:
    """As in ONNX Runtime, what was inferred refines what the file's `values` declare."""
    dimensions = {value.name: value.type.tensor_type.shape.dim for value in values}
    args = []
    for info in infos:
        shape = () if info.sequence else info.shape or ()
        # The reader takes a name such as "?" for none, but ONNX Runtime reports it.
        labels = tuple(each.dim_param or None for each in dimensions[info.name])
        for other in labels, inferred.get(info.name, info).shape or ():
            if len(other) == len(shape):
                shape = tuple(map(_merged, shape, other))
        args.append(NodeArg(info.name, type_name(info), shape))
    return tuple(args)


def type_name(info: TensorInfo) -> str:
    if info.map_of is None:
        name = f"tensor({_element_name(info.dtype)})"
    else:
        name = "map({},tensor({}))".format(*map(_element_name, info.map_of))
    name = f"seq({name})" if info.sequence else name
    return f"optional({name})" if info.optional else name


def _element_name(dtype: np.dtype | None) -> str:
    return onnx.TensorProto.DataType.Name(0 if dtype is None else ONNX_NUMBERS[dtype]).lower()


def _merged(declared: Dimension, inferred: Dimension) -> Dimension:
    if isinstance(inferred, int):
        return None if isinstance(declared, int) and declared != inferred else inferred
    return inferred if declared is None else declared


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")
