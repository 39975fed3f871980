"""The layers that hybrid decoders have in the place of attention, each with a state of its own."""

from typing import Final

from calrt_async.formats.contrib_bodies.call import Body, Call

_SWISH: Final = "gate = Sigmoid (sums) y0 = Mul (sums, gate)"
_ACTIVATIONS: Final = {"none": "y0 = Identity (sums)", "silu": _SWISH, "swish": _SWISH}
_PLAIN_LAYOUT: Final = {
    "ndim": 1,
    "channels_last": 0,
    "input_channels": 0,
    "input_channel_offset": 0,
    "state_channels_last": -1,
    "state_length": 0,
    "state_update_capacity": 0,
    "state_window": 0,
}


def _causal_convolution(call: Call) -> str:
    """Each channel by itself, over the state and then the input. Their end is the next state."""
    for name, usual in _PLAIN_LAYOUT.items():
        if call.integer(name, usual) != usual:
            raise call.lack(f"{name} = {call.integer(name)}")
    activation, dilation = call.word("activation", "none"), call.integer("dilation", 1)
    if activation not in _ACTIVATIONS or dilation < 1:
        raise call.fault("the activation must be none, silu or swish, and the dilation positive")
    channels, _, taps = shape if len(shape := call.shape(1) or ()) == 3 else (None,) * 3
    if not isinstance(channels, int) or not isinstance(taps, int):
        raise call.lack("a weight that is not of a fixed shape with three axes")
    kept = (taps - 1) * dilation
    zeros = f"widths = Constant <value_ints = [0, 0, {kept}, 0, 0, 0]> () line = Pad (x0, widths)"
    return f"""
        {"line = Concat <axis = 2> (x3, x0)" if call.has(3) else zeros}
        sums = Conv <group = {channels}, dilations = [{dilation}]> (line, x1, x2)
        {_ACTIVATIONS[activation]}
        start = Constant <value_ints = [{-kept}]> ()
        end = Constant <value_ints = [{(1 << 63) - 1 if kept else 0}]> ()
        time = Constant <value_ints = [2]> ()
        y1 = Slice (line, start, end, time)"""


BODIES: Final = {
    "CausalConvWithState": Body(
        _causal_convolution, " ".join(["activation dilation", *_PLAIN_LAYOUT])
    ),
}
