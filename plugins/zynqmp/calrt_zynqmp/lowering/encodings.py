"""Quantized feature maps. The fabric holds the values that their codes stand for, in fp16."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from calrt_async.backend import Graph, Node, TensorInfo
from calrt_zynqmp.driver.formats import HALF_MAX
from calrt_zynqmp.lowering.saturation import Bounds
from calrt_zynqmp.lowering.site import Refusal

BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
KEEP_CODES = frozenset({"Concat", "Flatten", "MaxPool", "Reshape", "Resize", "Squeeze", "Upsample"})
"""These give the same result on values as on their codes."""
INTEGER_PRODUCTS = frozenset({"ConvInteger", "MatMulInteger"})

# Between these scales fp16 tells all codes apart, and holds twice their range.
_LEAST_SCALE, _MOST_SCALE = 2.0**-20, HALF_MAX / 512


class Encoding(NamedTuple):
    """A code stands for `(code - zero) * scale`."""

    scale: float
    zero: int | str
    """A name, if each request brings its own."""
    dtype: np.dtype

    @property
    def bounds(self) -> Bounds:
        codes, zero = np.iinfo(self.dtype), int(self.zero)
        low, high = ((code - zero) * self.scale for code in (codes.min, codes.max))
        return Bounds(low, high, slack=self.scale / 2)

    def decode(self, codes: np.ndarray, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return (codes.astype(np.float32) - self._zero(inputs)) * np.float32(self.scale)

    def encode(self, values: np.ndarray, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        codes = np.rint(np.divide(values, self.scale, dtype=np.float64)) + self._zero(inputs)
        return np.asarray(np.clip(codes, limits.min, limits.max), self.dtype)

    def _zero(self, inputs: Mapping[str, np.ndarray]) -> int:
        return inputs[self.zero].item() if isinstance(self.zero, str) else self.zero


def declared_by(
    node: Node, constants: Mapping[str, np.ndarray], types: Mapping[str, TensorInfo]
) -> dict[str, Encoding | None]:
    """How a node takes the codes that it reads and writes. None where the fabric cannot follow."""
    inputs = (*node.inputs, *[""] * 8)

    def encoding(codes: str, scale: str, zero: str) -> Encoding | None:
        step = constants.get(scale) if scale else np.array(1, np.float32)
        if step is None or step.size != 1 or step.dtype != np.float32:
            return None
        offset: int | str
        dtype: np.dtype | None
        if zero in constants:
            dtype, shape = constants[zero].dtype, constants[zero].shape
            offset = int(constants[zero].item()) if shape in ((), (1,)) and dtype in BYTES else ""
        elif zero:
            info = types.get(zero) or TensorInfo(zero, None, None)
            dtype, offset = info.dtype, zero if not scale and info.shape in ((), (1,)) else ""
        else:
            dtype, offset = types[codes].dtype if codes in types else None, 0
        if dtype is None or dtype not in BYTES or offset == "":
            return None
        fits = _LEAST_SCALE <= step.item() <= _MOST_SCALE
        return Encoding(step.item(), offset, dtype) if fits else None

    found: list[tuple[str, ...]] = []
    if node.op_type == "QuantizeLinear":
        found = [(node.outputs[0], *inputs[1:3])]
    elif node.op_type == "DequantizeLinear":
        found = [inputs[:3]]
    elif node.op_type in ("QLinearConv", "QLinearMatMul"):
        found = [inputs[:3], (node.outputs[0], *inputs[6:8])]
    elif node.op_type in INTEGER_PRODUCTS:
        found = [(inputs[0], "", inputs[2])]
    return {} if node.domain else {names[0]: encoding(*names) for names in found}


def find_encodings(
    graph: Graph,
    constants: Mapping[str, np.ndarray],
    types: Mapping[str, TensorInfo],
    *,
    is_part: bool,
) -> dict[str, Encoding]:
    """One encoding for each run of tensors that share their codes: the first that is declared.

    In a part, the node that declared it may be missing. Codes then stand for themselves.
    """
    runs: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.op_type in KEEP_CODES and not node.domain:
            maps = node.inputs if node.op_type == "Concat" else node.inputs[:1]
            if all(name in types and types[name].dtype in BYTES for name in maps):
                for name in (*maps, node.outputs[0]):
                    _join(runs, maps[0], name)

    def candidates() -> Iterator[tuple[str, Encoding | None]]:
        # An integer product comes last, as it can work with any scale.
        for node in sorted(graph.nodes, key=lambda node: node.op_type in INTEGER_PRODUCTS):
            with suppress(Refusal):  # of a scale that is itself a stored weight
                yield from declared_by(node, constants, types).items()
        for info in graph.inputs if is_part else ():
            if info.name in runs and info.dtype is not None:
                yield info.name, Encoding(1.0, 0, info.dtype)

    encodings: dict[str, Encoding] = {}
    for name, encoding in candidates():
        if encoding is not None and name not in encodings and name not in constants:
            encodings |= dict.fromkeys(runs.get(name, [name]), encoding)
    return encodings


def _join(runs: dict[str, list[str]], first: str, second: str) -> None:
    kept, other = runs.setdefault(first, [first]), runs.get(second, [second])
    if other is not kept:
        kept += other
        runs |= dict.fromkeys(other, kept)
