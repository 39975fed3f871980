"""The records of steps that hold other steps. The rules of `records.py` apply."""

from typing import NamedTuple

CHAIN_BYTES = 2 << 20
"""At the end of the scratch memory, for the rows that pass between the steps of a chain."""


class ChainRecord(NamedTuple):
    """Followed by whole steps: a sliding window, and a convolution before it, after it, or both."""

    words: int
    """Of those steps."""
    tasks: int
    turn_rows: int
    """Of the window's output, which are made at once. With 0, each step is a wave of its own."""
    ring_rows: int
    """Of the window's input, which are kept. It is 0 if no convolution makes them."""
    has_after: int


class PreparedRecord(NamedTuple):
    """Followed by the operands of a formula, then by the step of a product on its result."""

    formula: int
    operand_words: int
    depth: int
    """The formula's columns."""
