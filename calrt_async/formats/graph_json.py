"""A `Graph` as JSON, beside one block of bytes for its tensors. docs/calbin.md has the layout."""

import math
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from calrt_async.core.dtypes import ONNX_DTYPES, STRING
from calrt_async.core.graph import Graph, Node
from calrt_async.core.limits import MAX_NESTING, MAX_NODES, MAX_RANK, check_size
from calrt_async.core.tensors import ALIGNMENT, TensorInfo
from calrt_async.errors import ModelError

T = TypeVar("T")

_DTYPES = {"string" if dtype == STRING else dtype.name: dtype for dtype in ONNX_DTYPES.values()}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class GraphEncoder:
    """Encodes a graph, and then gives the bytes that its tensors refer to."""

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[int, np.ndarray]] = {}  # by identity, to store twins once
        self._size = 0

    def graph(self, graph: Graph) -> dict[str, Any]:
        computed = [name for node in graph.nodes for name in node.outputs]
        typed = [*(info.name for info in graph.inputs), *graph.captures, *computed]
        return {
            "name": graph.name,
            "inputs": [_encode_type(info) for info in graph.inputs],
            "outputs": [_encode_type(info) for info in graph.outputs],
            "constants": {name: self._tensor(value) for name, value in graph.constants.items()},
            "nodes": [self._node(node) for node in graph.nodes],
            "types": [_encode_type(graph.types[name]) for name in typed if name in graph.types],
        }

    def weights(self) -> Iterator[bytes | memoryview]:
        for _, array in self._arrays.values():
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            yield bytes(-array.nbytes % ALIGNMENT)

    def _node(self, node: Node) -> dict[str, Any]:
        return {
            "op_type": node.op_type,
            "inputs": node.inputs,
            "outputs": node.outputs,
            "attributes": {key: self._attribute(value) for key, value in node.attributes.items()},
            "name": node.name,
            "domain": node.domain,
            "opset": node.opset,
        }

    def _attribute(self, value: Any) -> Any:
        match value:
            case tuple():
                return [self._attribute(item) for item in value]
            case np.ndarray():
                return {"tensor": self._tensor(value)}
            case Graph():
                return {"graph": self.graph(value)}
            case TensorInfo():
                return {"type": _encode_type(value)}
            case float():
                return {"float": repr(float(value))}  # JSON's numbers have no infinity
        return value

    def _tensor(self, array: np.ndarray) -> dict[str, Any]:
        encoded: dict[str, Any] = {"dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape}
        if array.dtype == STRING:
            return encoded | {"strings": array.ravel().tolist()}
        if id(array) not in self._arrays:
            self._arrays[id(array)] = self._size, array
            self._size += array.nbytes + -array.nbytes % ALIGNMENT
        return encoded | {"offset": self._arrays[id(array)][0]}


class GraphDecoder:
    """Decodes a graph and checks it: a checksum says nothing of who wrote the file.

    JSON of the wrong form raises `KeyError`, `TypeError` or `ValueError`.
    """

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights
        self._node_count = 0

    def graph(self, encoded: Any, outer: ChainMap[str, None] | None = None) -> Graph:
        scope: ChainMap[str, None] = ChainMap() if outer is None else outer.new_child()
        if len(scope.maps) > MAX_NESTING + 1:
            raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
        inputs = tuple(map(_decode_type, expect(list, encoded["inputs"])))
        outputs = tuple(map(_decode_type, expect(list, encoded["outputs"])))
        constants = {k: self._tensor(v) for k, v in expect(dict, encoded["constants"]).items()}
        for name in (*(info.name for info in inputs), *constants):
            _define(name, scope)
        nodes = tuple(self._node(node, scope) for node in expect(list, encoded["nodes"]))
        for info in outputs:
            _require(info.name, scope)
        types = {info.name: info for info in map(_decode_type, expect(list, encoded["types"]))}
        types |= {name: TensorInfo(name, x.dtype, x.shape) for name, x in constants.items()}
        return Graph(inputs, outputs, nodes, constants, types, expect(str, encoded["name"]))

    def _node(self, encoded: Any, scope: ChainMap[str, None]) -> Node:
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise ModelError(f"the model has more than the limit of {MAX_NODES:,} nodes")
        attributes = expect(dict, encoded["attributes"])
        node = Node(
            expect(str, encoded["op_type"]),
            expect_list(str, encoded["inputs"]),
            expect_list(str, encoded["outputs"]),
            {key: self._attribute(value, scope) for key, value in attributes.items()},
            expect(str, encoded["name"]),
            expect(str, encoded["domain"]),
            _integer(encoded["opset"]),
        )
        for name in filter(None, node.inputs):
            _require(name, scope)
        for name in filter(None, node.outputs):
            _define(name, scope)
        return node

    def _attribute(self, encoded: Any, scope: ChainMap[str, None]) -> Any:
        match encoded:
            case list():
                return tuple(map(self._item, encoded))
            case {"graph": graph}:
                return self.graph(graph, scope)
        return self._item(encoded)

    def _item(self, encoded: Any) -> Any:
        match encoded:
            case str():
                return encoded
            case {"float": str(number)}:
                return float(number)
            case {"tensor": tensor}:
                return self._tensor(tensor)
            case {"type": info}:
                return _decode_type(info)
        return _integer(encoded)

    def _tensor(self, encoded: Any) -> np.ndarray:
        dtype, shape = _DTYPES[encoded["dtype"]], expect_list(int, encoded["shape"])
        check_size(shape, dtype.itemsize)
        if dtype == STRING:
            array = np.array(expect_list(str, encoded["strings"]), object)
        else:
            start = expect(int, encoded["offset"])
            stop = start + math.prod(shape) * dtype.itemsize
            if not 0 <= start <= stop <= len(self._weights):
                raise ValueError(f"bytes {start:,} to {stop:,} are outside the weights")
            data = self._weights[start:stop]
            array = data != 0 if dtype == np.bool_ else data.view(dtype)
        array.flags.writeable = False
        return array.reshape(shape)


def expect(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def expect_list(kind: type[T], value: Any) -> tuple[T, ...]:
    return tuple([expect(kind, item) for item in expect(list, value)])


def _integer(value: Any) -> int:
    if not -(1 << 63) <= expect(int, value) < 1 << 63:
        raise ValueError("an integer does not fit in 64 bits")
    return value


def _encode_type(info: TensorInfo) -> dict[str, Any]:
    dtype = None if info.dtype is None else _DTYPE_NAMES[info.dtype]
    flags = {flag: True for flag in ("sequence", "optional") if getattr(info, flag)}
    entries = {"map": [_DTYPE_NAMES[each] for each in info.map_of]} if info.map_of else {}
    return {"name": info.name, "dtype": dtype, "shape": info.shape, **flags, **entries}


def _decode_type(encoded: Any) -> TensorInfo:
    dtype, shape = encoded["dtype"], encoded["shape"]
    if shape is not None:
        shape = tuple(expect(list, shape))
        sizes = [extent for extent in shape if extent is not None and type(extent) is not str]
        if len(shape) > MAX_RANK or any(_integer(extent) < 0 for extent in sizes):
            raise ValueError("a type has an impossible shape")
    map_of = None
    if "map" in encoded:
        key, value = expect(list, encoded["map"])
        map_of = _DTYPES[key], _DTYPES[value]
    return TensorInfo(
        expect(str, encoded["name"]),
        None if dtype is None else _DTYPES[dtype],
        shape,
        sequence=expect(bool, encoded.get("sequence", False)),
        optional=expect(bool, encoded.get("optional", False)),
        map_of=map_of,
    )


def _define(name: str, scope: ChainMap[str, None]) -> None:
    if not name or name in scope:
        raise ValueError(f"{name!r} is defined twice, or is not a name")
    scope[name] = None


def _require(name: str, scope: ChainMap[str, None]) -> None:
    if name not in scope:
        raise ValueError(f"{name!r} is read before it is defined")
