"""The layers of gated recurrent decoders, such as Qwen3.5, in ONNX Runtime's spelling."""

from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call

_SWISH: Final = ("silu", "swish")


def _linear_attention(call: Call) -> str | None:
    """ONNX's operator needs a head of queries and one of keys for each head of the state."""
    if call.integer("state_window", 0):  # It would keep the states after several tokens.
        return None
    heads, states = call.integer("q_num_heads"), call.integer("kv_num_heads")
    if min(heads, states) < 1 or max(heads, states) % min(heads, states):
        raise call.fault(f"{heads} heads of queries do not fit {states} heads of state")
    queries = _shared("q", "x0") if heads < states else "q = Identity (x0)"
    return f"""
        heads = Constant <value_ints = [{heads}]> ()
        states = Constant <value_ints = [{states}]> ()
        width = Shape <start = -1> (x0)
        depth = Div (width, heads)
        wanted = Mul (depth, states)
        tokens = Constant <value_ints = [0, 0]> ()
        one = Constant <value_ints = [1]> ()
        joined = Concat <axis = 0> (tokens, wanted)
        {queries}
        {_shared("k", "x1")}
        y0, y1 = LinearAttention <q_num_heads = {max(heads, states)}, kv_num_heads = {states},
            scale: float = @scale, update_rule: string = @update_rule> (q, k, x2, x3, x4, x5)"""


def _shared(name: str, x: str) -> str:
    """Each head as many times over as it takes to have one for each head of the state."""
    return f"""
        {name}_width = Shape <start = -1> ({x})
        {name}_count = Div ({name}_width, depth)
        {name}_times = Div (wanted, {name}_width)
        {name}_split = Concat <axis = 0> (tokens, {name}_count, one, depth)
        {name}_spread = Concat <axis = 0> ({name}_times, one)
        {name}_heads = Reshape ({x}, {name}_split)
        {name}_copies = Expand ({name}_heads, {name}_spread)
        {name} = Reshape ({name}_copies, joined)"""


def _gates(call: Call) -> str:
    if 1 in call.wanted and not call.has(3):
        raise call.fault("the output beta needs the input b")
    return f"""
        wide = Cast <to = 1> (x0)
        biased = Add (wide, x1)
        step = Softplus (biased)
        decay = Mul (step, x2)
        y0 = CastLike (decay, x0)
        {"y1 = Sigmoid (x3)" if 1 in call.wanted else ""}"""


def _gated_norm(call: Call) -> str | None:
    """Each run of the last axis that is as long as the scale is normalised by itself."""
    activation = call.word("activation", "silu")
    if activation not in (*_SWISH, "sigmoid"):
        return None
    floor = "@epsilon" if call.has_attribute("epsilon") else 1e-5
    return f"""
        wide = Cast <to = 1> (x0)
        gain = Cast <to = 1> (x1)
        gate = Cast <to = 1> (x2)
        any = Constant <value_ints = [-1]> ()
        width = Shape (x1)
        by_run = Concat <axis = 0> (any, width)
        runs = Reshape (wide, by_run)
        normal_runs = RMSNormalization <epsilon: float = {floor}> (runs, gain)
        shape = Shape (x0)
        normal = Reshape <allowzero = 1> (normal_runs, shape)
        opening = Sigmoid (gate)
        factor = {"Mul (gate, opening)" if activation in _SWISH else "Identity (opening)"}
        gated = Mul (normal, factor)
        y0 = CastLike (gated, x0)"""


def _gated_add(call: Call) -> str:
    if call.has(3):  # only ONNX Runtime's GPU kernels take it
        raise call.lack("gate_weight")
    return "gated = Mul (x1, x2) y0 = Add (x0, gated)"


def _scaled_swish(call: Call) -> str:
    return f"""
        given = {"Cast <to = 1> (x1)" if call.has(1) else call.real("alpha", 1.0)}
        wide = Cast <to = 1> (x0)
        product = Mul (wide, given)
        scaled = CastLike (product, x0)
        opening = Sigmoid (scaled)
        y0 = Mul (scaled, opening)"""


BODIES: Final = {
    "GatedAdd": Body(_gated_add),
    "GatedRMSNorm": Body(_gated_norm, "activation epsilon"),
    "LinearAttention": Body(
        _linear_attention, "chunk_size kv_num_heads q_num_heads scale state_window update_rule"
    ),
    "LinearAttentionGate": Body(_gates),
    "ScaledSiLU": Body(_scaled_swish, "alpha"),
}
