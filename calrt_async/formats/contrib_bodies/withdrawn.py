"""What ONNX has withdrawn or changed, and ONNX Runtime still runs in the default domain."""

from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call, passed_on

_END: Final = 2**63 - 1


def _factors(call: Call, **defaults: float) -> str:
    """Each attribute as a value of its own name, in the input's type."""
    return "".join(
        f"{name}_given = {call.real(name, default)}  {name} = CastLike ({name}_given, x0)\n"
        for name, default in defaults.items()
    )


def _affine(call: Call) -> str:
    return f"{_factors(call, alpha=1.0, beta=0.0)} p = Mul (x0, alpha)  y0 = Add (p, beta)"


def _scale(call: Call) -> str:
    return f"{_factors(call, scale=1.0)} y0 = Mul (x0, scale)"


def _scaled(function: str) -> Body:
    def spell(call: Call) -> str:
        return f"""{_factors(call, alpha=1.0, beta=1.0)}
            p = Mul (x0, beta)  q = {function} (p)  y0 = Mul (q, alpha)"""

    return Body(spell, "alpha beta")


def _image_scaler(call: Call) -> str:
    if not call.numbers("bias"):
        return _scale(call)
    return f"""{_factors(call, scale=1.0)}
        listed = Constant <value_floats: floats = @bias> ()
        sides = Constant <value_ints = [1, 2]> ()
        upright = Unsqueeze (listed, sides)
        bias = CastLike (upright, x0)
        p = Mul (x0, scale)
        y0 = Add (p, bias)"""


def _crop(call: Call) -> str:
    border, size = call.integers("border"), call.integers("scale")
    if len(border) != 4 or len(size) not in (0, 2) or min(border + size) < 0:
        raise call.fault("border must be four sizes, and scale two")
    left, top, right, bottom = border
    ends = [-bottom or _END, -right or _END]
    if size:
        ends = [min(top + size[0], _END), min(left + size[1], _END)]
    # Slice clamps its bounds, so it is Reshape that refuses an image that is too small.
    return f"""
        starts = Constant <value_ints = {[top, left]}> ()
        ends = Constant <value_ints = {ends}> ()
        sides = Constant <value_ints = [2, 3]> ()
        shape = Constant <value_ints = {[0, 0, *(size or (0, 0))]}> ()
        part = Slice (x0, starts, ends, sides)
        y0 = Reshape (part, shape)"""


def _mean_variance(call: Call) -> str:
    axes = [0, 1, 2, 3] if call.integer("across_channels") else [0, 2, 3]
    if call.integer("normalize_variance", 1):
        return f"y0 = MeanVarianceNormalization <axes = {axes}> (x0)"
    return f"""
        axes = Constant <value_ints = {axes}> ()
        mean = ReduceMean (x0, axes)
        y0 = Sub (x0, mean)"""


def _reshape(call: Call) -> str:
    if not call.has_attribute("shape"):
        raise call.fault("attribute 'shape' is required")
    return "shape = Constant <value_ints: ints = @shape> ()  y0 = Reshape (x0, shape)"


_COPY: Final = Body(lambda _: "y0 = Identity (x0)")

BODIES: Final = {
    "Affine": Body(_affine, "alpha beta"),
    "Crop": Body(_crop, "border scale"),
    "DynamicSlice": Body(lambda _: "y0 = Slice (x0, x1, x2, x3)"),
    "ImageScaler": Body(_image_scaler, "scale bias"),
    "MeanVarianceNormalization": Body(_mean_variance, "across_channels normalize_variance"),
    "MemcpyFromHost": _COPY,
    "MemcpyToHost": _COPY,
    "ParametricSoftplus": _scaled("Softplus"),
    "Reshape": Body(_reshape, "shape consumed_inputs"),
    "Scale": Body(_scale, "scale"),
    "ScaledTanh": _scaled("Tanh"),
    "ThresholdedRelu": Body(
        lambda _: f"y0 = {passed_on('ThresholdedRelu', float='alpha')} (x0)", "alpha"
    ),
}
"""Those that ONNX still has are used only for the opsets before their present form."""
