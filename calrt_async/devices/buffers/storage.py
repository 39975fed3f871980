"""The device memory behind a buffer, and the rules for who may touch it when."""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from calrt_async.errors import ClosedError, DeviceLostError, InputError

if TYPE_CHECKING:
    from calrt_async.devices.open_device import OpenDevice

# One lock for the states of all buffers, so that two can change together. No hook runs under it.
_states = threading.Lock()
_abandoned: queue.SimpleQueue[Storage] = queue.SimpleQueue()


class Storage:
    """One allocation for each tensor of a buffer, freed once it is released and nobody uses it."""

    def __init__(self, label: str, device: OpenDevice, sizes: Mapping[str, int]) -> None:
        self.label = label
        self.device = device
        self.addresses: dict[str, int] = {}
        self._request: object = None
        self.released = False
        self._copies: set[object] = set()
        _release_abandoned()
        with device.in_use():
            self._generation = device.generation
            allocate = device.require("allocate")
            try:
                for name, nbytes in sizes.items():
                    self.addresses[name] = allocate(device.handle, nbytes)
            except BaseException:
                self.release()
                raise

    @property
    def in_flight(self) -> bool:
        return self._request is not None

    def release_with(self, owner: object) -> None:
        """Have the memory given back, in time, if `owner` is dropped without a release."""
        # A finalizer may run inside the plugin's own allocator, so this one only leaves a note.
        weakref.finalize(owner, _abandoned.put, self).atexit = False

    def release(self) -> None:
        with _states:
            self.released = True
        self._free_if_due()

    def check_alive(self) -> None:
        if self.released:
            raise ClosedError(f"{self.label} has been released")
        if self._generation != self.device.generation:
            raise DeviceLostError(
                f"{self.label} was lost when {self.device.name} was unplugged or reset"
            )

    @contextlib.contextmanager
    def copying(self, name: str) -> Iterator[int]:
        """The address of a tensor, which no request or release can take within the block."""
        copy = object()
        try:
            with _states:
                self._check_free()
                self._copies.add(copy)
            with self.device.in_use():
                self.check_alive()
                yield self.addresses[name]
        finally:
            with _states:
                self._copies.discard(copy)
            self._free_if_due()

    def claim_with(self, other: Storage, request: object) -> None:
        """Put both in flight, or neither."""
        with _states:
            self._check_alone()
            other._check_alone()
            self._request = other._request = request

    def land(self, request: object) -> None:
        with _states:
            if self._request is request:
                self._request = None
        self._free_if_due()

    def exchange(self, name: str, other: Storage, other_name: str) -> None:
        with _states:
            self._check_alone()
            other._check_alone()
            mine, theirs = self.addresses[name], other.addresses[other_name]
            self.addresses[name], other.addresses[other_name] = theirs, mine

    def _check_free(self) -> None:
        self.check_alive()
        if self.in_flight:
            raise InputError(f"{self.label} is in flight; wait for its request to end")

    def _check_alone(self) -> None:
        self._check_free()
        if self._copies:
            raise InputError(f"{self.label} is being copied by another thread")

    def _free_if_due(self) -> None:
        with _states:
            if not self.released or self.in_flight or self._copies:
                return
            addresses, self.addresses = self.addresses, {}
        if self._generation == self.device.generation:
            for address in addresses.values():
                self.device.free(address)


def _release_abandoned() -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            _abandoned.get_nowait().release()
