"""Operators that ONNX Runtime's quantizer and optimiser write, spelt in standard ones.

A quantized operator becomes its float form between DequantizeLinear and QuantizeLinear, which is
the pattern that the compiler knows. Attributes reach a body only by reference, never as text.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Final

import numpy as np
import onnx
import onnx.parser

from calrt_async.formats.onnx_functions import read_domain

CONTRIB_DOMAIN: Final = "com.microsoft"


class _Call:
    """A node, as a body sees it: its inputs are `x0`, `x1`..., and its outputs `y0`, `y1`..."""

    def __init__(self, node: onnx.NodeProto, dtypes: Sequence[np.dtype | None]) -> None:
        self.dtypes = dtypes
        """Of the inputs, where known."""
        self._inputs = node.input
        self.wanted = {index for index, name in enumerate(node.output) if name}
        """The outputs that the node lists."""
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self.input_count = len(node.input)

    def has(self, index: int) -> bool:
        return index < self.input_count and bool(self._inputs[index])

    def has_attribute(self, name: str) -> bool:
        return name in self._attributes

    def integer(self, name: str, default: int = 0) -> int:
        return self._attributes[name].i if name in self._attributes else default

    def real(self, name: str, default: float) -> str:
        """A Constant with the attribute's value."""
        value = f"@{name}" if name in self._attributes else default
        return f"Constant <value_float: float = {value}> ()"

    def dequantized(self, name: str, first: int, axis: int = 1) -> str:
        return f"{name} = DequantizeLinear <axis = {axis}> (x{first}, x{first + 1}, x{first + 2})\n"

    def quantized(self, scale: int, like: int) -> str:
        """From `real` to the result. Without a zero point, that has the type of input `like`."""
        if self.has(scale + 1):
            return f"y0 = QuantizeLinear (real, x{scale}, x{scale + 1})"
        return f"""
            nought = Constant <value_int = 0> ()
            zero = CastLike (nought, x{like})
            y0 = QuantizeLinear (real, x{scale}, zero)"""


def _unary(operation: str, call: _Call) -> str | None:
    if call.integer("channels_last"):
        return None
    return f"{call.dequantized('a', 0)} real = {operation} (a) {call.quantized(3, like=0)}"


def _binary(operation: str, call: _Call) -> str:
    operands = call.dequantized("a", 0) + call.dequantized("b", 3)
    return f"{operands} real = {operation} (a, b) {call.quantized(6, like=0)}"


def _where(call: _Call) -> str:
    operands = call.dequantized("a", 1) + call.dequantized("b", 4)
    return f"{operands} real = Where (x0, a, b) {call.quantized(7, like=1)}"


def _concat(call: _Call) -> str:
    parts = {f"part{first}": first for first in range(2, call.input_count - 2, 3)}
    operands = "".join(call.dequantized(name, first) for name, first in parts.items())
    joined = f"real = Concat <axis: int = @axis> ({', '.join(parts)})"
    return f"{operands} {joined} {call.quantized(0, like=2)}"


def _softmax(call: _Call) -> str | None:
    axis = call.integer("axis", -1)
    if call.integer("opset") >= 13:
        return _unary(f"Softmax <axis = {axis}>", call)
    return f"""{call.dequantized("a", 0)}
        rows = Flatten <axis = {axis}> (a)
        shares = Softmax (rows)
        shape = Shape (a)
        real = Reshape <allowzero = 1> (shares, shape) {call.quantized(3, like=0)}"""


def _gemm(call: _Call) -> str:
    body = call.dequantized("a", 0) + call.dequantized("b", 3, 0 if call.integer("transB") else 1)
    if call.has(6):
        body += "step = Mul (x1, x4) c = DequantizeLinear <axis = -1> (x6, step)\n"
    product = f"""Gemm <alpha: float = @alpha, beta: float = @alpha,
        transA: int = @transA, transB: int = @transB> (a, b{", c" if call.has(6) else ""})"""
    if not call.has(7):
        return f"{body} y0 = {product}"
    return f"{body} real = {product} {call.quantized(7, like=0)}"


def _gelu(approximate: str, call: _Call) -> str:
    gelu = f'Gelu <approximate = "{approximate}">'
    return f"biased = Add (x0, x1) y0 = {gelu} (biased)" if call.has(1) else f"y0 = {gelu} (x0)"


def _quick_gelu(call: _Call) -> str:
    return f"""
        alpha = {call.real("alpha", 1.702)}
        slope = CastLike (alpha, x0)
        scaled = Mul (x0, slope)
        gate = Sigmoid (scaled)
        y0 = Mul (x0, gate)"""


def _skip_layer_normalization(call: _Call) -> str:
    total = "biased = Add (x0, x4) y3 = Add (biased, x1)" if call.has(4) else "y3 = Add (x0, x1)"
    outputs = "y0" if call.wanted <= {0, 3} else "y0, y1, y2"  # the kernel gives no statistics
    return f"{total} {outputs} = LayerNormalization <epsilon: float = @epsilon> (y3, x2, x3)"


def _rms_normalization(call: _Call, x: str, scale: str, epsilon: float, inverse: int) -> str:
    """The output with the number `inverse` is the factor that normalises."""
    floor = "@epsilon" if call.has_attribute("epsilon") else epsilon
    axis = call.integer("axis", -1)
    body = f"y0 = RMSNormalization <axis = {axis}, epsilon: float = {floor}> ({x}, {scale})"
    if call.wanted <= {0, 3}:
        return body
    return f"""{body}
        wide = Cast <to = 1> ({x})
        squares = Mul (wide, wide)
        first = Constant <value_int = {axis}> ()
        one = Constant <value_int = 1> ()
        shape = Shape ({x})
        end = {"Constant <value_int = 0> ()" if axis < 0 else "Size (shape)"}
        axes = Range (first, end, one)
        mean = ReduceMean (squares, axes)
        floor = {call.real("epsilon", epsilon)}
        raised = Add (mean, floor)
        root = Sqrt (raised)
        y{inverse} = Reciprocal (root)"""


def _skip_simplified_layer_normalization(call: _Call) -> str:
    total = "both = Add (x0, x1) y3 = Add (both, x3)" if call.has(3) else "y3 = Add (x0, x1)"
    mean = "kept = Shape (y2) y1 = ConstantOfShape (kept)" if 1 in call.wanted else ""
    return f"{total} {_rms_normalization(call, 'y3', 'x2', 1e-12, inverse=2)} {mean}"


_POOL: Final = """AveragePool <auto_pad: string = @auto_pad, ceil_mode: int = @ceil_mode,
    count_include_pad: int = @count_include_pad, kernel_shape: ints = @kernel_shape,
    pads: ints = @pads, strides: ints = @strides>"""

BODIES: Final[dict[str, Callable[[_Call], str | None]]] = {
    "BiasGelu": partial(_gelu, "none"),
    "DequantizeLinear": lambda call: call.dequantized("y0", 0, call.integer("axis", 1)),
    "FastGelu": partial(_gelu, "tanh"),
    "Gelu": partial(_gelu, "none"),
    "QGemm": _gemm,
    "QLinearAdd": partial(_binary, "Add"),
    "QLinearAveragePool": partial(_unary, _POOL),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": partial(_unary, "GlobalAveragePool"),
    "QLinearLeakyRelu": partial(_unary, "LeakyRelu <alpha: float = @alpha>"),
    "QLinearMul": partial(_binary, "Mul"),
    "QLinearSigmoid": partial(_unary, "Sigmoid"),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": lambda call: "y0 = QuantizeLinear <axis: int = @axis> (x0, x1, x2)",
    "QuickGelu": _quick_gelu,
    "SimplifiedLayerNormalization": lambda call: _rms_normalization(call, "x0", "x1", 1e-5, 1),
    "SkipLayerNormalization": _skip_layer_normalization,
    "SkipSimplifiedLayerNormalization": _skip_simplified_layer_normalization,
}
"""Each gives None for a variant that it does not cover."""

# An attribute from a later ONNX Runtime may change the meaning, so a node with one is left alone.
ATTRIBUTES: Final = {
    "DequantizeLinear": "axis",
    "QGemm": "alpha transA transB",
    "QLinearAveragePool": "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads "
    "strides",
    "QLinearConcat": "axis",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearLeakyRelu": "alpha",
    "QLinearSoftmax": "axis opset",
    "QuantizeLinear": "axis",
    "QuickGelu": "alpha",
    "SimplifiedLayerNormalization": "axis epsilon stash_type",
    "SkipLayerNormalization": "epsilon",
    "SkipSimplifiedLayerNormalization": "epsilon",
}

IN_DEFAULT_DOMAIN: Final = frozenset({"SimplifiedLayerNormalization"})
"""ONNX Runtime registers these there, though they are not ONNX's."""


def contrib_function(
    node: onnx.NodeProto, dtypes: Sequence[np.dtype | None]
) -> onnx.FunctionProto | None:
    """The node in terms of standard operators, if it is one of those above."""
    domain = "" if node.op_type in IN_DEFAULT_DOMAIN else CONTRIB_DOMAIN
    if read_domain(node.domain) != domain or node.op_type not in BODIES:
        return None
    known = ATTRIBUTES.get(node.op_type, "").split()
    # ONNX leaves names that begin with two underscores to tools, for their notes.
    if any(x.name not in known and x.name[:2] != "__" for x in node.attribute):
        return None
    body = BODIES[node.op_type](_Call(node, dtypes))
    if body is None:
        return None
    # Nine inputs cover every fixed signature; the reader omits those that the node lacks.
    return _parsed(body, max(len(node.input), 9))


@lru_cache(maxsize=64)  # a model's layers repeat
def _parsed(body: str, input_count: int) -> onnx.FunctionProto:
    inputs = ", ".join(f"x{index}" for index in range(input_count))
    opset = 23 if "RMSNormalization" in body else 21  # the oldest that has all its operators
    return onnx.parser.parse_function(
        f"""<domain: "{CONTRIB_DOMAIN}", opset_import: ["": {opset}]>
        body <epsilon: float = 1e-12> ({inputs}) => (y0, y1, y2, y3) {{ {body} }}"""
    )
