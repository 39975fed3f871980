"""Executors for one program, so that its requests can run at the same time."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from calrt_async.engine.executor import Executor
from calrt_async.kernels.team import Seat

ExecutorT = TypeVar("ExecutorT", bound=Executor)


class ExecutorPool(Generic[ExecutorT]):
    """Keeps the executors that `make` gives for later requests. Any thread may call it."""

    def __init__(self, make: Callable[[], ExecutorT]) -> None:
        self._make = make
        self.idle: list[ExecutorT] = []
        """Last in, first out, so that a light load keeps to one arena, which stays in the cache."""

    def take(self) -> ExecutorT:
        """An executor that is the caller's own until it is given back."""
        try:
            return self.idle.pop()
        except IndexError:
            return self._make()

    def give_back(self, executor: ExecutorT) -> None:
        self.idle.append(executor)

    def run(self, inputs: Sequence[Any], seat: Seat, **options: Any) -> list[Any]:
        """`Executor.run`, for executors whose outputs do not lie in memory of their own."""
        executor = self.take()
        try:
            return executor.run(inputs, seat, **options)
        finally:
            self.give_back(executor)

    def close(self) -> None:
        """Give back the memory of those that are idle. The pool stays usable."""
        while True:
            try:
                executor = self.idle.pop()
            except IndexError:
                return
            executor.close()
