"""How a product's weights are stored, and what a tile does with them.

Every format cuts a matrix into panels of columns, and a panel into *blocks* of depths. A format's
methods give the sizes that planning and kernels share. `packing.py` writes each layout, and
`native/tile.py` or `native/narrow.py` reads it.
"""

from typing import Final, Literal, NamedTuple

import numpy as np

from calrt_async.core.dtypes import BFLOAT16
from calrt_async.kernels.target import target

Arithmetic = Literal["float", "pairs", "bytes", "small_bytes", "rounded"]

LONGEST_BLOCK: Final = 128
"""Longer ones repeat their scale, which costs little memory and spares kernels."""

WIDE_ROWS: Final = 4
"""Rows whose sums fit in the registers beside what it takes to widen a whole panel."""

_LONGEST_GROUP = 32  # of 4-bit codes times bytes, whose pairs can still be summed in 16 bits
_GROUP_TRAILER_BYTES = 8
_ITEM_BYTES = {"": 0, "uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4}


class WeightFormat(NamedTuple):
    arithmetic: Arithmetic
    """float32; bfloat16; uint8 times int8, of any size or in [-64, 64]; rows rounded to int8."""
    element: str
    """A dtype's name, or "codes": unsigned fields, each of which means `(code - zero) * scale`."""
    bits: int
    block: int = 1
    scales: str = ""
    zeros: str = ""
    """The dtypes in which each block has these for a column. The default zero is `middle`."""

    @property
    def is_integer(self) -> bool:
        return self.element == "int8"

    @property
    def is_narrow(self) -> bool:
        """Whether it stands for float32 weights, in fewer bits."""
        return self.arithmetic in ("float", "rounded") and self.element != "float32"

    @property
    def operand(self) -> np.dtype:
        if self.arithmetic == "pairs":
            return BFLOAT16
        return np.dtype(np.uint8 if self.is_integer else np.float32)

    @property
    def sums(self) -> np.dtype:
        return np.dtype(np.int32 if self.is_integer else np.float32)

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def group(self) -> int:
        """Values of a row that are rounded together. Their scale and their sum follow them."""
        return min(self.block, _LONGEST_GROUP)

    @property
    def group_bytes(self) -> int:
        return self.group + _GROUP_TRAILER_BYTES

    @property
    def row_bytes(self) -> int:
        """What a block takes from each row of the left operand."""
        if self.arithmetic == "rounded":
            return self.block // self.group * self.group_bytes
        return self.block * self.operand.itemsize

    @property
    def scale_bytes(self) -> int:
        return _ITEM_BYTES[self.scales]

    @property
    def header_bytes(self) -> int:
        """For each column of a block: its scale and its zero."""
        return self.scale_bytes + _ITEM_BYTES[self.zeros]

    @property
    def column_bytes(self) -> int:
        """For each column of a block, in all."""
        return self.header_bytes + self.block * self.bits // 8

    def padded(self, columns: int) -> int:
        """Narrow formats fill their last panel, so that their tiles need only one width."""
        grain = target().panel if self.is_narrow else target().lanes
        return -(-columns // grain) * grain

    def nbytes(self, depth: int, columns: int) -> int:
        return -(-depth // self.block) * self.column_bytes * self.padded(columns)


FLOATS: Final = WeightFormat("float", "float32", 32)
FLOAT16S: Final = WeightFormat("float", "float16", 16)
BFLOAT16S: Final = WeightFormat("float", "bfloat16", 16)
PAIRS: Final = WeightFormat("pairs", "bfloat16", 16, block=2)
BYTES: Final = WeightFormat("bytes", "int8", 8, block=4)
SMALL_BYTES: Final = BYTES._replace(arithmetic="small_bytes")


def codes(bits: int, block: int, scales: str, zeros: str = "") -> WeightFormat:
    return WeightFormat("float", "codes", bits, min(block, LONGEST_BLOCK), scales, zeros)


def tile_rows(weights: WeightFormat) -> int:
    """The most that a narrow format's tile takes."""
    if weights.arithmetic == "rounded":
        return target().tile_rows
    # Codes cost enough to widen that more rows are worth a tile of two vectors.
    return WIDE_ROWS * (target().tile_vectors // 2 if weights.element == "codes" else 1)
