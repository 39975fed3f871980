"""Joins fragments into a plan, and gives every buffer its place."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from calrt_async.core import limits
from calrt_async.core.graph import Node
from calrt_async.core.tensors import TensorType, aligned_bytes
from calrt_async.errors import ModelError
from calrt_async.kernels.table import (
    ADDRESS_TAG,
    HEADER_WORDS,
    OFFSET_BITS,
    OFFSET_MASK,
    TAG_SHIFT,
    region_address,
    region_of,
)
from calrt_async.planning import arena
from calrt_async.planning.builder import FIRST_SLOT, Literals
from calrt_async.planning.plan import ARENA, FIRST_INPUT, NumpyStep, Place, Plan, Step, Stretch
from calrt_async.planning.strides import View

_STEP_NS = 100
_WORTH_WAKING_NS = 100_000


class Fragment(NamedTuple):
    """What a `Builder` made of one call. It serves every equal call on inputs of equal layout."""

    words: np.ndarray
    steps: Sequence[Step]
    sizes: Sequence[int]
    overwrites: Sequence[tuple[int, int]]
    """Pairs of slots, the first of which may take the place of the second."""
    outputs: Sequence[tuple[View, int, int]]
    """Each is a layout, a slot (negative if it has none), and an offset from that slot."""


class Linker:
    def __init__(self, inputs: int, outputs: int) -> None:
        self.literals = Literals()
        self._first_output = FIRST_INPUT + inputs
        self._first_buffer = self._first_output + outputs
        self._sizes: list[int] = []
        self._slots: list[int] = []
        self._overwrites: list[tuple[int, int]] = []
        self._placed: list[tuple[Fragment, Node, int]] = []

    def add(self, fragment: Fragment, node: Node, inputs: tuple[int, ...]) -> tuple[int, ...]:
        """Given the addresses of the inputs, returns those of all the fragment's slots."""
        first = region_address(self._first_buffer + len(self._sizes))
        slots = (
            *inputs,
            *range(first, first + (len(fragment.sizes) << OFFSET_BITS), 1 << OFFSET_BITS),
        )
        self._placed.append((fragment, node, len(self._slots)))
        self._sizes += fragment.sizes
        self._slots += slots
        for new, old in fragment.overwrites:
            if not slots[old] & OFFSET_MASK:
                self._overwrites.append((self._buffer(slots[new]), self._buffer(slots[old])))
        return slots

    def is_whole_buffer(self, layout: View, address: int) -> bool:
        """In C order, so that the buffer can be an output."""
        index = self._buffer(address)
        whole = index >= 0 and address & OFFSET_MASK == 0
        return whole and self._sizes[index] == layout.nbytes and layout.is_dense()

    def finish(self, outputs: Mapping[int, View]) -> Plan:
        """`outputs` are by address, and must be whole buffers."""
        steps: list[Step] = []
        nodes: list[Node] = []
        for fragment, node, _ in self._placed:
            steps += fragment.steps
            nodes += [node] * len(fragment.steps)
        starts = list(accumulate([step.words for step in steps], initial=0))
        words = self._joined_words()
        arena_bytes = self._place_buffers(words, starts, list(outputs))
        if arena_bytes > limits.MAX_BYTES:
            raise ModelError(
                f"activations need {arena_bytes:,} bytes; the limit is {limits.MAX_BYTES:,} "
                "(set CALRT_MAX_BYTES to raise it)"
            )
        literals, origin = aligned_bytes(len(self.literals.content)), words.ctypes.data
        literals.data[:] = self.literals.content
        return Plan(
            table=words,
            addresses=[origin + 8 * start for start in starts],
            schedule=_schedule(steps, starts, words),
            costs=steps,
            nodes=nodes,
            literals=literals,
            arena_bytes=arena_bytes,
            outputs=tuple([TensorType(y.dtype, y.shape) for y in outputs.values()]),
            nanoseconds=sum([step.nanoseconds + _STEP_NS for step in steps]),
            shareable=sum([s.nanoseconds for s in steps if s.tasks > 1]) > _WORTH_WAKING_NS,
        )

    def _buffer(self, address: Any) -> Any:
        return region_of(address) - self._first_buffer

    def _joined_words(self) -> np.ndarray:
        parts = [fragment.words for fragment, _, _ in self._placed]
        words = np.concatenate([np.empty(0, np.int64), *parts])
        first_slots = np.array([first for _, _, first in self._placed], np.int64)
        mentions = _mentions(words, FIRST_SLOT)
        own_first = np.repeat(first_slots, [len(part) for part in parts])[mentions]
        slots = np.array(self._slots, np.int64)[own_first + region_of(words[mentions]) - FIRST_SLOT]
        words[mentions] = slots + (words[mentions] & OFFSET_MASK)
        return words

    def _place_buffers(self, words: np.ndarray, starts: list[int], outputs: list[int]) -> int:
        """Move each buffer to the arena or an output. Lifetimes are read off the table itself."""
        mentions = _mentions(words, self._first_buffer)
        buffers = self._buffer(words[mentions]).tolist()
        steps = np.searchsorted(starts, mentions, "right").tolist()
        lasts = dict(zip(buffers, steps, strict=True))
        firsts = dict(zip(buffers[::-1], steps[::-1], strict=True))
        origins = {
            self._buffer(address): region_address(self._first_output + index)
            for index, address in enumerate(outputs)
        }
        hosts: dict[int, int] = {}  # the first buffer to have had the place that each takes over
        for new, old in self._overwrites:
            step = firsts[new]
            if lasts.get(old) != step or new in hosts or new in origins or old in origins:
                continue
            if buffers[bisect_left(steps, step) : bisect_right(steps, step)].count(old) == 1:
                hosts[new] = hosts.get(old, old)
                lasts[hosts[new]] = lasts[new]
        inner = [buffer for buffer in lasts if buffer not in origins and buffer not in hosts]
        offsets, size = arena.place(
            *([by[i] for i in inner] for by in (self._sizes, firsts, lasts))
        )
        for buffer, offset in zip(inner, offsets, strict=True):
            origins[buffer] = region_address(ARENA) + offset
        moved = np.array([origins[hosts.get(buffer, buffer)] for buffer in buffers], np.int64)
        words[mentions] = moved + (words[mentions] & OFFSET_MASK)
        return size


def _mentions(words: np.ndarray, first_region: int) -> np.ndarray:
    return np.flatnonzero((words >> TAG_SHIFT == ADDRESS_TAG) & (region_of(words) >= first_region))


def _schedule(steps: list[Step], starts: list[int], words: np.ndarray) -> list[Stretch | NumpyStep]:
    schedule: list[Stretch | NumpyStep] = []
    first = 0
    for index, step in enumerate(steps):
        if step.numpy is not None:
            record = starts[index] + HEADER_WORDS
            addresses = words[record : record + words[record - 1]].tolist()[::-1]
            inputs = [
                None if x is None else _place(x, addresses.pop()) if x.value is None else x.value
                for x in step.numpy.inputs
            ]
            outputs = [_place(y, addresses.pop()) for y in step.numpy.outputs]
            schedule += (
                Stretch(first, index - first),
                NumpyStep(index, step.numpy.op, inputs, outputs),
            )
            first = index + 1
    schedule.append(Stretch(first, len(steps) - first))
    return [part for part in schedule if not isinstance(part, Stretch) or part.length]


def _place(x: View, address: int) -> Place:
    return Place(region_of(address), address & OFFSET_MASK, x.dtype, x.shape, x.strides)
