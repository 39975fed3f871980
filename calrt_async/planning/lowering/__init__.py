"""From operators on tensors of known shape to views and kernel steps, one module a family."""

# Importing a family is what enters its operators in `lookup.LOWERINGS`.
from . import (  # noqa: F401
    classic,
    convolution,
    cumulative,
    detection,
    einsum,
    heads,
    indexing,
    matmul,
    matrices,
    movement,
    normalization,
    quantization,
    recurrent,
    resize,
    rotary,
    rows,
    sampling,
    selection,
    views,
    windows,
)
