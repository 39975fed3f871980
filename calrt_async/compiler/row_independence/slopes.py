"""Follows the batch size, and row numbers, through the arithmetic that builds shapes and indices.

Both are affine in one variable. Where an operator keeps them so, evaluating it a second time, one
step further along, gives the slope of its result.
"""

from collections.abc import Callable, Sequence

import numpy as np

from calrt_async.compiler.row_independence.facts import Entangled, Fact, NodeFacts
from calrt_async.core.tensors import TensorType
from calrt_async.ops.base import evaluate

_EXACT_DTYPES = frozenset(map(np.dtype, ("int32", "int64", "float32", "float64")))


def _line(fact: Fact) -> tuple[np.ndarray, np.ndarray]:
    value = np.asarray(fact.type.value)
    return value, np.zeros_like(value) if fact.slope is None else fact.slope


def _one_factor_varies(node: NodeFacts) -> bool:
    return not np.any(_line(node[0])[1] * _line(node[1])[1])


def _divides_exactly(node: NodeFacts) -> bool:
    (value, slope), (divisor, varies) = _line(node[0]), _line(node[1])
    cancels = (value == slope) & (divisor == varies)
    is_exact = (slope == 0) | ((slope % divisor == 0) & (value % divisor == 0))
    return bool(np.all(np.where(varies != 0, cancels, is_exact)))


def _never_cross(node: NodeFacts) -> bool:
    """The two operands keep their order, however large the batch."""
    if len(node.inputs) != 2:
        return False
    (a, a_slope), (b, b_slope) = _line(node[0]), _line(node[1])
    gap, trend = np.sign(a - b), np.sign(a_slope - b_slope)
    # Operands that start out equal have the same maximum either way, but do not compare the same.
    may_touch = node.op.op_type in ("Max", "Min")
    return bool(np.all((trend == 0) | (gap == trend) | (may_touch & (gap == 0))))


_ALWAYS_AFFINE = """
    Add Sub Neg Cast Floor Ceil Where Identity Concat Expand Flatten Reshape Slice Split Squeeze
    Transpose Unsqueeze
"""
_IS_AFFINE: dict[str, Callable[[NodeFacts], bool]] = {
    **dict.fromkeys(_ALWAYS_AFFINE.split(), lambda node: True),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), _never_cross),
    "Max": _never_cross,
    "Min": _never_cross,
    "Gather": lambda node: node[1].slope is None,
    "Mul": _one_factor_varies,
    "Div": _divides_exactly,
    "ReduceProd": lambda node: np.count_nonzero(_line(node[0])[1]) == 1,
}


def follow(
    node: NodeFacts, sloped: list[int], outputs: Sequence[TensorType]
) -> list[np.ndarray | None] | None:
    """The outputs' slopes, given which inputs have one; or None if they are no longer affine."""
    is_affine = _IS_AFFINE.get(node.op.op_type)
    if is_affine is None or outputs[0].value is None or not is_affine(node):
        return None
    if node.op.op_type == "Cast" and outputs[0].dtype not in _EXACT_DTYPES:
        return None
    inputs = [x and x.value for x in node.types]
    for index in sloped:
        inputs[index] = np.asarray(np.add(*_line(node[index])))
    slopes: list[np.ndarray | None] = []
    for output, further in zip(outputs, evaluate(node.op, inputs), strict=False):
        value = np.asarray(output.value)
        varies = further != value
        # Only whole numbers stay on their line through rounding and casts.
        if np.any(varies & ((further % 1 != 0) | (value % 1 != 0))):
            return None
        slopes.append(np.where(varies, further - value, 0) if varies.any() else None)
    return slopes


def batch_entry(sizes: Fact) -> int | None:
    """Which entry of a list of sizes is a multiple of the batch size, if one is."""
    if sizes.slope is None:
        return None
    (entries,) = np.nonzero(sizes.slope.ravel())
    if (
        len(entries) != 1
        or not 0 < sizes.slope.flat[entries[0]] == _line(sizes)[0].flat[entries[0]]
    ):
        raise Entangled("it makes a shape that is not simply one part for each row")
    return int(entries[0])
