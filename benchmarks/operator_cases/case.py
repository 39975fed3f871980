"""How a case is written down, and the model that it stands for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

USUAL_OPSET = 21


class Data(NamedTuple):
    """An input that is made only when its case is built. A list of arrays is a sequence."""

    make: Callable[[np.random.Generator], Any]
    is_fed: bool = True


def normal(*shape: int, dtype: Any = np.float32) -> Data:
    return Data(lambda rng: rng.standard_normal(shape, np.float32).astype(dtype, copy=False))


def between(low: float, high: float, *shape: int) -> Data:
    return Data(lambda rng: low + (high - low) * rng.random(shape, np.float32))


def whole(stop: int, *shape: int, start: int = 0, dtype: Any = np.int64) -> Data:
    return Data(lambda rng: rng.integers(start, stop, shape).astype(dtype))


def flags(*shape: int) -> Data:
    return whole(2, *shape, dtype=bool)


def codes(*shape: int) -> Data:
    return whole(256, *shape, dtype=np.uint8)


def words(*shape: int) -> Data:
    return Data(lambda rng: np.char.add("w", rng.integers(0, 1000, shape).astype(str)).astype("O"))


def fed(value: Any) -> Data:
    return Data(lambda _: _as_array(value))


def fixed(data: Data) -> Data:
    return data._replace(is_fed=False)


def weights(*shape: int) -> Data:
    return fixed(between(-0.1, 0.1, *shape))


def signed_weights(*shape: int) -> Data:
    """Of 7 bits, as ONNX Runtime's sums saturate with more on some CPUs."""
    return fixed(whole(64, *shape, start=-64, dtype=np.int8))


class Case:
    """`title` is the operator, with its domain if it has one, and then what sets the case apart.

    An input is `Data`, None if it is omitted, or else a constant. `version` is the opset.
    The last `captured` inputs are read by subgraphs, and not by the node.
    """

    def __init__(
        self,
        title: str,
        *inputs: Any,
        outputs: int = 1,
        version: int = 0,
        captured: int = 0,
        **attributes: Any,
    ) -> None:
        self.title, self.operator = title, title.split()[0]
        self.domain, _, self.op_type = self.operator.rpartition(".")
        self._inputs, self._outputs, self._attributes = inputs, outputs, attributes
        self._version, self._listed = version, len(inputs) - captured

    def build(self) -> tuple[bytes, dict[str, Any]]:
        """The model, and its inputs."""
        rng, feed, constants = np.random.default_rng(0), {}, []
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self._inputs)]
        for name, x in zip(names, self._inputs, strict=True):
            if isinstance(x, Data) and x.is_fed:
                feed[name] = x.make(rng)
            elif x is not None:
                value = x.make(rng) if isinstance(x, Data) else _as_array(x)
                constants.append(numpy_helper.from_array(value, name))
        results = [f"y{index}" for index in range(self._outputs)]
        attributes = {
            key: value.make(rng) if isinstance(value, Data) else value
            for key, value in self._attributes.items()
        }
        listed = names[: self._listed]
        node = helper.make_node(self.op_type, listed, results, domain=self.domain, **attributes)
        inputs = [helper.make_value_info(name, _type_of(x)) for name, x in feed.items()]
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        graph = helper.make_graph([node], self.op_type, inputs, outputs, constants)
        opsets = {"": USUAL_OPSET, self.domain: self._version or self._default_opset()}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        model = helper.make_model(graph, ir_version=10, opset_imports=imports)
        return model.SerializeToString(), feed

    def _default_opset(self) -> int:
        """The usual one, or else the first that has the operator."""
        if self.domain:
            return 3 if self.domain == "ai.onnx.ml" else 1
        opsets = range(USUAL_OPSET, onnx.defs.onnx_opset_version() + 1)
        return next((n for n in opsets if onnx.defs.has(self.op_type, n)), USUAL_OPSET)


def _as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    is_plain_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
    return array.astype(np.float32) if is_plain_float else array


def _type_of(x: Any) -> onnx.TypeProto:
    if isinstance(x, list):
        return helper.make_sequence_type_proto(_type_of(x[0]))
    if isinstance(x, dict):
        key = onnx.TensorProto.STRING if isinstance(next(iter(x)), str) else onnx.TensorProto.INT64
        return helper.make_map_type_proto(key, _type_of(np.zeros((), np.float32)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
