"""Joins fragments into a plan, and gives every buffer its place."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from calrt_async.core import limits
from calrt_async.core.graph import Node
from calrt_async.core.tensors import TensorType, address_of, aligned_bytes
from calrt_async.errors import ModelError
from calrt_async.kernels import table
from calrt_async.kernels.table import OFFSET_MASK, region_address, region_of
from calrt_async.planning import arena
from calrt_async.planning.builder import FIRST_SLOT, Literals
from calrt_async.planning.plan import ARENA, FIRST_INPUT, NumpyStep, Place, Plan, Step, Stretch
from calrt_async.planning.strides import View

_REGION = 1 << table.OFFSET_BITS  # from one region's address to the next one's
_STEP_NS = 100  # what starting a step costs
_WORTH_WAKING_NS = 100_000  # less divisible work than this does not repay waking other threads


class Fragment(NamedTuple):
    """What a `Builder` made of one call. It serves every equal call on inputs of equal layout."""

    words: np.ndarray
    steps: Sequence[Step]
    sizes: Sequence[int]
    overwrites: Sequence[tuple[int, int]]
    """Pairs of slots, the first of which may take the place of the second."""
    layouts: Sequence[View]
    places: Sequence[tuple[int, int]]
    """Each output's slot (negative if it has none) and offset. Empty if all are known by value."""


class Linker:
    def __init__(self, inputs: int, outputs: int) -> None:
        self.literals = Literals()
        self._first_output = FIRST_INPUT + inputs
        self._first_buffer = self._first_output + outputs
        self._sizes: list[int] = []
        self._slots: list[int] = []
        self._overwrites: list[tuple[int, int]] = []
        self._words = [np.empty(0, np.int64)]
        self._first_slots = [0]
        """For each piece of `_words`, where its fragment's slots start in `_slots`."""
        self._steps: list[Step] = []
        self._nodes: list[Node] = []

    def add(self, fragment: Fragment, node: Node, inputs: tuple[int, ...]) -> tuple[int, ...]:
        """Given the addresses of the inputs, returns those of all the fragment's slots."""
        first = region_address(self._first_buffer + len(self._sizes))
        slots = (*inputs, *range(first, first + len(fragment.sizes) * _REGION, _REGION))
        self._words.append(fragment.words)
        self._first_slots.append(len(self._slots))
        self._steps += fragment.steps
        self._nodes += [node] * len(fragment.steps)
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
        steps, words = self._steps, self._joined_words()
        starts = list(accumulate([step.words for step in steps], initial=0))
        arena_bytes = self._place_buffers(words, starts, list(outputs))
        if arena_bytes > limits.MAX_BYTES:
            raise ModelError(
                f"activations need {arena_bytes:,} bytes; the limit is {limits.MAX_BYTES:,} "
                "(set CALRT_MAX_BYTES to raise it)"
            )
        literals = aligned_bytes(len(self.literals.content))
        literals.data[:] = self.literals.content
        return Plan(
            table=words,
            addresses=(address_of(words) + words.itemsize * np.array(starts)).tolist(),
            schedule=_schedule(steps, starts, words),
            costs=steps,
            nodes=self._nodes,
            literals=literals,
            arena_bytes=arena_bytes,
            outputs=tuple([TensorType(y.dtype, y.shape) for y in outputs.values()]),
            nanoseconds=sum([step.nanoseconds + _STEP_NS for step in steps]),
            shareable=sum([s.nanoseconds for s in steps if s.tasks > 1]) > _WORTH_WAKING_NS,
        )

    def _buffer(self, address: Any) -> Any:
        return region_of(address) - self._first_buffer

    def _joined_words(self) -> np.ndarray:
        """The fragments' words in a row, with each slot replaced by the address it was given."""
        words = np.concatenate(self._words)
        mentions = _mentions(words, FIRST_SLOT)
        first_slots = np.repeat(self._first_slots, [len(piece) for piece in self._words])
        slots = first_slots[mentions] + region_of(words[mentions]) - FIRST_SLOT
        words[mentions] = np.array(self._slots, np.int64)[slots] + (words[mentions] & OFFSET_MASK)
        return words

    def _place_buffers(self, words: np.ndarray, starts: list[int], outputs: list[int]) -> int:
        """Move each buffer to the arena or an output. Lifetimes are read off the words."""
        mentions = _mentions(words, self._first_buffer)
        buffers = self._buffer(words[mentions]).tolist()
        steps = np.searchsorted(starts, mentions, "right").tolist()
        firsts = dict(zip(buffers[::-1], steps[::-1], strict=True))
        lasts = dict(zip(buffers, steps, strict=True))
        homes = {
            self._buffer(address): region_address(self._first_output + index)
            for index, address in enumerate(outputs)
        }
        hosts: dict[int, int] = {}  # the first buffer to have had the place that each takes over
        for new, old in self._overwrites:
            step = firsts[new]
            is_free = lasts.get(old) == step and old not in homes
            needs_place = new not in hosts and new not in homes
            if is_free and needs_place and _mentioned_in(step, steps, buffers).count(old) == 1:
                hosts[new] = hosts.get(old, old)
                lasts[hosts[new]] = lasts[new]
        inner = [buffer for buffer in lasts if buffer not in homes and buffer not in hosts]
        offsets, arena_bytes = arena.place(
            [self._sizes[b] for b in inner], [firsts[b] for b in inner], [lasts[b] for b in inner]
        )
        homes |= {b: region_address(ARENA) + at for b, at in zip(inner, offsets, strict=True)}
        homes |= {buffer: homes[host] for buffer, host in hosts.items()}
        bases = np.array([homes[buffer] for buffer in buffers], np.int64)
        words[mentions] = bases + (words[mentions] & OFFSET_MASK)
        return arena_bytes


def _mentioned_in(step: int, steps: list[int], buffers: list[int]) -> list[int]:
    return buffers[bisect_left(steps, step) : bisect_right(steps, step)]


def _mentions(words: np.ndarray, first_region: int) -> np.ndarray:
    """Where the words hold addresses in that region or a later one."""
    is_address = words >> table.TAG_SHIFT == table.ADDRESS_TAG
    return np.flatnonzero(is_address & (region_of(words) >= first_region))


def _schedule(steps: list[Step], starts: list[int], words: np.ndarray) -> list[Stretch | NumpyStep]:
    """The numpy steps, and the stretches of native ones around them."""
    schedule: list[Stretch | NumpyStep] = []
    first = 0
    for index, step in enumerate(steps):
        if step.numpy is not None:
            addresses = iter(words[starts[index] + table.HEADER_WORDS : starts[index + 1]].tolist())
            inputs = [_operand(x, addresses) for x in step.numpy.inputs]
            outputs = [_operand(y, addresses) for y in step.numpy.outputs]
            schedule.append(Stretch(first, index - first))
            schedule.append(NumpyStep(index, step.numpy.op, inputs, outputs))
            first = index + 1
    schedule.append(Stretch(first, len(steps) - first))
    return [part for part in schedule if not isinstance(part, Stretch) or part.length]


def _operand(x: View | None, addresses: Iterator[int]) -> Any:
    """Its value if that is known, else its `Place`, at the next address in the step's record."""
    if x is None or x.value is not None:
        return x and x.value
    address = next(addresses)
    return Place(region_of(address), address & OFFSET_MASK, x.dtype, x.shape, x.strides)
