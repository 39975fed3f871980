"""From operators on tensors of known shape to views and kernel steps, one module a family."""

# Importing a family is what enters its operators in `lookup.LOWERINGS`.
from . import (  # noqa: F401
    classic,
    convolution,
    einsum,
    heads,
    matmul,
    movement,
    recurrent,
    resize,
    rotary,
    rows,
    views,
    windows,
)
