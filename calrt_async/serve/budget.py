"""What clients may cost the server: memory while it holds their data, and time while it waits."""

from calrt_async.errors import QueueFullError

PATIENCE_SECONDS = 60.0
"""How long the server waits for a request's headers, or for one step of a body or an answer."""
STEP_BYTES = 256 << 10
"""The progress that renews the wait. If any byte did, a trickle could hold memory for ever."""


class Budget:
    """A limit on the bytes that all requests in progress hold together."""

    def __init__(self, limit: int, contents: str) -> None:
        self._room = limit
        self._contents = contents
        self._held: dict[object, int] = {}

    def hold(self, holder: object, size: int) -> None:
        """Set the share of `holder` to `size`, or raise `QueueFullError`."""
        growth = size - self._held.get(holder, 0)
        if growth > self._room:
            raise QueueFullError(f"the server holds as much {self._contents} as it may; try again")
        self._room -= growth
        self._held[holder] = size

    def release(self, holder: object) -> None:
        self._room += self._held.pop(holder, 0)
