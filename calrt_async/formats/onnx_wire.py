"""Cutting large weights out of serialised ONNX, so that protobuf never copies them.

Parsing a whole model would hold the GIL for as long as it takes to copy it, and double its memory.
Here only the messages that can hold a large tensor are walked. The tensor's data is replaced by an
`external_data` entry that says where in the file it lies.
"""

from collections.abc import Iterator
from typing import Final, NamedTuple

from calrt_async.core.limits import MAX_NESTING, MAX_NODES
from calrt_async.errors import ModelError

SPAN_KEY: Final = "calrt.span"
"""Its value is "field:start:stop": the TensorProto field that was cut, and its bytes' range."""

RAW_DATA: Final = 9
FLOAT_DATA: Final = 4
DOUBLE_DATA: Final = 10
_EXTERNAL_DATA: Final = 13

_LARGE_BYTES: Final = 1024
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

# For each kind of message, the field numbers that lead towards tensors.
_CHILDREN: Final = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# A message with more fields than this is a long list of numbers, which protobuf reads faster.
_MOST_FIELDS: Final = {"graph": 4 * MAX_NODES, "function": MAX_NODES, "model": MAX_NODES}
_MOST_FIELDS_ELSEWHERE: Final = 256


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    """Where the contents of a length-delimited field start; `stop` for any other field."""
    stop: int


def without_large_tensors(data: memoryview) -> bytes:
    """The serialised ModelProto `data`, with references in place of its large tensors' data."""
    return _strip(data, 0, len(data), "model", 0)


def _strip(data: memoryview, start: int, stop: int, kind: str, nesting: int) -> bytes:
    nesting += kind == "graph"
    if nesting > MAX_NESTING + 1:
        raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
    children = _CHILDREN[kind]
    most_fields = _MOST_FIELDS.get(kind, _MOST_FIELDS_ELSEWHERE)
    found = []
    for count, field in enumerate(_fields(data, start, stop)):
        if count > most_fields:
            return bytes(data[start:stop])
        if kind == "tensor":
            if field.number in (RAW_DATA, FLOAT_DATA, DOUBLE_DATA):
                found.append(field)
        elif field.number in children and field.stop - field.payload >= _LARGE_BYTES:
            found.append(field)
    if kind == "tensor" and (len(found) != 1 or found[0].payload == found[0].stop):
        return bytes(data[start:stop])  # protobuf knows how to merge data given in pieces

    pieces: list[bytes | memoryview] = []
    for field in found:
        pieces.append(data[start : field.start])
        if kind == "tensor":
            pieces.append(_reference(field))
        else:
            child = _strip(data, field.payload, field.stop, children[field.number], nesting)
            pieces.append(_delimited(field.number, child))
        start = field.stop
    return b"".join([*pieces, data[start:stop]])


def _fields(data: memoryview, position: int, stop: int) -> Iterator[_Field]:
    while position < stop:
        start = position
        tag, position = _read_varint(data, position, stop)
        wire_type, length = tag & 7, 0
        if wire_type == _DELIMITED:
            length, position = _read_varint(data, position, stop)
        elif wire_type == _VARINT:
            _, position = _read_varint(data, position, stop)
        elif wire_type in (_FIXED32, _FIXED64):
            position += 4 if wire_type == _FIXED32 else 8
        else:
            raise ModelError(f"not an ONNX model, or damaged at byte {start:,}")
        if position + length > stop:
            raise _overrun(start)
        yield _Field(tag >> 3, start, position, position + length)
        position += length


def _read_varint(data: memoryview, start: int, stop: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(start + 10, stop)):
        byte = data[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise _overrun(start)


def _overrun(position: int) -> ModelError:
    return ModelError(f"truncated, or not an ONNX model: the field at byte {position:,} has no end")


def _reference(field: _Field) -> bytes:
    span = f"{field.number}:{field.payload}:{field.stop}"
    entry = _delimited(1, SPAN_KEY.encode()) + _delimited(2, span.encode())
    return _delimited(_EXTERNAL_DATA, entry)


def _delimited(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
