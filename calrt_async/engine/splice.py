"""Runs many plans in one native call.

Python between two plans is slow, because each plan has pushed it out of the cache.
"""

from collections.abc import Iterable

import numpy as np

from calrt_async.core.tensors import address_of
from calrt_async.engine.repeat import index_error
from calrt_async.kernels.table import ADDRESS_TAG, FINISHED, OFFSET_BITS, TAG_SHIFT
from calrt_async.kernels.team import Seat
from calrt_async.planning.plan import ARENA, WEIGHTS, Plan


class Splice:
    """Plans that have neither jumps nor numpy steps, to run in turn in one arena."""

    def __init__(self) -> None:
        self.plans: list[Plan] = []
        self._regions: list[int] = []
        self._firsts: list[int] = []
        """Where each plan's regions start."""

    def add(self, plan: Plan, tensors: Iterable[int]) -> None:
        """`tensors` has the addresses of its inputs, and then of its outputs."""
        self.plans.append(plan)
        self._firsts.append(len(self._regions))
        self._regions += (0, 0, address_of(plan.literals), *tensors)

    def run(self, arena: np.ndarray, weights: np.ndarray, seat: Seat) -> None:
        plans = self.plans
        regions, firsts = np.array(self._regions, np.int64), np.array(self._firsts, np.int64)
        regions[firsts + ARENA], regions[firsts + WEIGHTS] = address_of(arena), address_of(weights)
        words = np.concatenate([plan.table for plan in plans])
        moves = np.repeat(firsts << OFFSET_BITS, [len(plan.table) for plan in plans])
        words += moves * (words >> TAG_SHIFT == ADDRESS_TAG)

        if any(plan.shareable for plan in plans):
            seat.invite()
        steps = sum([len(plan.nodes) for plan in plans])
        nanoseconds = sum([plan.nanoseconds for plan in plans])
        status = seat.run(address_of(words), steps, address_of(regions), nanoseconds)
        for plan in plans if status != FINISHED else ():
            if status < len(plan.nodes):
                raise index_error(plan, status)
            status -= len(plan.nodes)
