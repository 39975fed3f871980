"""Swapping in models whose files have changed, while requests go on."""

import gc
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial

from calrt_async.core.collector import return_freed_memory
from calrt_async.core.interrupts import start_daemon
from calrt_async.errors import CalrtError
from calrt_async.formats.files import private_copies
from calrt_async.formats.hub import is_hub_address
from calrt_async.serve.catalog import Catalog, Served
from calrt_async.serve.loading import Loader
from calrt_async.serve.sources import Source
from calrt_async.serve.watching import Watch

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
"""Also how long files have to stay as they are before they are loaded."""


def open_catalog(
    loader: Loader, reload: bool, announce: Callable[[str], object] = logger.info
) -> Catalog:
    """Load every model. With `reload`, follow their files until the runtime closes."""
    if not reload:
        return Catalog(loader.run(loader.load_all))
    reloader = Reloader(loader, announce)
    start_daemon("calrt-reload", reloader.follow)
    return reloader.models


class Reloader:
    """Models are loaded from private copies, since their files are expected to be overwritten."""

    def __init__(self, loader: Loader, announce: Callable[[str], object]) -> None:
        self._loader = loader
        self._announce = announce
        local = [source for source in loader.sources if not is_hub_address(source.location)]
        self._watches = {each: Watch(each.location, loader.file_of(each)) for each in local}
        self._retired: list[Served] = []
        self.models = Catalog(loader.run(self._load_all))

    def follow(self) -> None:
        while not self._loader.runtime.closed:
            time.sleep(POLL_SECONDS)
            try:
                self.poll()
            except Exception:
                if not self._loader.runtime.closed:
                    logger.exception("looking for changed models failed")

    def poll(self) -> None:
        for source, watch in self._watches.items():
            if watch.is_due():
                self._reload(source, watch)
        self._free_retired()

    def _load_all(self) -> dict[str, Served]:
        with private_copies():
            for watch in self._watches.values():
                watch.begin_load()
            models = self._loader.load_all()
        for watch in self._watches.values():
            watch.end_load()  # One that has changed already is then due, like any other.
        return models

    def _load(self, source: Source, watch: Watch) -> dict[str, Served] | None:
        with private_copies():
            return self._loader.load_again(source) if watch.begin_load() else None

    def _reload(self, source: Source, watch: Watch) -> None:
        names = self._loader.names[source]
        try:
            models = self._loader.run(partial(self._load, source, watch))
        except Exception as error:
            if watch.end_load() and not self._loader.runtime.closed:
                self.models.note_failed_reload(names)
                cause = str(error) if isinstance(error, CalrtError) else repr(error)
                logger.warning("keeping %s, as the reload failed: %s", _listed(names), cause)
            return
        if models is None:
            return
        if not watch.end_load():
            self._retired += models.values()
            return
        self._retired += self.models.replace(names, models)
        self._loader.names[source] = list(models)
        self._announce(f"Reloaded {_listed(models)}")
        if gone := [name for name in names if name not in models]:
            self._announce(f"Dropped {_listed(gone)}")

    def _free_retired(self) -> None:
        unloadings = [each.unload() for each in self._retired if not self.models.is_in_use(each)]
        if unloadings:
            self._retired = [each for each in self._retired if not each.closed]
            for unloading in unloadings:
                unloading.result()
            gc.collect()  # A server that only computes may not get to its oldest objects for days.
            return_freed_memory()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
