"""Between ONNX's descriptions of types and `TensorInfo`."""

import numpy as np
import onnx
from onnx import helper

from calrt_async.core.dtypes import ONNX_NUMBERS, from_onnx
from calrt_async.core.limits import MAX_RANK
from calrt_async.core.tensors import Dimension, TensorInfo
from calrt_async.errors import ModelError

# What exporters write for a dimension that is dynamic but has no name.
_NAMELESS = frozenset({"", "?", "-1", "None"})


def text(value: str | bytes) -> str:
    """A protobuf string field, which comes back as bytes if it is not UTF-8."""
    if isinstance(value, bytes):
        raise ModelError(f"the name {value[:80]!r} is not valid UTF-8")
    return value


def read_dtype(code: int) -> np.dtype:
    if code <= onnx.TensorProto.UNDEFINED:
        raise ModelError("a tensor has no element type")
    return from_onnx(code)


def read_type(name: str, proto: onnx.TypeProto) -> TensorInfo:
    """Maps, and anything else that is not made of tensors, have neither dtype nor shape."""
    optional = proto.HasField("optional_type")
    if optional:
        proto = proto.optional_type.elem_type
    sequence = proto.HasField("sequence_type")
    if sequence:
        proto = proto.sequence_type.elem_type
    if (value := proto.map_type.value_type.tensor_type.elem_type) and proto.map_type.key_type:
        map_of = read_dtype(proto.map_type.key_type), read_dtype(value)
        return TensorInfo(name, None, None, sequence=sequence, optional=optional, map_of=map_of)
    tensor = proto.tensor_type
    dtype = read_dtype(tensor.elem_type) if tensor.elem_type else None
    shape = None
    if tensor.HasField("shape"):
        dimensions = tensor.shape.dim
        if len(dimensions) > MAX_RANK:
            raise ModelError(f"{name!r} has rank {len(dimensions)}; the limit is {MAX_RANK}")
        shape = tuple(map(_read_dimension, dimensions))
    return TensorInfo(name, dtype, shape, sequence=sequence, optional=optional)


def write_type(info: TensorInfo) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if info.dtype is not None:
        proto = helper.make_tensor_type_proto(ONNX_NUMBERS[info.dtype], info.shape)
    elif info.map_of is not None:
        key, value = (ONNX_NUMBERS[dtype] for dtype in info.map_of)
        proto = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, ()))
    if info.sequence:
        proto = helper.make_sequence_type_proto(proto)
    if info.optional:
        proto = helper.make_optional_type_proto(proto)
    return proto


def _read_dimension(proto: onnx.TensorShapeProto.Dimension) -> Dimension:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return None if proto.dim_param in _NAMELESS else text(proto.dim_param)
