"""Joins neighbouring calls of a segment, so that fewer tensors travel through memory.

No bit of a result changes, and each group still works at shapes that leave nothing to gain.
"""

from calrt_async.compiler.draft import Call, Scope
from calrt_async.compiler.stages import Segment
from calrt_async.planning.grouping import chains, gates, joins, rearranging
from calrt_async.planning.grouping.neighbours import Neighbours


def grouped(segment: Segment, scope: Scope) -> list[Call]:
    calls = rearranging.read_in_place(Neighbours(segment.calls, segment))
    calls = chains.link(Neighbours(calls, segment))
    calls = gates.prepare_rows(Neighbours(calls, segment))
    return joins.share_buffers(Neighbours(calls, segment), scope)
