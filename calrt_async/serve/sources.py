"""What a server is started with: files, folders and hub addresses, each perhaps with a name."""

import os
from pathlib import Path

import attrs

from calrt_async.errors import InputError
from calrt_async.formats.hub import Repository, is_hub_address, locate
from calrt_async.formats.sources import model_names

_FILE_SUFFIXES = (".onnx", ".calbin")


def split_name(given: str | os.PathLike[str]) -> tuple[str | None, str]:
    """Read `NAME=PATH`. A path that itself has a "=" in it stays whole."""
    text = os.fspath(given)
    if not isinstance(given, str) or "=" not in text or _is_there(text):
        return None, text
    name, _, location = text.partition("=")
    if os.path.isabs(name) or (os.path.dirname(name) and not _is_there(location)):
        return None, text  # It may be on another machine, or be misspelt.
    if not name or not location:
        raise InputError(f"there is no file {text!r}, and it is not of the form NAME=PATH")
    return name, os.path.expanduser(location)  # which a shell does not do after most names


def _is_there(location: str) -> bool:
    return is_hub_address(location) or os.path.lexists(location)


@attrs.frozen(eq=False)
class Source:
    name: str | None
    """The one that it was given."""
    location: str

    def folder_name(self) -> str | None:
        """The name of its folder or repository, or None if it is a file."""
        if not is_hub_address(self.location):
            is_folder = os.path.isdir(self.location)
            return os.path.basename(os.path.abspath(self.location)) if is_folder else None
        repository = Repository(self.location)
        if repository.path.suffix.lower() in _FILE_SUFFIXES:
            return None
        return repository.name if not repository.path.parts or repository.files() else None

    def members(self, chosen: str | None) -> tuple[Path, dict[str, str | None]]:
        """A file's local path and the names to serve, each with that of its model in a calbin."""
        path = locate(self.location)
        held = model_names(path)
        if self.name is None:
            members = {member or path.stem: member for member in held or [None]}
        elif chosen is None and len(held or ()) > 1:
            raise InputError(
                f"{path} holds the models {list(held or ())}; say which is {self.name!r} with its "
                "setting `name`, or give the file no name to serve them all"
            )
        else:
            members = {self.name: chosen}
        for name in members:
            if "/" in name:
                raise InputError(f"the model name {name!r} in {path} cannot be part of a URL")
        return path, members
