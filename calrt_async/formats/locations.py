"""Where a model is, as users write it: a file or a folder, on disk or on the hub."""

import os
from pathlib import Path

from calrt_async.errors import InputError, ModelError
from calrt_async.formats.hub import Repository, is_hub_address

_FILE_SUFFIXES = (".onnx", ".calbin")


def split_name(given: str | os.PathLike[str]) -> tuple[str | None, str]:
    """Read `NAME=PATH`. A path that itself has a "=" in it, as "epoch=3.onnx", stays whole."""
    text = os.fspath(given)
    if not isinstance(given, str) or "=" not in text or _is_there(text):
        return None, text
    name, _, location = text.partition("=")
    if os.path.isabs(name) or (os.path.dirname(name) and not _is_there(location)):
        return None, text  # It may be on another machine, or be misspelt.
    if not location:
        raise InputError(f"there is no file {text!r}, and it is not of the form NAME=PATH")
    return name or None, os.path.expanduser(location)  # which a shell leaves after most names


def _is_there(location: str) -> bool:
    return is_hub_address(location) or os.path.lexists(location)


def names_file(source: str | os.PathLike[str]) -> bool:
    """On the hub, the suffix of a model's file is enough, which spares a request."""
    if is_hub_address(source):
        return Repository(str(source)).path.suffix.lower() in _FILE_SUFFIXES
    return os.path.exists(source) and not os.path.isdir(source)


def folder_name(source: str | os.PathLike[str]) -> str | None:
    """The name of a folder or a repository, or None if the source is neither."""
    if not is_hub_address(source):
        return os.path.basename(os.path.abspath(source)) if os.path.isdir(source) else None
    if names_file(source):
        return None
    repository = Repository(str(source))
    return repository.name if not repository.path.parts or repository.files() else None


def locate(source: str | os.PathLike[str]) -> Path:
    """A model file's local path. One on the hub is first fetched, with its external data."""
    is_remote = is_hub_address(source)
    if folder_name(source) is not None:
        raise (InputError if is_remote else ModelError)(
            f"{os.fspath(source)!r} is a folder, not a model's file; add the path of a file in it, "
            f"as in {'hf://OWNER/REPO' if is_remote else 'FOLDER'}/model.onnx. A text model's "
            "whole folder is for `load_generator` or `load_embedder`, and for `calrt chat`, "
            "`bench`, `warm` or `serve`"
        )
    return Repository(str(source)).fetch("") if is_remote else Path(source)
