"""What a request returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs


@attrs.frozen
class Timing:
    """Where a request's time went, in seconds. Members of a batch share all but `queue`."""

    queue: float
    """From the call until a worker started on it."""
    transfer: float
    """Copies to and from the device."""
    compute: float
    """The rest of the time that the backend took."""
    modelled: float | None
    """What a simulated device would have taken. It comes from a model, not from a clock."""


class Outputs(Mapping[str, Any]):
    """A request's outputs by name, in graph order. The arrays are the caller's to keep."""

    __slots__ = (
        "_compute",
        "_modelled",
        "_queue",
        "_sharers",
        "_state",
        "_transfer",
        "_values",
        "device",
    )

    def __init__(
        self,
        values: dict[str, Any],
        device: str,
        queue: float,
        transfer: float,
        compute: float,
        modelled: float | None,
        state: Any = None,
        sharers: int = 1,
    ) -> None:
        self._values, self._state = values, state
        self._sharers = sharers  # how many requests its run answered
        # A `Timing` is made only on demand, because most callers never look.
        self._queue = queue
        self._transfer = transfer
        self._compute = compute
        self._modelled = modelled
        self.device = device
        """The name of the device that ran the request."""

    @property
    def timing(self) -> Timing:
        return Timing(self._queue, self._transfer, self._compute, self._modelled)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._values[name]
        except KeyError as error:
            error.add_note(f"the outputs are: {', '.join(map(repr, self._values))}")
            raise

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Outputs({self._values!r}, device={self.device!r})"
