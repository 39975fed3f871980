"""Joins fragments into a plan, and gives every buffer its place."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, count
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from calrt_async.core.graph import Node
from calrt_async.core.open_sizes import OpenSize, now, same
from calrt_async.core.tape import later
from calrt_async.core.tensors import Shape, TensorType, address_of
from calrt_async.kernels import table
from calrt_async.kernels.table import OFFSET_MASK, region_address, region_of
from calrt_async.planning import costs
from calrt_async.planning.arena import Lifetimes
from calrt_async.planning.builder import FIRST_SLOT
from calrt_async.planning.literals import Literals
from calrt_async.planning.open_arrays import open_vector, split
from calrt_async.planning.plan import ARENA, FIRST_INPUT, NumpyStep, Place, Plan, Step, Stretch
from calrt_async.planning.strides import Strides, View

_REGION = 1 << table.OFFSET_BITS  # from one region's address to the next one's

OpenWords = Sequence[tuple[int, OpenSize]]


class Fragment(NamedTuple):
    """What a `Builder` made of one call. It serves every equal call on inputs of equal layout."""

    words: np.ndarray
    open_words: OpenWords
    """The sizes that some of the words follow, by index."""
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
        self._fragments: list[Fragment] = []
        self._first_slots: list[int] = []
        """For each fragment, where its slots start in `_slots`."""
        self._steps: list[Step] = []
        self._nodes: list[Node] = []

    def add(self, fragment: Fragment, node: Node, inputs: tuple[int, ...]) -> tuple[int, ...]:
        """Given the addresses of the inputs, returns those of all the fragment's slots."""
        first = region_address(self._first_buffer + len(self._sizes))
        slots = (*inputs, *range(first, first + len(fragment.sizes) * _REGION, _REGION))
        self._fragments.append(fragment)
        self._first_slots.append(len(self._slots))
        self._steps += fragment.steps
        self._nodes += [node] * len(fragment.steps)
        self._sizes += fragment.sizes
        self._slots += slots
        for new, old in fragment.overwrites:
            if _is_start(slots[old]):
                self._overwrites.append((self._buffer(slots[new]), self._buffer(slots[old])))
        return slots

    def is_whole_buffer(self, layout: View, address: int) -> bool:
        """In C order, so that the buffer can be an output."""
        index = self._buffer(address)
        whole = index >= 0 and _is_start(address) and layout.is_dense()
        return whole and self._sizes[index] == layout.nbytes

    def finish(self, outputs: Mapping[int, View]) -> Any:
        """The plan, which is to come later if anything in it is open.

        `outputs` are by address, and must be whole buffers.
        """
        steps, (words, open_words) = self._steps, self._joined_words()
        starts = list(accumulate([step.words for step in steps], initial=0))
        literals = self.literals.finish(words, _mentions(words, 0))
        finished, arena_bytes = self._place_buffers(words, open_words, starts, list(outputs))
        numbers = [n for step in steps for n in (step.flops, step.nbytes, step.tasks)]
        has_numpy = any(step.numpy for step in steps)
        add_up = partial(costs.add_up, [step.kind for step in steps], has_numpy)
        return later(
            partial(_plan, self._nodes, words.itemsize * np.array(starts)),
            finished,
            _schedule(steps, starts, finished),
            later(add_up, open_vector(*split(numbers, np.float64))),
            literals,
            arena_bytes,
            tuple([TensorType(y.dtype, y.shape) for y in outputs.values()]),
        )

    def _buffer(self, address: Any) -> Any:
        return region_of(now(address)) - self._first_buffer

    def _joined_words(self) -> tuple[np.ndarray, OpenWords]:
        """The fragments' words in a row, with each slot replaced by the address it was given."""
        words = np.concatenate([np.empty(0, np.int64), *[f.words for f in self._fragments]])
        lengths = [len(fragment.words) for fragment in self._fragments]
        pieces = zip(self._fragments, accumulate(lengths, initial=0), strict=False)
        open_words = [(start + at, size) for f, start in pieces for at, size in f.open_words]
        mentions = _mentions(words, FIRST_SLOT)
        first_slots = np.repeat(np.array(self._first_slots, np.int64), lengths)
        slots = first_slots[mentions] + region_of(words[mentions]) - FIRST_SLOT
        addresses, open_addresses = split(self._slots, np.int64)
        words[mentions] = addresses[slots] + (words[mentions] & OFFSET_MASK)
        if sizes := dict(open_addresses):
            pairs = zip(mentions.tolist(), slots.tolist(), strict=True)
            open_words += [(index, sizes[slot]) for index, slot in pairs if slot in sizes]
        return words, open_words

    def _place_buffers(
        self, words: np.ndarray, open_words: OpenWords, starts: list[int], outputs: list[int]
    ) -> tuple[Any, Any]:
        """The table with each buffer moved to an output or the arena, and the arena's size."""
        mentions = _mentions(words, self._first_buffer)
        buffers = self._buffer(words[mentions]).tolist()
        homes = {
            self._buffer(address): region_address(self._first_output + index)
            for index, address in enumerate(outputs)
        }
        bases = np.array([homes.get(buffer, region_address(ARENA)) for buffer in buffers], np.int64)
        words[mentions] = bases + (words[mentions] & OFFSET_MASK)

        steps = np.searchsorted(starts, mentions, "right").tolist()
        lives, hosts = self._lives(buffers, steps, homes)
        sizes = open_vector(*split([self._sizes[buffer] for buffer in lives], np.int64))
        placed = later(Lifetimes(list(lives.values())).place, sizes)
        indices = {buffer: index for index, buffer in enumerate(lives)}
        owners = np.array([indices.get(hosts.get(b, b), -1) for b in buffers], np.int64)
        moves = later(np.take, later(getitem, placed, 0), owners[owners >= 0])
        finished = later(_moved, open_vector(words, open_words), mentions[owners >= 0], moves)
        return finished, later(getitem, placed, 1)

    def _lives(
        self, buffers: list[int], steps: list[int], outputs: Container[int]
    ) -> tuple[dict[int, tuple[int, int]], dict[int, int]]:
        """The first and last step of each buffer that needs a place in the arena.

        And for each that overwrites another, the first to have had that place.
        """
        firsts = dict(zip(buffers[::-1], steps[::-1], strict=True))
        lasts = dict(zip(buffers, steps, strict=True))
        hosts: dict[int, int] = {}
        for new, old in self._overwrites:
            step = firsts[new]
            is_free = lasts.get(old) == step and old not in outputs
            needs_place = new not in hosts and new not in outputs
            if is_free and needs_place and _mentioned_in(step, steps, buffers).count(old) == 1:
                hosts[new] = hosts.get(old, old)
                lasts[hosts[new]] = lasts[new]
        inner = [buffer for buffer in lasts if buffer not in outputs and buffer not in hosts]
        return {buffer: (firsts[buffer], lasts[buffer]) for buffer in inner}, hosts


def _is_start(address: int) -> bool:
    return same(address, now(address) & ~OFFSET_MASK)


def _moved(words: np.ndarray, mentions: np.ndarray, moves: np.ndarray) -> np.ndarray:
    moved = words.copy()
    moved[mentions] += moves
    return moved


def _plan(
    nodes: Sequence[Node],
    starts: np.ndarray,
    words: np.ndarray,
    schedule: Sequence[Stretch | NumpyStep],
    guesses: costs.Costs,
    literals: np.ndarray,
    arena_bytes: int,
    outputs: tuple[TensorType, ...],
) -> Plan:
    return Plan(
        table=words, addresses=(address_of(words) + starts).tolist(), schedule=schedule,
        costs=guesses, nodes=nodes, literals=literals, arena_bytes=arena_bytes, outputs=outputs,
        nanoseconds=guesses.nanoseconds, shareable=guesses.shareable,
    )  # fmt: skip


def _mentioned_in(step: int, steps: list[int], buffers: list[int]) -> list[int]:
    return buffers[bisect_left(steps, step) : bisect_right(steps, step)]


def _mentions(words: np.ndarray, first_region: int) -> np.ndarray:
    """Where the words hold addresses in that region or a later one."""
    is_address = words >> table.TAG_SHIFT == table.ADDRESS_TAG
    return np.flatnonzero(is_address & (region_of(words) >= first_region))


def _schedule(steps: list[Step], starts: list[int], words: Any) -> list[Stretch | NumpyStep]:
    """The numpy steps, and the stretches of native ones around them."""
    schedule: list[Stretch | NumpyStep] = []
    first = 0
    for index, step in enumerate(steps):
        if step.numpy is not None:
            record = count(starts[index] + table.HEADER_WORDS)
            inputs = [_operand(x, words, record) for x in step.numpy.inputs]
            outputs = [_operand(y, words, record) for y in step.numpy.outputs]
            schedule.append(Stretch(first, index - first))
            schedule.append(NumpyStep(index, step.numpy.op, inputs, outputs))
            first = index + 1
    schedule.append(Stretch(first, len(steps) - first))
    return [part for part in schedule if not isinstance(part, Stretch) or part.length]


def _operand(x: View | None, words: Any, record: Iterator[int]) -> Any:
    """Its value if that is known, else its `Place`, at the next address in the step's record."""
    if x is None or x.value is not None:
        return x and x.value
    return later(_place, words, next(record), x.dtype, x.shape, x.strides)


def _place(words: np.ndarray, index: int, dtype: np.dtype, shape: Shape, strides: Strides) -> Place:
    address = words.item(index)
    return Place(region_of(address), address & OFFSET_MASK, dtype, shape, strides)
