"""How a plan's kernels find their memory."""

import ctypes
from collections.abc import Sequence

import numpy as np

from calrt_async.core.tensors import address_of
from calrt_async.planning.plan import FIRST_INPUT, Plan


class Binding:
    """A plan, with the address of each region that its table refers to."""

    __slots__ = ("addresses", "plan", "regions", "shared")

    def __init__(self, plan: Plan, arena: np.ndarray, weights: np.ndarray, inputs: int) -> None:
        self.plan = plan
        self.shared = [arena, weights, plan.literals]
        """The regions that stay the same from run to run."""
        count = FIRST_INPUT + inputs + len(plan.outputs)
        self.addresses = (ctypes.c_int64 * count)(*map(address_of, self.shared))
        self.regions = ctypes.addressof(self.addresses)

    def point_at(self, tensors: Sequence[np.ndarray]) -> bool:
        """Take a run's inputs and then its outputs. False if one is not C-contiguous."""
        addresses, region = self.addresses, FIRST_INPUT
        for x in tensors:
            if not x.flags.c_contiguous:
                return False
            addresses[region] = address_of(x)
            region += 1
        return True
