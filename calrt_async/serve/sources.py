"""What a server is started with: files, folders and hub addresses, each perhaps with a name."""

from pathlib import Path

import attrs

from calrt_async.errors import InputError
from calrt_async.formats.locations import locate
from calrt_async.formats.sources import model_names


@attrs.frozen(eq=False)
class Source:
    name: str | None
    """The one that it was given."""
    location: str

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
