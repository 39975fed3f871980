"""Loading a server's models, each under its name and with its settings."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from calrt_async import Generator, Model, Runtime
from calrt_async.api.load_arguments import EmbedderArguments, GeneratorArguments, LoadArguments
from calrt_async.core.graph import Graph
from calrt_async.devices.fallback.host_nodes import share_out
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.formats.locations import folder_name, split_name
from calrt_async.scheduler.future import result_or_cancel
from calrt_async.serve.catalog import Served
from calrt_async.serve.protocol import model_metadata
from calrt_async.serve.sources import Source
from calrt_async.text.kinds import holds_encoder

logger = logging.getLogger(__name__)

T = TypeVar("T")
Options = Mapping[str, Any]

_KEYS = {
    "a model of tensors": LoadArguments.__annotations__.keys(),
    "a generator": GeneratorArguments.__annotations__.keys(),
    "an embedder": EmbedderArguments.__annotations__.keys(),
}


@attrs.frozen
class _Entry:
    """One model to load."""

    name: str
    source: Source
    path: Path | None = None
    """Of its file. A folder has none."""
    member: str | None = None


class Loader:
    """`defaults` go to each model that takes them. `model_options`, by name, must all apply."""

    def __init__(
        self,
        runtime: Runtime,
        sources: Iterable[str | os.PathLike[str]],
        defaults: Options | None = None,
        model_options: Mapping[str, Options] | None = None,
    ) -> None:
        self.runtime = runtime
        self.sources = [Source(*split_name(given)) for given in sources]
        self._defaults = dict(defaults or {})
        self._model_options = model_options or {}
        if unknown := self._defaults.keys() - set().union(*_KEYS.values()):
            raise InputError(f"no model has the setting {min(unknown)!r}")
        self._unused = {key for key, value in self._defaults.items() if value}
        self._host_nodes: dict[str, list[str]] = {}
        self.names: dict[Source, list[str]] = {source: [] for source in self.sources}
        """Under which each is served."""

    def run(self, loading: Callable[[], T]) -> T:
        """Do something that loads on a thread of the runtime, whose closing then ends the wait."""
        return result_or_cancel(self.runtime._supervisor.start_load(loading))

    def load_all(self) -> dict[str, Served]:
        """For `run`. Every name is settled first, so that a clash does not wait for a long load."""
        entries: list[_Entry] = []
        for source in self.sources:
            entries += (found := self._entries(source))
            self.names[source] = [entry.name for entry in found]
        names = [entry.name for entry in entries]
        if unknown := [name for name in self._model_options if name not in names]:
            raise InputError(f"there are settings for {unknown[0]!r}, but the models are {names}")
        if patterns := self._defaults.pop("host_nodes", None):  # Each need match in only one.
            files = [entry for entry in entries if entry.path is not None]
            shares = share_out([*map(self._graph, files)], patterns)
            self._host_nodes = {x.name: share for x, share in zip(files, shares, strict=True)}
            self._unused.discard("host_nodes")
        models = self._load_each(entries, is_reload=False)
        for key in sorted(self._unused):
            logger.warning("the setting %r applies to none of the models", key)
        return models

    def load_again(self, source: Source) -> dict[str, Served]:
        """For `run`. It leaves `names` as they are."""
        return self._load_each(self._entries(source), is_reload=True)

    def file_of(self, source: Source) -> str | None:
        """Which model of a folder is wanted, if that was said."""
        name = source.name or folder_name(source.location)
        return (self._defaults | self._own(name)).get("file")

    def _own(self, name: str | None) -> dict[str, Any]:
        return dict(self._model_options.get(name or "", {}))

    def _entries(self, source: Source) -> list[_Entry]:
        if (folder := folder_name(source.location)) is not None:
            entries = [_Entry(source.name or folder, source)]
        else:
            path, members = source.members(self._own(source.name).get("name"))
            entries = [_Entry(name, source, path, member) for name, member in members.items()]
        for other, taken in self.names.items():
            if other is not source and (clashes := [x.name for x in entries if x.name in taken]):
                raise InputError(
                    f"{other.location} and {source.location} would both be served as "
                    f"{clashes[0]!r}; give one a name, as in NAME=PATH"
                )
        return entries

    def _graph(self, entry: _Entry) -> Graph:
        return self.runtime._manager.read(entry.path, entry.member, ()).graph

    def _load_each(self, entries: Sequence[_Entry], *, is_reload: bool) -> dict[str, Served]:
        """All or none."""
        models: dict[str, Served] = {}
        try:
            for entry in entries:
                is_folder = entry.path is None
                models[entry.name] = (self._load_folder if is_folder else self._load_file)(entry)
                if isinstance(model := models[entry.name], Model):
                    _check_servable(entry.name, model)
                elif isinstance(model, Generator):
                    _check_template(entry.name, model, is_reload)
        except BaseException:
            for model in models.values():
                model.unload()
            raise
        return models

    def _load_folder(self, entry: _Entry) -> Served:
        location = entry.source.location
        if holds_encoder(location, self.file_of(entry.source)):
            return self.runtime._load_embedder(location, **self._options(entry, "an embedder"))
        return self.runtime._load_generator(location, **self._options(entry, "a generator"))

    def _load_file(self, entry: _Entry) -> Model:
        options = self._options(entry, "a model of tensors")
        if options.setdefault("name", entry.member) != entry.member:
            raise InputError(
                f"the setting 'name' is for one calbin as NAME=PATH, not {entry.name!r}"
            )
        options.setdefault("host_nodes", self._host_nodes.get(entry.name, ()))
        try:
            return self.runtime._load(entry.path, **options)
        except UnsupportedError as error:
            if not options.pop("max_batch", None):
                raise
            if "max_batch" in self._own(entry.name):
                raise UnsupportedError(f"{entry.name!r} cannot be served: {error}") from None
            reason = str(error)
        model = self.runtime._load(
            entry.path, **options
        )  # It raises if batching was not the cause.
        logger.warning("%r is served unbatched: %s", entry.name, reason)
        return model

    def _options(self, entry: _Entry, kind: str) -> dict[str, Any]:
        keys: Collection[str] = _KEYS[kind]
        own = self._own(entry.name)
        if unfit := [key for key in own if key not in keys]:
            raise InputError(f"{entry.name!r} is {kind}, which has no setting {unfit[0]!r}")
        self._unused.difference_update(keys)
        return {key: value for key, value in self._defaults.items() if key in keys} | own


def _check_servable(name: str, model: Model) -> None:
    try:
        model_metadata(name, model.inputs, model.outputs)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name!r} cannot be served: {error}") from None


def _check_template(name: str, generator: Generator, is_reload: bool) -> None:
    """A generator loads with a faulty one, but should not then replace one that can chat."""
    try:
        generator._prompts.template()
    except ModelError as error:
        if is_reload:
            raise
        logger.warning("%r is served for completions only: %s", name, error)
