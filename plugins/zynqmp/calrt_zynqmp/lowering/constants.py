"""A graph's constants, together with the weights that it stores as codes."""

from collections.abc import Iterator, Mapping

import numpy as np

from calrt_async.backend import Graph, Node
from calrt_zynqmp.lowering.site import Refusal, require


class Constants(Mapping[str, np.ndarray]):
    """A stored weight is worked out when it is asked for, which may raise `Refusal`."""

    def __init__(self, graph: Graph) -> None:
        self._plain = graph.constants
        self.makers: dict[str, Node] = {}
        """For each stored weight, its DequantizeLinear, or a Transpose or Reshape after that."""
        for node in graph.nodes:
            moves = node.op_type in ("Transpose", "Reshape") and node.inputs[0] in self.makers
            makes = moves or node.op_type == "DequantizeLinear"
            if makes and not node.domain and all(name in self for name in node.reads):
                self.makers[node.outputs[0]] = node

    def scales_of(self, name: str) -> np.ndarray:
        node = self.makers[name]
        is_source = node.op_type == "DequantizeLinear"
        return self[node.inputs[1]] if is_source else self.scales_of(node.inputs[0])

    def __contains__(self, name: object) -> bool:
        return name in self._plain or name in self.makers

    def __iter__(self) -> Iterator[str]:
        return iter((*self._plain, *self.makers))

    def __len__(self) -> int:
        return len(self._plain) + len(self.makers)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.makers:
            return self._plain[name]
        node = self.makers[name]
        x, *others = (self[name] for name in node.reads)
        attribute = node.attributes.get
        if node.op_type == "DequantizeLinear":
            require(attribute("output_dtype", 0) in (0, 1), "its weights must be float32")
            zero = others[1] if len(others) > 1 else None
            return dequantize(x, others[0], zero, attribute("axis", 1), attribute("block_size", 0))
        try:
            if node.op_type == "Transpose":
                return x.transpose(attribute("perm"))
            return x.reshape([n or x.shape[axis] for axis, n in enumerate(others[0].tolist())])
        except (ValueError, IndexError, TypeError) as error:
            raise Refusal(f"{node.label} does not fit its weights") from error


def dequantize(
    codes: np.ndarray, scale: np.ndarray, zero: np.ndarray | None, axis: int, block: int = 0
) -> np.ndarray:
    """Each parameter is one value, or one for each slice or block along the axis."""

    def spread(values: np.ndarray) -> np.ndarray:
        if values.size == 1:
            return values.reshape(()).astype(np.float32)
        require(-codes.ndim <= axis < codes.ndim, "its weights lack the axis of their scales")
        extent, shape = codes.shape[axis], list(codes.shape if block > 0 else [1] * codes.ndim)
        shape[axis] = -(-extent // max(block, 1))
        fits = values.shape == (tuple(shape) if block > 0 else (extent,))
        require(fits, "its scales or zero points do not fit its weights")
        values = values.astype(np.float32).reshape(shape)
        return values.take(np.arange(extent) // block, axis) if block > 0 else values

    require(scale.dtype == np.float32, f"its scales must be float32, not {scale.dtype}")
    values = codes.astype(np.float32)
    if zero is not None:
        values -= spread(zero)
    with np.errstate(all="ignore"):  # whoever takes the weights checks their range
        values *= spread(scale)
    return values
