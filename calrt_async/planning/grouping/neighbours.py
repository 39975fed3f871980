"""Who makes and who reads each value of a segment."""

from collections import Counter

from calrt_async.compiler.draft import Call
from calrt_async.compiler.internal_ops import Fused
from calrt_async.compiler.stages import Segment
from calrt_async.ops.base import Operator


class Neighbours:
    def __init__(self, calls: list[Call], segment: Segment) -> None:
        self.calls = calls
        self._needed = segment.needed
        self._makers = {name: call for call in calls for name in call.outputs}
        reads = [(name, call) for call in calls for name in call.reads]
        self._readers = dict(reads)
        self._uses = Counter([name for name, _ in reads] + segment.outputs)

    def is_run(self, call: Call) -> bool:
        """Whether it is left to the run, and need not be worked out while planning."""
        return self._needed.isdisjoint(call.outputs)

    def sole_reader(self, call: Call) -> Call | None:
        """Of the call's only result, which is read just once."""
        if len(call.outputs) > 1 or self._uses[call.outputs[0]] != 1 or not self.is_run(call):
            return None
        return self._readers.get(call.outputs[0])

    def sole_source(self, name: str) -> Call | None:
        """The call that makes `name`, if only one reads that."""
        call = self._makers.get(name)
        return call if call and self.sole_reader(call) else None


def leading(op: Operator) -> Operator | None:
    """The operator itself, or the one whose result its formula finishes."""
    return op.producer if type(op) is Fused else op
