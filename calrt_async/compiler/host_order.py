"""Moves calls that run on the host to either end of a graph, so that they cut fewer plans."""

from collections.abc import Collection, Sequence

from calrt_async.compiler.draft import Call


def host_calls_outermost(calls: Sequence[Call], on_host: Collection[Call]) -> list[Call]:
    """First those that need no other kind of call, and last those that no other kind needs."""
    movable = {call for call in calls if call in on_host and call.op.pure and not call.bodies}
    if not movable:
        return list(calls)
    first, rest, made_later = [], [], set[str]()
    for call in calls:
        if call in movable and made_later.isdisjoint(call.reads):
            first.append(call)
        else:
            rest.append(call)
            made_later.update(call.outputs)
    middle, last, read_earlier = [], [], set[str]()
    for call in reversed(rest):
        if call in movable and read_earlier.isdisjoint(call.outputs):
            last.append(call)
        else:
            middle.append(call)
            read_earlier.update(call.reads)
    return [*first, *reversed(middle), *reversed(last)]
