"""Element-wise formulas: what one generated pass over memory computes."""

from typing import Literal, NamedTuple


class Term(NamedTuple):
    """One operation of `native.elements`.

    An argument is the index of an earlier term, or `~index` of an operand. The operation "literal"
    takes a number instead.
    """

    operation: str
    arguments: tuple[float, ...]


Formula = tuple[Term, ...]
"""The last term is the result. With no terms, the first operand is."""

Role = Literal["tensor", "scalar", "columns", "sums"]
"""What is sure of an operand at load, whatever the shapes.

A "scalar" is a constant of one element, and "columns" one with an element for each column of a
product. "sums" is the block that the calling kernel has just accumulated, or else contiguous rows.
"""

MAX_OPERANDS = 24
