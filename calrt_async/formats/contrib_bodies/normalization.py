"""Normalisations, with the sums and the embeddings that the transformer optimiser puts in them."""

from collections.abc import Mapping
from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call

_LAYER_NORMALIZATION: Final = "LayerNormalization <epsilon: float = @epsilon>"


def _with_skip(call: Call, x: str, result: str) -> str:
    """The sum has the shape of the input, even if the skip has a further axis of 1."""
    own, other = call.rank(0), call.rank(1)
    if own == 3 or other == 2:
        return f"{result} = Add ({x}, x1)"
    return f"""
        spread = Add ({x}, x1)
        own_shape = Shape (x0)
        {result} = Reshape <allowzero = 1> (spread, own_shape)"""


def _skip_layer_normalization(call: Call) -> str:
    if call.has(4):
        total = f"biased = Add (x0, x4) {_with_skip(call, 'biased', 'y3')}"
    else:
        total = _with_skip(call, "x0", "y3")
    outputs = "y0" if call.wanted <= {0, 3} else "y0, y1, y2"  # the kernel gives no statistics
    return f"{total} {outputs} = {_LAYER_NORMALIZATION} (y3, x2, x3)"


def _rms_normalization(call: Call, x: str, scale: str, epsilon: float, inverse: int) -> str:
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


def _skip_simplified_layer_normalization(call: Call) -> str:
    if call.has(3):
        total = f"{_with_skip(call, 'x0', 'both')} y3 = Add (both, x3)"
    else:
        total = _with_skip(call, "x0", "y3")
    mean = "kept = Shape (y2) y1 = ConstantOfShape (kept)" if 1 in call.wanted else ""
    return f"{total} {_rms_normalization(call, 'y3', 'x2', 1e-12, inverse=2)} {mean}"


def _embed(call: Call, positions: str, steps: Mapping[int, int]) -> str:
    """`steps` gives the input that scales each quantized one. Its zero point comes five later."""
    if call.rank(0) not in (None, 2):
        raise call.fault(f"input_ids has rank {call.rank(0)}; expected 2")
    if call.has(1) != call.has(4):
        raise call.fault("segment_ids and segment_embedding must be given together")

    def real(result: str, value: str, index: int) -> str:
        if not steps:
            return f"{result} = Identity ({value})\n"
        return f"{result} = DequantizeLinear ({value}, x{steps[index]}, x{steps[index] + 5})\n"

    def looked_up(result: str, table: int, ids: str) -> str:
        rows = f"{result}_rows"
        return f"{rows} = Gather (x{table}, {ids}) {real(result, rows, table)}"

    body = """
        nought = Constant <value_int = 0> ()
        one = Constant <value_int = 1> ()
        shape = Shape (x0)
        length = Gather (shape, one)
        counted = Range (nought, length, one)
    """
    body += looked_up("words", 2, "x0") + looked_up("places", 3, positions or "counted")
    if call.has(1):
        body += looked_up("segments", 4, "x1")
        body += "both = Add (words, places) y2 = Add (both, segments)\n"
    else:
        body += "y2 = Add (words, places)\n"
    body += real("gain", "x5", 5) + real("bias", "x6", 6)
    body += f"y0 = {_LAYER_NORMALIZATION} (y2, gain, bias)"
    return body + (_mask_index(call) if 1 in call.wanted else "")


def _mask_index(call: Call) -> str:
    """How many ones each row of the mask has. They are summed as floats, which have a kernel."""
    if not call.has(7):
        return """
            rows = Shape <end = 1> (x0)
            y1 = ConstantOfShape <value = int32[1] {0}> (rows)"""
    return """
        marks = Cast <to = 1> (x7)
        mark = Constant <value_float = 1.0> ()
        is_kept = Equal (marks, mark)
        kept = Cast <to = 1> (is_kept)
        tokens = Constant <value_ints = [1]> ()
        count = ReduceSum <keepdims = 0> (kept, tokens)
        y1 = Cast <to = 6> (count)"""


BODIES: Final = {
    "EmbedLayerNormalization": Body(
        lambda call: _embed(call, "x8" if call.has(8) else "", {}), "epsilon mask_index_type"
    ),
    "QEmbedLayerNormalization": Body(
        lambda call: _embed(call, "", {index: index + 6 for index in range(2, 7)}), "epsilon"
    ),
    "SimplifiedLayerNormalization": Body(
        lambda call: _rms_normalization(call, "x0", "x1", 1e-5, 1), "axis epsilon stash_type"
    ),
    "SkipLayerNormalization": Body(_skip_layer_normalization, "epsilon"),
    "SkipSimplifiedLayerNormalization": Body(_skip_simplified_layer_normalization, "epsilon"),
}
