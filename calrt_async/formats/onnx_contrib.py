"""Operators that ONNX Runtime's quantizers and optimisers write, spelt in ones that we have."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Final

import onnx
import onnx.parser

from calrt_async.core.tensors import TensorInfo
from calrt_async.formats.contrib_bodies import (
    attention,
    forerunners,
    fused,
    gated,
    normalization,
    quantized,
    stateful,
    withdrawn,
)
from calrt_async.formats.contrib_bodies.call import Body, Call
from calrt_async.formats.onnx_functions import read_domain

CONTRIB_DOMAIN: Final = "com.microsoft"

BODIES: Final[dict[str, Body]] = {
    **attention.BODIES,
    **forerunners.BODIES,
    **fused.BODIES,
    **gated.BODIES,
    **normalization.BODIES,
    **quantized.BODIES,
    **stateful.BODIES,
}

IN_DEFAULT_DOMAIN: Final = frozenset({"SimplifiedLayerNormalization"})
"""ONNX Runtime registers these there, though they are not ONNX's."""

BY_DOMAIN: Final = {
    **{("" if n in IN_DEFAULT_DOMAIN else CONTRIB_DOMAIN, n): body for n, body in BODIES.items()},
    **{("", name): body for name, body in withdrawn.BODIES.items()},
}

_LATER_OPERATORS: Final = {"RMSNormalization": 23, "LinearAttention": 27}
"""A body imports the oldest opset that has all its operators."""

_LONGEST_SIGNATURE: Final = 18  # the reader omits the inputs that a node lacks


def contrib_function(
    node: onnx.NodeProto, types: Sequence[TensorInfo | None]
) -> onnx.FunctionProto | None:
    """The node in terms of other operators, if it has a body. `types` are those of its inputs."""
    if (found := BY_DOMAIN.get((read_domain(node.domain), node.op_type))) is None:
        return None
    spell, known = found
    # ONNX leaves names that begin with two underscores to tools, for their notes.
    if any(x.name not in known.split() and x.name[:2] != "__" for x in node.attribute):
        return None
    call = Call(node, types)
    body = spell(call)
    if body is None:
        return None
    function = onnx.FunctionProto()
    function.CopyFrom(_parsed(body, max(len(node.input), _LONGEST_SIGNATURE)))
    function.attribute_proto.extend(call.literals)
    return function


@lru_cache(maxsize=64)  # a model's layers repeat
def _parsed(body: str, input_count: int) -> onnx.FunctionProto:
    inputs = ", ".join(f"x{index}" for index in range(input_count))
    opset = max([21, *[since for name, since in _LATER_OPERATORS.items() if name in body]])
    return onnx.parser.parse_function(
        f"""<domain: "{CONTRIB_DOMAIN}", opset_import: ["": {opset}, "{CONTRIB_DOMAIN}": 1]>
        body <epsilon: float = 1e-12> ({inputs}) => (y0, y1, y2, y3) {{ {body} }}"""
    )
