"""Nodes that read or write codes become the float layers that they stand for."""

from collections import ChainMap
from collections.abc import Callable

import attrs
import numpy as np

from calrt_async.backend import TensorInfo
from calrt_zynqmp.lowering import rules
from calrt_zynqmp.lowering.constants import dequantize
from calrt_zynqmp.lowering.convolutions import Convolution
from calrt_zynqmp.lowering.encodings import KEEP_CODES, Encoding, declared_by
from calrt_zynqmp.lowering.layers import Copy, Layer
from calrt_zynqmp.lowering.site import Refusal, Site, require

_FLOAT = np.dtype(np.float32)
_ONE = np.array(1, _FLOAT)
_LARGEST_CODE = 255  # once its zero point is taken off
_LARGEST_SUM = 2.0**15  # as the fabric holds it, safely within fp16

Encodings = dict[str, Encoding]


def lower(site: Site, encodings: Encodings) -> Layer:
    """As `rules.lower`, for any node. An integer product adds the encoding of its sums."""
    node = site.node
    rule = None if node.domain else _RULES.get(node.op_type)
    if rule is not None:
        layer = rule(site, encodings)
        layer.nodes = [node]
        return layer
    if node.op_type in KEEP_CODES and node.outputs[0] in encodings and node.inputs[0] in encodings:
        kept = encodings[node.outputs[0]]
        site = _on_values(site, *(name for name in node.inputs if encodings.get(name) is kept))
    return rules.lower(site)


def _quantize(site: Site, encodings: Encodings) -> Layer:
    """This only clips. The fabric rounds to codes as a convolution reads them."""
    bounds = _encoding(site, encodings, site.node.outputs[0]).bounds
    return Copy(inputs=(site.data(),), channels_last=None, bounds=bounds)


def _dequantize(site: Site, encodings: Encodings) -> Layer:
    require(site.attribute("output_dtype", 0) in (0, 1), "its result must be float32")
    _encoding(site, encodings, site.name(0))
    return Copy(inputs=(site.name(0),), channels_last=None)


def _linear_product(site: Site, encodings: Encodings) -> Layer:
    x, y = (_encoding(site, encodings, name) for name in (site.name(0), site.node.outputs[0]))
    codes, scale, zero = (site.constant(position, "weights") for position in (3, 4, 5))
    weights = [dequantize(codes, scale, zero, _filter_axis(site))]
    if site.name(8):
        weights.append(dequantize(site.constant(8, "bias"), scale * np.float32(x.scale), None, 0))
    layer = _float_product(site, weights, scale)
    layer.bounds = y.bounds
    return layer


def _integer_product(site: Site, encodings: Encodings) -> Layer:
    codes = site.constant(1, "weights")
    zero = site.constant(3, "weights' zero point") if site.name(3) else None
    own = _declared(site, site.name(0))
    x = encodings[site.name(0)]
    require(own.zero == x.zero, "another node takes its input's codes with another zero point")
    require(site.name(2) not in encodings, "its zero point must be a constant, or from the host")
    require(codes.ndim > 1 and codes.size, "its weights must be a matrix or filters")
    axis = _filter_axis(site)
    weights = dequantize(codes, _ONE, zero, axis)
    lengths = np.abs(np.moveaxis(weights, axis, 0)).reshape(codes.shape[axis], -1).sum(axis=1)
    step = _LARGEST_SUM / (_LARGEST_CODE * max(float(lengths.max()), 1))
    factor = np.array(step / x.scale, _FLOAT)
    layer = _float_product(site, [weights * factor], factor)
    encodings[site.node.outputs[0]] = Encoding(step, 0, np.dtype(np.int32))
    return layer


def _filter_axis(site: Site) -> int:
    return 0 if "Conv" in site.node.op_type else -1


def _float_product(site: Site, weights: list[np.ndarray], steps: np.ndarray) -> Layer:
    node = site.node
    named = {f"{node.outputs[0]}\0{index}": values for index, values in enumerate(weights)}
    op_type = "Conv" if "Conv" in node.op_type else "MatMul"
    plain = attrs.evolve(node, op_type=op_type, inputs=(node.inputs[0], *named))
    layer = rules.lower(attrs.evolve(_on_values(site, node.inputs[0]), node=plain, constants=named))
    if isinstance(layer, Convolution):
        layer.filter_steps = steps
    return layer


def _declared(site: Site, name: str) -> Encoding:
    require(name not in site.constants, "a feature map cannot be a constant")
    own = declared_by(site.node, site.constants, site.types)[name]
    if own is None:
        raise Refusal("a feature map needs 8-bit codes, and one constant scale that suits fp16")
    return own


def _encoding(site: Site, encodings: Encodings, name: str) -> Encoding:
    own = _declared(site, name)
    require(own == encodings.get(name), "another node gives the same codes another meaning")
    return own


def _on_values(site: Site, *names: str) -> Site:
    shapes = {name: site.types[name].shape if name in site.types else None for name in names}
    floats = {name: TensorInfo(name, _FLOAT, shape) for name, shape in shapes.items()}
    return attrs.evolve(site, types=ChainMap(floats, site.types))  # type: ignore[arg-type]


_RULES: dict[str, Callable[[Site, Encodings], Layer]] = {
    "ConvInteger": _integer_product,
    "DequantizeLinear": _dequantize,
    "MatMulInteger": _integer_product,
    "QLinearConv": _linear_product,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _quantize,
}
