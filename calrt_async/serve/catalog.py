"""The models that a server has now, and which of them requests are still using."""

import collections
import contextlib
import threading
from collections.abc import Collection, ItemsView, Iterator, Mapping, ValuesView

from calrt_async import Embedder, Generator, Model

Served = Model | Generator | Embedder


class Catalog(Mapping[str, Served]):
    """A view of a mapping that its owner may change, or that `replace` changes from any thread."""

    def __init__(self, models: Mapping[str, Served]) -> None:
        self._models = models
        self._users: collections.Counter[Served] = collections.Counter()
        self._lock = threading.Lock()
        self.reloads: dict[tuple[str, str], int] = {}
        """How many there were, by a model's name and their outcome."""
        self.stale: set[str] = set()
        """The models whose files have changed to something that does not load."""

    def __getitem__(self, name: str) -> Served:
        return self._models[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    # The inherited views would look each name up again, perhaps after it has gone.
    def items(self) -> ItemsView[str, Served]:
        return self._models.items()

    def values(self) -> ValuesView[Served]:
        return self._models.values()

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[Served | None]:
        """The model of this name, if any, which no reload frees before the block ends."""
        with self._lock:
            if (model := self._models.get(name)) is not None:
                self._users[model] += 1
        try:
            yield model
        finally:
            if model is not None:
                with self._lock:
                    self._users[model] -= 1
                    if not self._users[model]:
                        del self._users[model]

    def is_in_use(self, model: Served) -> bool:
        with self._lock:
            return model in self._users

    def replace(self, old: Collection[str], new: Mapping[str, Served]) -> list[Served]:
        """Put `new` in the place of the models named `old`, all at once, and return those."""
        with self._lock:
            before = self._models
            kept = {name: each for name, each in before.items() if name in new or name not in old}
            self._models = {**kept, **new}
        self.stale.difference_update(old)
        self._count(new, "loaded")
        return [before[name] for name in old]

    def note_failed_reload(self, names: Collection[str]) -> None:
        self.stale.update(names)
        self._count(names, "failed")

    def _count(self, names: Collection[str], outcome: str) -> None:
        for name in names:
            self.reloads[name, outcome] = self.reloads.get((name, outcome), 0) + 1
