"""Gathers every constant that a program reads into one block, which a device can take as it is."""

import contextlib
import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler.draft import Scope
from calrt_async.core.cpu_budget import available_cpus
from calrt_async.core.tensors import ALIGNMENT, TensorType, aligned_bytes
from calrt_async.formats.files import release_pages

_RELEASE_BYTES = 4 << 20
_MOST_THREADS = 4  # the work is mostly page faults, which do not scale much further
_BYTES_FOR_A_THREAD = 8 << 20


@attrs.define(eq=False)
class Weight(TensorType):
    offset: int | None = None
    """In the block. Strings are not there, and are known only by value."""


def gather_weights(scope: Scope, names: Iterable[str]) -> tuple[np.ndarray, dict[str, Weight]]:
    """The block, and each constant within it. Nothing in either refers to the model's file."""
    weights: dict[str, Weight] = {}
    total = 0
    for name in dict.fromkeys(names):
        if packed := scope.packed.get(name):
            weights[name] = Weight(packed.dtype, (packed.size,))
        elif (array := scope.constants.get(name)) is not None:
            weights[name] = Weight(
                array.dtype, array.shape, array if array.dtype.hasobject else None
            )
        if name in weights and weights[name].value is None:
            weights[name].offset = total
            total += -(-weights[name].nbytes // ALIGNMENT) * ALIGNMENT

    block = aligned_bytes(total)
    pending = deque((name, x, x.offset) for name, x in weights.items() if x.offset is not None)
    threads = min(total // _BYTES_FOR_A_THREAD, _MOST_THREADS)
    _in_threads(partial(_fill, block, pending, scope), threads)
    block.flags.writeable = False
    return block, weights


def _in_threads(work: Callable[[], None], most: int) -> None:
    """Run `work` here and on further CPUs. A thread pool would refuse once the main thread ends."""
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    with contextlib.ExitStack() as joining:
        with contextlib.suppress(RuntimeError):  # the process may start no more threads
            for _ in range(min(most, available_cpus()) - 1 if most > 1 else 0):
                thread = threading.Thread(target=attempt, name="calrt-pack", daemon=True)
                thread.start()
                joining.callback(thread.join)
        work()
    if errors:
        raise errors[0]


def _fill(block: np.ndarray, pending: deque[tuple[str, Weight, int]], scope: Scope) -> None:
    """Write weights into the block until none is left. Several threads may share `pending`."""
    unreleased = 0
    while True:
        try:
            name, x, offset = pending.popleft()
        except IndexError:
            return
        stored = np.ndarray(x.shape, x.dtype, block, offset)
        block[offset + x.nbytes : offset + x.nbytes + -x.nbytes % ALIGNMENT] = 0
        if name in scope.packed:
            sources = scope.packed[name].sources
            scope.packed[name].fill(stored)
        else:
            stored[...] = scope.constants[name]
            sources = [scope.constants[name]]
            stored.flags.writeable = False
            x.value = stored
        unreleased += x.nbytes
        if unreleased > _RELEASE_BYTES and any(map(release_if_mapped, sources)):
            unreleased = 0


def release_if_mapped(array: np.ndarray) -> bool:
    """Take a mapped file out of resident memory, so that weights are not held twice at the peak."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_mapped = (
        isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap)
    )
    if is_mapped:
        release_pages(owner.obj)
    return is_mapped
