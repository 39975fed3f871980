"""Attention that holds its own projection: one product, and then MultiHeadAttention."""

from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call, passed_on
from calrt_async.formats.contrib_bodies.quantized import scaled_product

_SHARED: Final = (
    "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"
)
_MULTI_HEAD: Final = passed_on(
    "com.microsoft.MultiHeadAttention",
    float="mask_filter_value scale",
    int="num_heads unidirectional",
)


def _attention(call: Call) -> str:
    projection = "joint = MatMul (x0, x1)"
    if call.has(2):
        projection = "product = MatMul (x0, x1) joint = Add (product, x2)"
    bias, used = "x5" if call.has(5) else "", "x6" if call.has(6) else ""
    return _attend(call, projection, mask=3, past=4, bias=bias, used=used)


def _quantized_attention(call: Call) -> str:
    projection = scaled_product("joint", "x0, x1, x6, x7", "x3, x4", "x2")
    return _attend(call, projection, mask=5, past=8, bias="", used="")


def _attend(call: Call, projection: str, mask: int, past: int, bias: str, used: str) -> str:
    """`projection` makes `joint`. `used` names the length of a past that is a longer buffer."""
    if call.integer("do_rotary"):  # only ONNX Runtime's GPU kernels say what it means
        raise call.lack("do_rotary")
    if not (call.has(past) and call.integer("past_present_share_buffer")):
        used = ""
    elif not used:
        raise call.fault("past_present_share_buffer needs past_sequence_length")
    body = f"""{projection}
        front = Constant <value_ints = [0]> ()
        {_split(call, _widths(call))}"""
    padding, pasts = f"x{mask}", ("", "")
    if call.rank(mask) == 4:
        body += _corner(call, padding, past, used)
        padding = "corner"
    if call.has(past):
        body += f"""
            halves = Constant <value_ints = [1, 1]> ()
            first_half, second_half = Split (x{past}, halves)
            past_k = Squeeze (first_half, front)
            past_v = Squeeze (second_half, front)"""
        pasts = ("past_k", "past_v")
    inputs = ", ".join(name or '""' for name in ("q", "k", "v", "", padding, bias, *pasts, used))
    if 1 not in call.wanted:
        return f"{body} y0 = {_MULTI_HEAD} ({inputs})"
    return f"""{body}
        y0, present_k, present_v = {_MULTI_HEAD} ({inputs})
        all_k = Unsqueeze (present_k, front)
        all_v = Unsqueeze (present_v, front)
        y1 = Concat <axis = 0> (all_k, all_v)"""


def _widths(call: Call) -> list[int]:
    """Of the queries, keys and values, or none if the weights' shape is not known."""
    widths, shape = call.integers("qkv_hidden_sizes"), call.shape(1)
    if call.rank(0) not in (None, 3) or call.rank(1) not in (None, 2):
        raise call.fault("the input must have 3 axes, and the weights 2")
    if call.integer("num_heads") < 1:
        raise call.fault("num_heads must be at least 1")
    if widths and (len(widths) != 3 or min(widths) < 1):
        raise call.fault(f"qkv_hidden_sizes is {widths}; expected three sizes")
    if shape is None or not isinstance(columns := shape[1], int):
        return widths
    widths = widths or [columns // 3] * 3
    if sum(widths) != columns:
        raise call.fault(f"the weights have {columns} columns, for widths of {widths}")
    if call.rank(2) not in (None, 1) or call.shape(2) == (1,):  # Add would spread these
        raise call.fault(f"the bias must be a vector of {columns}")
    return widths


def _split(call: Call, widths: list[int]) -> str:
    # The compiler must know the ranks, to give MultiHeadAttention its kernel.
    body = "tokens = Identity (joint)"
    if call.rank(0) is None or call.rank(1) is None:
        body = """
            as_they_are = Constant <value_ints = [0, 0, 0]> ()
            tokens = Reshape (joint, as_they_are)"""
    if not widths:
        return f"{body} q, k, v = Split <axis = 2, num_outputs = 3> (tokens)"
    return f"""{body}
        widths = Constant <value_ints = {widths}> ()
        q, k, v = Split <axis = 2> (tokens, widths)"""


def _corner(call: Call, mask: str, past: int, used: str) -> str:
    """Of a mask for the longest sequence, the rows of the new tokens and the columns of all."""
    start = "start = Identity (front)"
    if used:
        start = f"""
            given = Cast <to = 7> ({used})
            single = Constant <value_ints = [1]> ()
            start = Reshape (given, single)"""
    elif call.has(past):
        start = f"start = Shape <start = 3, end = 4> (x{past})"
    return f"""
        {start}
        count = Shape <start = 1, end = 2> (tokens)
        end = Add (start, count)
        low = Concat <axis = 0> (start, front)
        high = Concat <axis = 0> (end, end)
        square = Constant <value_ints = [2, 3]> ()
        cut = Slice ({mask}, low, high, square)
        head_axis = Constant <value_ints = [1]> ()
        corner = Squeeze (cut, head_axis)"""


BODIES: Final = {
    "Attention": Body(_attention, f"{_SHARED} qkv_hidden_sizes rotary_embedding_dim"),
    "QAttention": Body(_quantized_attention, _SHARED),
}
