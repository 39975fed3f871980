"""A plan's own small constants."""

from typing import Any

import numpy as np

from calrt_async.core.tape import later
from calrt_async.core.tensors import ALIGNMENT, aligned_bytes
from calrt_async.kernels.table import OFFSET_BITS, region_address, region_of
from calrt_async.planning.open_arrays import OpenArray
from calrt_async.planning.plan import LITERALS

_FIRST_OPEN = region_address(LITERALS) + (1 << OFFSET_BITS - 1)
"""Open arrays will follow the fixed ones. Until those are all known, they lie from here on."""


class Literals:
    """Each is stored once."""

    def __init__(self) -> None:
        self._fixed = bytearray()
        self._open: list[OpenArray] = []
        self._next_open = _FIRST_OPEN
        self._addresses: dict[bytes | int, int] = {}

    def address(self, array: np.ndarray | OpenArray) -> int:
        if isinstance(array, OpenArray):
            if array.slot not in self._addresses:
                self._addresses[array.slot] = self._next_open
                self._open.append(array)
                self._next_open += _padded(array.size * array.dtype.itemsize)
            return self._addresses[array.slot]
        if (content := array.tobytes()) not in self._addresses:
            self._addresses[content] = region_address(LITERALS) + len(self._fixed)
            self._fixed += content.ljust(_padded(len(content)), b"\0")
        return self._addresses[content]

    def finish(self, words: np.ndarray, addresses: np.ndarray) -> Any:
        """Give the block, and correct those of the `addresses` in `words` that are provisional."""
        found = words[addresses]
        is_open = (region_of(found) == LITERALS) & (found >= _FIRST_OPEN)
        words[addresses[is_open]] += region_address(LITERALS) + len(self._fixed) - _FIRST_OPEN
        return later(_block, bytes(self._fixed), *self._open)


def _padded(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _block(fixed: bytes, *arrays: np.ndarray) -> np.ndarray:
    content = b"".join([fixed, *[x.tobytes().ljust(_padded(x.nbytes), b"\0") for x in arrays]])
    block = aligned_bytes(len(content))
    block.data[:] = content
    return block
