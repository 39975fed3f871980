"""Finite device memory with a real allocator, backed by host pages only where it is used."""

import bisect
import contextlib
import mmap
import threading
from collections import deque

import attrs
import numpy as np

from calrt_async.backend.types import MemoryUsage
from calrt_async.core.tensors import ALIGNMENT, aligned_bytes
from calrt_async.errors import DeviceError, DeviceLostError, DeviceMemoryError

TAG_SHIFT = 40
MAX_CAPACITY = 1 << TAG_SHIFT
_OWN_MAPPING_BYTES = 4 << 20  # below this, page faults would cost more than the heap wastes


@attrs.frozen
class _Block:
    start: int
    reserved: int
    data: np.ndarray


class DeviceMemory:
    """An address space of `capacity` bytes, handed out by best fit. Any thread may call it.

    As with hardware memory tagging, the high bits of an address differ for every allocation, so a
    stale address is an error and never reaches the block that took its place.
    """

    def __init__(self, name: str, capacity: int, *, alignment: int = ALIGNMENT) -> None:
        if not 0 < capacity <= MAX_CAPACITY:
            raise DeviceError(f"{name}: memory must be 1 to {MAX_CAPACITY:,} bytes, not {capacity}")
        self.name = name
        self.capacity = capacity
        self._alignment = alignment
        self._lock = threading.Lock()
        self._blocks: dict[int, _Block] = {}
        self._gaps = _Gaps(capacity)
        self._used = self._peak = 0
        self._last_tag = self._last_cleared_tag = 0
        self._abandoned: deque[int] = deque()

    def allocate(self, nbytes: int) -> int:
        """Reserve zeroed bytes and return their address, or raise `DeviceMemoryError`."""
        if nbytes < 0:
            raise DeviceError(f"{self.name}: cannot allocate {nbytes} bytes")
        reserved = -(-max(nbytes, 1) // self._alignment) * self._alignment
        with self._lock:
            self._collect()
            if reserved > self._gaps.largest:
                raise DeviceMemoryError(
                    f"{self.name} has no room for {nbytes:,} bytes: "
                    f"{self.capacity - self._used:,} of {self.capacity:,} are free, "
                    f"and the largest gap is {self._gaps.largest:,}"
                )
            data = self._host_pages(nbytes)
            start = self._gaps.take(reserved)
            self._last_tag += 1
            self._blocks[self._last_tag] = _Block(start, reserved, data)
            self._used += reserved
            self._peak = max(self._peak, self._used)
            return self._last_tag << TAG_SHIFT | start

    def free(self, address: int) -> None:
        """Give an allocation back. One that `clear` has already taken is ignored."""
        with self._lock:
            self._free(address)

    def abandon(self, address: int) -> None:
        """`free` for a finalizer, which may strike inside the lock: then the next call does it."""
        self._abandoned.append(address)
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def view(self, address: int, offset: int = 0, nbytes: int | None = None) -> np.ndarray:
        """The bytes from `address + offset`, by default to the end of their allocation."""
        block, inside = self._find(address)
        start, size = inside + offset, block.data.size
        end = size if nbytes is None else start + nbytes
        if not 0 <= start <= end <= size:
            raise DeviceError(
                f"{self.name}: bytes {start:,} to {end:,} are outside an allocation of {size:,}"
            )
        return block.data[start:end]

    def size(self, address: int) -> int:
        """The size that was asked for when the allocation was made."""
        return self._find(address)[0].data.size

    def reserved(self, address: int) -> int:
        """What the allocation counts for in `usage`: its size, rounded up to the alignment."""
        return self._find(address)[0].reserved

    def usage(self) -> MemoryUsage:
        with self._lock:
            self._collect()
            return MemoryUsage(self._used, self._peak)

    def clear(self, *, keep_peak: bool = True) -> None:
        """Lose every allocation, as when the power goes. Views that are still held stay safe."""
        with self._lock:
            self._last_cleared_tag = self._last_tag
            self._blocks = {}
            self._gaps = _Gaps(self.capacity)
            self._used = 0
            if not keep_peak:
                self._peak = 0

    def _collect(self) -> None:
        while self._abandoned:
            self._free(self._abandoned.popleft())

    def _free(self, address: int) -> None:
        if 0 < address >> TAG_SHIFT <= self._last_cleared_tag:
            return
        block, offset = self._find(address)
        if offset:
            raise DeviceError(f"{self.name}: {address:#x} is not the start of an allocation")
        del self._blocks[address >> TAG_SHIFT]
        self._gaps.give(block.start, block.reserved)
        self._used -= block.reserved

    def _find(self, address: int) -> tuple[_Block, int]:
        tag, location = divmod(address, MAX_CAPACITY)
        block = self._blocks.get(tag)
        if block is not None and 0 <= location - block.start < block.reserved:
            return block, location - block.start
        if block is not None or not 0 < tag <= self._last_tag:
            raise DeviceError(f"{self.name}: address {address:#x} is not allocated")
        if tag <= self._last_cleared_tag:
            raise DeviceLostError(f"{self.name} lost the memory at {address:#x} with its power")
        raise DeviceError(f"{self.name}: the memory at {address:#x} has been freed")

    def _host_pages(self, nbytes: int) -> np.ndarray:
        if nbytes < _OWN_MAPPING_BYTES:
            data = aligned_bytes(nbytes)
            data.fill(0)
            return data
        # A mapping takes a page when it is first touched and, unlike the heap, gives all back.
        try:
            pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise DeviceMemoryError(
                f"{self.name}: the host cannot back {nbytes:,} bytes of device memory: {error}"
            ) from error
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # only a hint, and some kernels lack it
                pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, np.uint8)


class _Gaps:
    """The free ranges of an address space. Neighbours merge."""

    def __init__(self, capacity: int) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._size_before: dict[int, int] = {}
        self._add(0, capacity)

    @property
    def largest(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

    def take(self, nbytes: int) -> int:
        size, start = self._by_size[bisect.bisect_left(self._by_size, (nbytes, 0))]
        self._remove(start, size)
        if size > nbytes:
            self._add(start + nbytes, size - nbytes)
        return start

    def give(self, start: int, nbytes: int) -> None:
        after = self._size_at.get(start + nbytes, 0)
        before = self._size_before.get(start, 0)
        if after:
            self._remove(start + nbytes, after)
        if before:
            self._remove(start - before, before)
        self._add(start - before, before + nbytes + after)

    def _add(self, start: int, size: int) -> None:
        bisect.insort(self._by_size, (size, start))
        self._size_at[start] = self._size_before[start + size] = size

    def _remove(self, start: int, size: int) -> None:
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        del self._size_at[start], self._size_before[start + size]
