"""What converters wrote for ONNX Runtime before ONNX had it, or where it still has not."""

from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call, passed_on

_SAMPLING_MODES: Final = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


def _distances(call: Call) -> str | None:
    """From the norms and a product, since all the differences would not fit in memory."""
    root = {"sqeuclidean": "Identity", "euclidean": "Sqrt"}.get(call.word("metric", "sqeuclidean"))
    if root is None:
        return None
    return f"""
        features = Constant <value_ints = [1]> ()
        a_norms = ReduceSumSquare (x0, features)
        b_norms = ReduceSumSquare <keepdims = 0> (x1, features)
        crossed = Gemm <alpha = -2.0, transB = 1> (x0, x1, b_norms)
        total = Add (crossed, a_norms)
        squares = Relu (total)
        y0 = {root} (squares)"""


def _expand_dims(_call: Call) -> str:
    return """
        any = Constant <value_ints = [-1]> ()
        wide = Cast <to = 7> (x1)
        axes = Reshape (wide, any)
        y0 = Unsqueeze (x0, axes)"""


def _grid_sample(call: Call) -> str | None:
    mode = _SAMPLING_MODES.get(call.word("mode", "bilinear"))
    given = "align_corners: int = @align_corners, padding_mode: string = @padding_mode"
    return mode and f'y0 = GridSample <mode = "{mode}", {given}> (x0, x1)'


def _pad(_call: Call) -> str:
    return f"""
        any = Constant <value_ints = [-1]> ()
        widths = Reshape (x1, any)
        y0 = {passed_on("Pad", string="mode")} (x0, widths, x2)"""


def _range(call: Call) -> str:
    step = "Squeeze (x2)" if call.has(2) else "CastLike (one, x0)"
    return f"""
        one = Constant <value_int = 1> ()
        start = Squeeze (x0)
        limit = Squeeze (x1)
        step = {step}
        y0 = Range (start, limit, step)"""


BODIES: Final = {
    "CDist": Body(_distances, "metric"),
    "ExpandDims": Body(_expand_dims),
    "GatherND": Body(lambda _: "indices = Cast <to = 7> (x1) y0 = GatherND (x0, indices)"),
    "GridSample": Body(_grid_sample, "align_corners mode padding_mode"),
    "Pad": Body(_pad, "mode"),
    "Range": Body(_range),
    "Trilu": Body(lambda _: "y0 = Trilu <upper: int = @upper> (x0, x1)", "upper"),
    "Unique": Body(lambda _: "y0, firsts, y1, y2 = Unique <sorted = 0> (x0)"),
}
