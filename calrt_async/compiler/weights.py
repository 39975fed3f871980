"""Gathers every constant that a program reads into one block, which a device can take as it is."""

import mmap
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler.draft import Scope
from calrt_async.core.tensors import ALIGNMENT, TensorType, aligned_bytes
from calrt_async.formats.files import release_pages

_RELEASE_BYTES = 4 << 20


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

    block, unreleased = aligned_bytes(total), 0
    for name, x in weights.items():
        if (offset := x.offset) is None:
            continue
        stored = np.ndarray(x.shape, x.dtype, block, offset)
        block[offset + x.nbytes : offset + x.nbytes + -x.nbytes % ALIGNMENT] = 0
        if name in scope.packed:
            source = scope.packed[name].source
            scope.packed[name].fill(stored)
        else:
            source = stored[...] = scope.constants[name]
            stored.flags.writeable = False
            x.value = stored
        unreleased += x.nbytes
        if unreleased > _RELEASE_BYTES and _release_if_mapped(source):
            unreleased = 0
    block.flags.writeable = False
    return block, weights


def _release_if_mapped(array: np.ndarray) -> bool:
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
