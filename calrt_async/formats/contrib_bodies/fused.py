"""Products and activations that the optimisers join into one node, and the compiler joins anew."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call, passed_on, permutation

# Each with its parameters, in the order in which FusedConv lists them.
_ACTIVATIONS: Final[Mapping[str, tuple[str, ...]]] = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "Relu": (),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}
_SCALED: Final = {"ParametricSoftplus": "Softplus", "ScaledTanh": "Tanh"}


def _activated(call: Call, parameters: Mapping[str, float]) -> str | None:
    """From `linear` to the result."""
    name = call.word("activation")
    if not name:
        return "y0 = Identity (linear)"
    if name not in _ACTIVATIONS:
        return None
    if name != "Clip" and name not in _SCALED:
        given = ", ".join(f"{key}: float = {call.literal(x)}" for key, x in parameters.items())
        return f"y0 = {name} {given and f'<{given}>'} (linear)"
    if len(parameters) != 2:
        raise call.fault(f"its activation {name} needs two parameters")
    constants = "".join(
        f"""given_{key} = Constant <value_float: float = {call.literal(value)}> ()
        {key} = CastLike (given_{key}, linear)\n"""
        for key, value in parameters.items()
    )
    if name == "Clip":
        return f"{constants} y0 = Clip (linear, min, max)"
    return f"""{constants}
        inner = Mul (linear, beta)
        outer = {_SCALED[name]} (inner)
        y0 = Mul (outer, alpha)"""


def _conv(call: Call) -> str | None:
    names, values = _ACTIVATIONS.get(call.word("activation"), ()), call.numbers("activation_params")
    if len(values) < len(names):
        raise call.fault(f"activation_params has {len(values)} values; expected {len(names)}")
    activated = _activated(call, dict(zip(names, values, strict=False)))
    conv = passed_on(
        "Conv", string="auto_pad", int="group", ints="dilations kernel_shape pads strides"
    )
    if not call.has(3):
        return activated and f"linear = {conv} (x0, x1, x2) {activated}"
    return activated and f"own = {conv} (x0, x1, x2) linear = Add (own, x3) {activated}"


def _gemm(call: Call) -> str | None:
    parameters = {
        name: call.number(f"activation_{name}", 0)
        for name in _ACTIVATIONS.get(call.word("activation"), ())
        if call.has_attribute(f"activation_{name}")
    }
    activated = _activated(call, parameters)
    gemm = passed_on("Gemm", float="alpha beta", int="transA transB")
    return activated and f"linear = {gemm} (x0, x1, x2) {activated}"


def _matmul(call: Call) -> str:
    """`transBatch` says that an operand's first axis is that of its rows. A vector has no turn."""
    body, operands = "", []
    for index, side in enumerate("AB"):
        before = "i*j" if call.integer(f"transBatch{side}") else "*ij"
        after = "*ji" if call.integer(f"trans{side}") else "*ij"
        if before == after or call.rank(index) == 1:
            operands.append(f"x{index}")
        else:
            body += f"{side} = {permutation(before, after, call.rank(index))} (x{index})\n"
            operands.append(side)
    if call.number("alpha", 1) == 1:
        return f"{body} y0 = MatMul ({', '.join(operands)})"
    return f"""{body}
        product = MatMul ({", ".join(operands)})
        alpha = {call.real("alpha", 1.0)}
        factor = CastLike (alpha, x0)
        y0 = Mul (product, factor)"""


def _gelu(approximate: str, call: Call) -> str:
    gelu = f'Gelu <approximate = "{approximate}">'
    return f"biased = Add (x0, x1) y0 = {gelu} (biased)" if call.has(1) else f"y0 = {gelu} (x0)"


def _quick_gelu(call: Call) -> str:
    return f"""
        alpha = {call.real("alpha", 1.702)}
        slope = CastLike (alpha, x0)
        scaled = Mul (x0, slope)
        gate = Sigmoid (scaled)
        y0 = Mul (x0, gate)"""


BODIES: Final = {
    "BiasGelu": Body(partial(_gelu, "none")),
    "FastGelu": Body(partial(_gelu, "tanh")),
    "FusedConv": Body(
        _conv, "activation activation_params auto_pad dilations group kernel_shape pads strides"
    ),
    "FusedGemm": Body(
        _gemm,
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    ),
    "FusedMatMul": Body(_matmul, "alpha transA transB transBatchA transBatchB"),
    "Gelu": Body(partial(_gelu, "none")),
    "QuickGelu": Body(_quick_gelu, "alpha"),
    "TransposeMatMul": Body(_matmul, "alpha transA transB"),
}
