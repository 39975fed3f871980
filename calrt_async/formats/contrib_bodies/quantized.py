"""What the static and the dynamic quantizer write, and what the graph optimiser makes of that.

A statically quantized operator becomes its float form between DequantizeLinear and QuantizeLinear,
which is the pattern that the compiler knows.
"""

from functools import partial
from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call, passed_on, permutation

_WINDOW: Final = "auto_pad kernel_shape pads strides"


def dequantized(name: str, first: int, axis: int = 1) -> str:
    return f"{name} = DequantizeLinear <axis = {axis}> (x{first}, x{first + 1}, x{first + 2})\n"


def scaled_product(result: str, operands: str, scales: str, bias: str) -> str:
    """MatMulInteger's four operands, multiplied and scaled in float32. `bias` may be empty."""
    left, right = scales.split(",")
    scaled = f"""
        sums = MatMulInteger ({operands})
        whole = Cast <to = 1> (sums)
        left_step = Cast <to = 1> ({left})
        right_step = Cast <to = 1> ({right})
        step = Mul (left_step, right_step)
        scaled = Mul (whole, step)"""
    if not bias:
        return f"{scaled} {result} = CastLike (scaled, {right})"
    return f"""{scaled}
        shift = Cast <to = 1> ({bias})
        shifted = Add (scaled, shift)
        {result} = CastLike (shifted, {right})"""


def _quantized(call: Call, scale: int, like: int, result: str = "y0") -> str:
    """From `real` to the result. Without a zero point, that has the type of input `like`."""
    if call.has(scale + 1):
        return f"{result} = QuantizeLinear (real, x{scale}, x{scale + 1})"
    return f"""
        nought = Constant <value_int = 0> ()
        zero = CastLike (nought, x{like})
        {result} = QuantizeLinear (real, x{scale}, zero)"""


def _channels_last(body: str, rank: int | None) -> str:
    """Around a body that makes `planes_out` of `planes`."""
    return f"""
        planes = {permutation("n*c", "nc*", rank)} (x0)
        {body}
        y0 = {permutation("nc*", "n*c", rank)} (planes_out)"""


def _image_rank(call: Call) -> int | None:
    sides = len(call.integers("kernel_shape"))
    return sides + 2 if sides else call.rank(0)


def _unary(operation: str, call: Call) -> str:
    if not call.integer("channels_last"):
        return f"{dequantized('a', 0)} real = {operation} (a) {_quantized(call, 3, like=0)}"
    body = f"""
        a = DequantizeLinear (planes, x1, x2)
        real = {operation} (a) {_quantized(call, 3, like=0, result="planes_out")}"""
    return _channels_last(body, _image_rank(call))


def _binary(operation: str, call: Call) -> str:
    operands = dequantized("a", 0) + dequantized("b", 3)
    return f"{operands} real = {operation} (a, b) {_quantized(call, 6, like=0)}"


def _where(call: Call) -> str:
    operands = dequantized("a", 1) + dequantized("b", 4)
    return f"{operands} real = Where (x0, a, b) {_quantized(call, 7, like=1)}"


def _concat(call: Call) -> str:
    parts = {f"part{first}": first for first in range(2, call.input_count - 2, 3)}
    operands = "".join(dequantized(name, first) for name, first in parts.items())
    joined = f"real = Concat <axis: int = @axis> ({', '.join(parts)})"
    return f"{operands} {joined} {_quantized(call, 0, like=2)}"


def _softmax(call: Call) -> str:
    axis = call.integer("axis", -1)
    if call.integer("opset") >= 13:
        return _unary(f"Softmax <axis = {axis}>", call)
    return f"""{dequantized("a", 0)}
        rows = Flatten <axis = {axis}> (a)
        shares = Softmax (rows)
        shape = Shape (a)
        real = Reshape <allowzero = 1> (shares, shape) {_quantized(call, 3, like=0)}"""


def _gemm(call: Call) -> str:
    body = dequantized("a", 0) + dequantized("b", 3, 0 if call.integer("transB") else 1)
    if call.has(6):
        body += "step = Mul (x1, x4) whole = Cast <to = 1> (x6) c = Mul (whole, step)\n"
    product = f"""Gemm <alpha: float = @alpha, beta: float = @alpha,
        transA: int = @transA, transB: int = @transB> (a, b{", c" if call.has(6) else ""})"""
    if not call.has(7):
        return f"{body} y0 = {product}"
    return f"{body} real = {product} {_quantized(call, 7, like=0)}"


def _conv(call: Call) -> str:
    conv = passed_on(
        "QLinearConv", string="auto_pad", int="group", ints="dilations kernel_shape pads strides"
    )
    others = ", ".join(f"x{index}" for index in range(1, 9))
    if not call.integer("channels_last"):
        return f"y0 = {conv} (x0, {others})"
    rank = call.rank(3) or _image_rank(call)
    return _channels_last(f"planes_out = {conv} (planes, {others})", rank)


def _max_pool(call: Call) -> str:
    pool = passed_on(
        "MaxPool", string="auto_pad", int="ceil_mode", ints="dilations kernel_shape pads strides"
    )
    return _channels_last(f"planes_out = {pool} (planes)", _image_rank(call))


def _matmul_to_float(call: Call) -> str:
    return scaled_product("y0", "x0, x1, x4, x5", "x2, x3", "x6" if call.has(6) else "")


def _dynamic_matmul(call: Call) -> str:
    product = scaled_product("y0", "a, x1, a_zero, x3", "a_step, x2", "x4" if call.has(4) else "")
    return f"a, a_step, a_zero = DynamicQuantizeLinear (x0) {product}"


def _wide_matmul(_call: Call) -> str:
    return "a = Cast <to = 6> (x0) b = Cast <to = 6> (x1) y0 = MatMul (a, b)"


def _lstm_weights(name: str, codes: int, scale: int) -> str:
    """They are stored transposed, with a scale for each direction or for each of its rows."""
    return f"""
        {name}_codes = Transpose <perm = [0, 2, 1]> (x{codes})
        {name}_shape = Shape ({name}_codes)
        {name}_steps = Reshape (x{scale}, any)
        {name}_zeros = Reshape (x{scale + 1}, any)
        {name}_count = Shape ({name}_steps)
        {name}_by_step = Concat <axis = 0> ({name}_count, any)
        {name}_runs = Reshape ({name}_codes, {name}_by_step)
        {name}_real = DequantizeLinear <axis = 0> ({name}_runs, {name}_steps, {name}_zeros)
        {name} = Reshape ({name}_real, {name}_shape)"""


def _dynamic_lstm(call: Call) -> str:
    """Only the weights are rounded: the input and the state stay in float32."""
    for name, codes, scale in (("W", 1, 8), ("R", 2, 10)):
        shape, steps = call.shape(codes) or (), call.shape(scale) or ()
        is_known = shape and steps and all(isinstance(size, int) for size in (*shape, *steps))
        if is_known and steps not in (shape[:1], shape[::2]):
            raise call.fault(f"{name} has shape {list(shape)}, but its scale has {list(steps)}")
    lstm = passed_on(
        "LSTM",
        floats="activation_alpha activation_beta",
        strings="activations",
        float="clip",
        string="direction",
        int="hidden_size input_forget",
    )
    return f"""
        any = Constant <value_ints = [-1]> ()
        {_lstm_weights("w", 1, 8)}
        {_lstm_weights("r", 2, 10)}
        y0, y1, y2 = {lstm} (x0, w, r, x3, x4, x5, x6, x7)"""


_AVERAGE_POOL: Final = passed_on(
    "AveragePool",
    string="auto_pad",
    int="ceil_mode count_include_pad",
    ints="kernel_shape pads strides",
)

BODIES: Final = {
    "DequantizeLinear": Body(lambda call: dequantized("y0", 0, call.integer("axis", 1)), "axis"),
    "DynamicQuantizeLSTM": Body(
        _dynamic_lstm,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    ),
    "DynamicQuantizeMatMul": Body(_dynamic_matmul),
    "MatMulInteger16": Body(_wide_matmul),
    "MatMulIntegerToFloat": Body(_matmul_to_float),
    "NhwcMaxPool": Body(_max_pool, f"{_WINDOW} ceil_mode dilations"),
    "QGemm": Body(_gemm, "alpha transA transB"),
    "QLinearAdd": Body(partial(_binary, "Add")),
    "QLinearAveragePool": Body(
        partial(_unary, _AVERAGE_POOL), f"{_WINDOW} ceil_mode channels_last count_include_pad"
    ),
    "QLinearConcat": Body(_concat, "axis"),
    "QLinearConv": Body(_conv, f"{_WINDOW} channels_last dilations group"),
    "QLinearGlobalAveragePool": Body(partial(_unary, "GlobalAveragePool"), "channels_last"),
    "QLinearLeakyRelu": Body(partial(_unary, passed_on("LeakyRelu", float="alpha")), "alpha"),
    "QLinearMul": Body(partial(_binary, "Mul")),
    "QLinearSigmoid": Body(partial(_unary, "Sigmoid")),
    "QLinearSoftmax": Body(_softmax, "axis opset"),
    "QLinearWhere": Body(_where),
    "QuantizeLinear": Body(
        lambda _: "y0 = QuantizeLinear <axis: int = @axis> (x0, x1, x2)", "axis"
    ),
}
