"""From operators on tensors of known shape to views and kernel steps, one module a family."""

# Importing a family is what enters its operators in `lookup.LOWERINGS`.
from . import convolution, einsum, matmul, movement, recurrent, resize, rows, views, windows  # noqa: F401
