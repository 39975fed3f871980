"""Joins fragments into a plan, and gives every buffer its place."""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, count
from operator import getitem
from typing import Any, NamedTuple

import attrs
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
    early: "Fragment | None" = None
    """Steps on the same slots, which run once before the loop that the call is in."""


class Label:
    """A place between two steps."""

    step: int
    """The one that follows, once the plan is being finished."""


class _Use(NamedTuple):
    fragment: Fragment
    first_slot: int
    """Where its slots start among the linker's."""
    node: Node
    repeats: int


@attrs.define
class _Loop:
    top: int
    """Where it starts among the linker's entries."""
    repeats: int
    """How often its steps may run, with the trips of the loops around it."""
    first_buffer: int
    carried: Container[int]
    """The buffers that change from trip to trip, though they are older than `first_buffer`."""


class Linker:
    def __init__(self, inputs: int, outputs: int) -> None:
        self.literals = Literals()
        self._first_output = FIRST_INPUT + inputs
        self._first_buffer = self._first_output + outputs
        self._sizes: list[int] = []
        self._slots: list[int] = []
        self._overwrites: list[tuple[int, int]] = []
        self._entries: list[_Use | Label] = []
        self._jumps: list[tuple[Label, Label]] = []
        """The place after each, and its target."""
        self._loops: list[_Loop] = []

    def add(self, fragment: Fragment, node: Node, inputs: tuple[int, ...]) -> tuple[int, ...]:
        """Given the addresses of the inputs, returns those of all the fragment's slots."""
        first = region_address(self._first_buffer + len(self._sizes))
        slots = (*inputs, *range(first, first + len(fragment.sizes) * _REGION, _REGION))
        self._entries.append(_Use(fragment, len(self._slots), node, _repeats(self._loops)))
        if fragment.early is not None:
            *outer, loop = self._loops
            early = _Use(fragment.early, len(self._slots), node, _repeats(outer))
            self._entries.insert(loop.top, early)
            loop.top += 1
        self._sizes += fragment.sizes
        self._slots += slots
        for new, old in fragment.overwrites:
            if _is_start(slots[old]):
                self._overwrites.append((self._buffer(slots[new]), self._buffer(slots[old])))
        return slots

    def place(self, label: Label) -> None:
        self._entries.append(label)

    def aim(self, target: Label) -> None:
        """Say where the jump that was added last leads."""
        self._entries.append(after := Label())
        self._jumps.append((after, target))

    @contextlib.contextmanager
    def repeating(self, times: int, carried: Sequence[int]) -> Iterator[Label]:
        """Around the steps of a trip, which change the buffers at `carried`. Gives their start."""
        repeats, buffers = _repeats(self._loops) * times, {*map(self._buffer, carried)}
        self._loops.append(_Loop(len(self._entries), repeats, len(self._sizes), buffers))
        self._entries.append(top := Label())
        yield top
        self._loops.pop()

    def invariant(self, addresses: Sequence[int]) -> tuple[int, ...]:
        """Which of these hold the same in every trip of the present loop. None, outside a loop."""
        if not self._loops:
            return ()
        loop, buffers = self._loops[-1], enumerate(map(self._buffer, addresses))
        return tuple([i for i, b in buffers if b < loop.first_buffer and b not in loop.carried])

    def is_whole_buffer(self, layout: View, address: int) -> bool:
        """In C order, so that the buffer can be an output."""
        index = self._buffer(address)
        whole = index >= 0 and _is_start(address) and layout.is_dense()
        return whole and self._sizes[index] == layout.nbytes

    def finish(self, outputs: Mapping[int, View]) -> Any:
        """The plan, which is to come later if anything in it is open.

        `outputs` are by address, and must be whole buffers.
        """
        steps, nodes, numbers = self._in_order()
        words, open_words = self._joined_words()
        starts = list(accumulate([step.words for step in steps], initial=0))
        for after, target in self._jumps:
            at, record = after.step - 1, starts[after.step - 1] + table.HEADER_WORDS
            words[record : record + 2] = target.step - at, starts[target.step] - starts[at]
        literals = self.literals.finish(words, _mentions(words, 0))
        finished, arena_bytes = self._place_buffers(words, open_words, starts, list(outputs))
        has_numpy = any(step.numpy for step in steps)
        add_up = partial(costs.add_up, [step.kind for step in steps], has_numpy)
        return later(
            partial(_plan, nodes, words.itemsize * np.array(starts)),
            finished,
            _schedule(steps, starts, finished),
            later(add_up, open_vector(*split(numbers, np.float64))),
            literals,
            arena_bytes,
            tuple([TensorType(y.dtype, y.shape) for y in outputs.values()]),
        )

    def _in_order(self) -> tuple[list[Step], list[Node], list[int]]:
        """The steps, their nodes, and what `costs.add_up` takes. Each label learns its step."""
        steps, nodes, numbers = list[Step](), list[Node](), list[int]()
        for entry in self._entries:
            if isinstance(entry, Label):
                entry.step = len(steps)
                continue
            for step in entry.fragment.steps:
                steps.append(step)
                nodes.append(entry.node)
                numbers += (step.flops, step.nbytes, step.tasks, entry.repeats)
        return steps, nodes, numbers

    def _buffer(self, address: Any) -> Any:
        return region_of(now(address)) - self._first_buffer

    def _joined_words(self) -> tuple[np.ndarray, OpenWords]:
        """The fragments' words in a row, with each slot replaced by the address it was given."""
        uses = [entry for entry in self._entries if isinstance(entry, _Use)]
        fragments = [use.fragment for use in uses]
        words = np.concatenate([np.empty(0, np.int64), *[f.words for f in fragments]])
        lengths = [len(fragment.words) for fragment in fragments]
        pieces = zip(fragments, accumulate(lengths, initial=0), strict=False)
        open_words = [(start + at, size) for f, start in pieces for at, size in f.open_words]
        mentions = _mentions(words, FIRST_SLOT)
        first_slots = np.repeat(np.array([use.first_slot for use in uses], np.int64), lengths)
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
        for after, target in self._jumps:
            if target.step < after.step:
                _span_loop(firsts, lasts, target.step + 1, after.step)  # these count from 1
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


def _repeats(loops: Sequence[_Loop]) -> int:
    return loops[-1].repeats if loops else 1


def _span_loop(firsts: dict[int, int], lasts: dict[int, int], top: int, end: int) -> None:
    """A buffer that is used both within a loop and outside it lives through all of the loop."""
    for buffer, last in lasts.items():
        if firsts[buffer] < top <= last < end:
            lasts[buffer] = end
        elif top < firsts[buffer] <= end < last:
            firsts[buffer] = top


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
