"""Finds a model's external data, which it may keep only in or below its own folder."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from calrt_async.errors import ModelError

_MAX_LINKS = 40  # as on Linux, and an end to any circle


def relative_path(location: str) -> PurePosixPath:
    path = PureWindowsPath(location)  # understands both kinds of separator, and drives
    if not path.parts or path.anchor or ".." in path.parts or "\0" in location:
        raise ModelError(f"external data {location!r} is not a path inside the model's folder")
    return PurePosixPath(*path.parts)


def find_external_data(model: Path, location: str) -> Path:
    folders = list(_folders_of(model))
    places = [folder / relative_path(location) for folder in folders]
    target = Path(os.path.realpath(next(filter(os.path.lexists, places), places[0])))
    stores = [store for folder in folders for store in _hub_stores(folder)]
    if not any(map(target.is_relative_to, folders + stores)):
        raise ModelError(f"external data {location!r} is a link out of the model's folder")
    return target


def _folders_of(model: Path) -> Iterator[Path]:
    """The model's folder. If it is a link, also that of each file to which it leads."""
    for _ in range(_MAX_LINKS):
        folder = Path(os.path.realpath(model.parent))
        yield folder
        if not model.is_symlink():
            return
        model = folder / model.readlink()


def _hub_stores(folder: Path) -> Iterator[Path]:
    """Where a Hugging Face cache keeps the contents of `<cache>/<repository>/snapshots/`.

    Links there lead to the repository's blobs, and from those to blobs that the cache shares.
    Neither folder is resolved, so one that is itself a link admits nothing.
    """
    for ancestor in folder.parents:
        repository = ancestor.parent
        if ancestor.name == "snapshots" and "--" in repository.name:
            yield from (repository / "blobs", repository.parent / "blobs")
