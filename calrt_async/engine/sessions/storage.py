"""Where states keep their tensors. Memory goes back when nothing refers to it any more."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

_SHARED_BYTES = 128 << 10


class AddressSpace(Protocol):
    """A `DeviceMemory`."""

    def allocate(self, nbytes: int) -> int: ...
    def view(self, address: int) -> np.ndarray: ...
    def abandon(self, address: int) -> None: ...


class Lease:
    """Holds an allocation. Its bytes stay safe to touch even if the device has lost them."""

    __slots__ = ("_address", "_storage", "data")

    def __init__(self, storage: "DeviceStorage", address: int, data: np.ndarray) -> None:
        self._storage, self._address, self.data = storage, address, data

    def __del__(self) -> None:
        self._storage.give_back(self._address)


class Kept:
    __slots__ = ("array", "lease")

    def __init__(self, array: np.ndarray, lease: Lease | None = None) -> None:
        self.array, self.lease = array, lease


def along_first_axis(x: np.ndarray) -> Iterable[np.ndarray]:
    """Views, also where iterating would give scalars."""
    return x if x.ndim > 1 else [x[at, ...] for at in range(len(x))]


class Storage:
    """On the host."""

    def keep_each(self, tensors: np.ndarray) -> list[Kept]:
        """Copies of those that lie along the first axis.

        Small ones share an allocation, which would otherwise be much of the cost of their steps.
        """
        if len(tensors) > 1 and tensors.nbytes > _SHARED_BYTES:
            return [self.keep_each(tensors[at : at + 1])[0] for at in range(len(tensors))]
        room = self._room_for(tensors)
        room.array[...] = tensors
        return [Kept(x, room.lease) for x in along_first_axis(room.array)]

    def _room_for(self, x: np.ndarray) -> Kept:
        return Kept(np.empty(x.shape, x.dtype))


class DeviceStorage(Storage):
    def __init__(self, memory: AddressSpace, reserve: Callable[[int], int] | None) -> None:
        self._memory, self._reserve = memory, reserve or memory.allocate
        self._leased: dict[int, bool] = {}

    def lease(self, nbytes: int) -> Lease:
        address = self._reserve(nbytes)
        self._leased[address] = True
        return Lease(self, address, self._memory.view(address))

    def give_back(self, address: int) -> None:
        if self._leased.pop(address, False):
            self._memory.abandon(address)

    def close(self) -> None:
        for address in [*self._leased]:
            self.give_back(address)

    def _room_for(self, x: np.ndarray) -> Kept:
        lease = self.lease(x.nbytes)
        return Kept(np.ndarray(x.shape, x.dtype, lease.data), lease)
