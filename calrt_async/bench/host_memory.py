"""How much of the host's memory the process has taken since some moment. It needs Linux."""

import contextlib
import ctypes
import gc
from pathlib import Path


class _Heap(ctypes.Structure):
    """The part of glibc's `mallinfo2` that counts what is in use, among the rest."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


class Growth:
    """The greater of two counts, since each misses something.

    Resident pages miss memory that an earlier model freed and the allocator kept. The allocator's
    own count misses what is mapped without it.
    """

    def __init__(self) -> None:
        self._start = _counts()

    def bytes(self) -> int | None:
        grown = [max(now - self._start[name], 0) for name, now in _counts().items()]
        return max(grown, default=None)


def _counts() -> dict[str, int]:
    gc.collect()
    counts = {}
    with contextlib.suppress(AttributeError, OSError, TypeError):  # on any other C library
        library = ctypes.CDLL(None)
        library.malloc_trim(0)
        library.mallinfo2.restype = _Heap
        heap = library.mallinfo2()
        counts["allocated"] = heap.mapped + heap.allocated
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"RssAnon:"):
                counts["resident"] = int(line.split()[1]) << 10
    return counts
