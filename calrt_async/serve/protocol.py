"""The messages of the Open Inference Protocol (KServe v2), apart from any HTTP machinery."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import attrs
import numpy as np
import pydantic
import pydantic_core

from calrt_async.core.limits import MAX_RANK, check_size
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.serve import maps, tensor_data
from calrt_async.serve.documents import LONGEST_JSON_NUMBER, first_fault, json_object, read_json

MODEL_VERSION = "1"
"""A name stands for one model, but clients often ask for a version all the same."""

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

# Ignoring these, as other unknown parameters are, would answer a question that was not asked.
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region")
_TENSOR_LIST = pydantic.Field(max_length=10_000, fail_fast=True)


class _Message(pydantic.BaseModel, strict=True):
    pass


class _Parameters(_Message, extra="allow"):
    binary_data_size: pydantic.NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False

    @pydantic.model_validator(mode="after")
    def _refuse_other_extensions(self) -> "_Parameters":
        for name in _UNSUPPORTED_PARAMETERS:
            if getattr(self, name, None):
                raise UnsupportedError(f"the parameter {name!r} is not supported")
        return self


class _Input(_Message):
    name: str
    shape: Annotated[
        list[Annotated[int, pydantic.Field(ge=0, lt=1 << 64)]],
        pydantic.Field(max_length=MAX_RANK, fail_fast=True),
    ]
    datatype: str
    parameters: _Parameters | None = None
    data: pydantic.InstanceOf[list] | None = None  # checked later, and too long to copy


class _Output(_Message):
    name: str
    parameters: _Parameters | None = None


class _Request(_Message):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: Annotated[list[_Input], _TENSOR_LIST]
    outputs: Annotated[list[_Output], _TENSOR_LIST] | None = None


@attrs.frozen
class Reply:
    """What a request asks to have back."""

    id: str | None
    binary: Mapping[str, bool]
    """For each wanted output, in order, whether it goes as raw bytes."""


def model_metadata(
    name: str, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> dict[str, Any]:
    """Describe a model, or raise `UnsupportedError` if the protocol cannot carry its values."""
    return {
        "name": name,
        "versions": [MODEL_VERSION],
        "platform": "onnx_onnxv1",
        "inputs": [_tensor_metadata(info) for info in inputs],
        "outputs": [_tensor_metadata(info) for info in outputs],
    }


def _tensor_metadata(info: TensorInfo) -> dict[str, Any]:
    if info.map_of:
        return {"name": info.name, "datatype": "BYTES", "shape": [-1 if info.sequence else 1]}
    if info.sequence:
        raise UnsupportedError(f"{info.name!r} is a sequence; the protocol carries only tensors")
    datatype = "UNKNOWN" if info.dtype is None else tensor_data.datatype_of(info.name, info.dtype)
    # The protocol has no way to say that even the rank is open.
    declared = (None,) if info.shape is None else info.shape
    shape = [extent if isinstance(extent, int) else -1 for extent in declared]
    return {"name": info.name, "datatype": datatype, "shape": shape}


def decode_request(
    body: bytes,
    json_length: int | None,
    outputs: Sequence[TensorInfo],
    declared_inputs: Sequence[TensorInfo] = (),
) -> tuple[dict[str, Any], Reply]:
    """Read an inference request. Binary inputs come back as views of `body`."""
    if json_length is None:
        json_length = len(body)
    if json_length > len(body):
        raise InputError(
            f"{JSON_LENGTH_HEADER} is {json_length}, past the body's {len(body)} bytes"
        )
    view = memoryview(body)
    request = _parse(body, json_length)
    reply = _read_reply(request, [info.name for info in outputs])
    infinities = body.find(b"Infinity", 0, json_length) >= 0
    feed: dict[str, Any] = _read_inputs(request.inputs, view[json_length:], infinities)
    if infinities:
        # Parsed, 1e999 is the same as Infinity. With that word gone, only overflows are infinite.
        header = body[:json_length].replace(b"-Infinity", b"NaN").replace(b"Infinity", b"NaN")
        del request
        inputs = _parse(header).inputs
        for tensor, name in zip(inputs, feed, strict=True):
            tensor.name = name
        _read_inputs(inputs, view[json_length:], infinities=False)
    for info in declared_inputs:
        if info.map_of and info.name in feed:
            feed[info.name] = maps.read_maps(feed[info.name], info)
    return feed, reply


def _parse(body: bytes, length: int | None = None) -> _Request:
    document = read_json(body, length, "; send tensors flat, or as binary data")
    try:
        return _Request.model_validate(document)
    except pydantic.ValidationError as error:
        way, problem = first_fault(error)
        raise InputError(f"{'.'.join(map(str, ('request', *way)))}: {problem}") from None


def _read_reply(request: _Request, known: Sequence[str]) -> Reply:
    default = request.parameters is not None and request.parameters.binary_data_output
    if not request.outputs:
        return Reply(request.id, dict.fromkeys(known, default))
    binary = {}
    for output in request.outputs:
        if output.name not in known:
            raise InputError(f"there is no output {output.name!r}; the model has {list(known)}")
        choice = output.parameters.binary_data if output.parameters else None
        binary[output.name] = default if choice is None else choice
    return Reply(request.id, binary)


def _read_inputs(
    inputs: Sequence[_Input], binary: memoryview, infinities: bool
) -> dict[str, np.ndarray]:
    feed = {}
    for tensor in inputs:
        if tensor.name in feed:
            raise InputError(f"input {tensor.name!r} is given twice")
        try:
            feed[tensor.name], binary = _read_input(tensor, binary, infinities)
        except (InputError, ModelError) as error:
            raise InputError(f"input {tensor.name!r}: {error}") from None
    if binary:
        raise InputError(f"{len(binary)} bytes at the end of the body belong to no input")
    return feed


def _read_input(
    tensor: _Input, binary: memoryview, infinities: bool
) -> tuple[np.ndarray, memoryview]:
    """Return the input's array, and the binary data that is left for later inputs."""
    dtype = tensor_data.DTYPES.get(tensor.datatype.upper())
    if dtype is None:
        raise InputError(f"datatype {tensor.datatype!r} is none of {', '.join(tensor_data.DTYPES)}")
    shape = tuple(tensor.shape)
    check_size(shape, dtype.itemsize)
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    if size is None:
        if tensor.data is None:
            raise InputError("it has neither data nor the parameter binary_data_size")
        return tensor_data.from_json(tensor.data, dtype, shape, infinities=infinities), binary
    if tensor.data:
        raise InputError("it has both data and the parameter binary_data_size")
    if size > len(binary):
        raise InputError(
            f"binary_data_size is {size}, but {len(binary)} bytes are left in the body"
        )
    return tensor_data.from_binary(binary[:size], dtype, shape), binary[size:]


def encoding_bytes(outputs: Mapping[str, Any], reply: Reply) -> int:
    """The most that the outputs and their encoded form take together, the text of strings aside."""
    total = 0
    for name, array in outputs.items():
        if isinstance(array, np.ndarray):
            total += array.nbytes
            if name in reply.binary:
                total += array.nbytes if reply.binary[name] else array.size * LONGEST_JSON_NUMBER
        elif maps.are_maps(array):
            total += 2 * maps.text_bytes(array)
    return total


def encode_response(
    model_name: str, outputs: Mapping[str, Any], reply: Reply
) -> tuple[bytes, int | None]:
    """Return the body and, if binary data follows the JSON in it, the length of that JSON."""
    tensors, blocks = [], []
    for name, binary in reply.binary.items():
        array = outputs[name]
        if array is None:  # an optional output that this run did not make
            continue
        if maps.are_maps(array):
            array = maps.as_texts(array)
        if not isinstance(array, np.ndarray):
            raise UnsupportedError(f"{name!r} is a sequence; the protocol carries only tensors")
        datatype = tensor_data.datatype_of(name, array.dtype)
        fields = {"name": name, "datatype": datatype, "shape": array.shape}
        if binary:
            blocks.append(tensor_data.to_binary(array))
            parameters = {"binary_data_size": len(blocks[-1])}
            tensors.append(pydantic_core.to_json(fields | {"parameters": parameters}))
        else:
            tensors.append(json_object(fields, b"data", tensor_data.to_json(array)))
    envelope = {"model_name": model_name, "model_version": MODEL_VERSION}
    if reply.id is not None:
        envelope["id"] = reply.id
    header = json_object(envelope, b"outputs", b"[%b]" % b",".join(tensors))
    return b"".join([header, *blocks]), len(header) if blocks else None
