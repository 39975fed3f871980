"""Models on the Hugging Face hub, which `hf://` addresses name."""

from pathlib import Path, PurePosixPath
from typing import Any

from calrt_async.core.extras import needing_extra
from calrt_async.errors import InputError, ModelError

_SCHEME = "hf://"
_FORM = "hf://OWNER/REPO[@REVISION]"


def is_hub_address(source: object) -> bool:
    return isinstance(source, str) and source[: len(_SCHEME)].lower() == _SCHEME


class Repository:
    """What lies at an address. Names of files are relative to the `path` that it ends in."""

    def __init__(self, address: str) -> None:
        with needing_extra("hub", "a model on the hub"):
            import huggingface_hub
            from huggingface_hub import parse_hf_uri
        try:
            parsed = parse_hf_uri(_SCHEME + address[len(_SCHEME) :])
        except ValueError as error:
            raise InputError(f"{address!r} is not of the form {_FORM}[/PATH]: {error}") from error
        if parsed.is_bucket:
            raise InputError(f"{address!r} names no repository, as {_FORM} does")
        self.name = parsed.id.rpartition("/")[2]
        self.path = PurePosixPath(parsed.path_in_repo)
        self._client = huggingface_hub
        self._id = parsed.id
        self._version: dict[str, Any] = {"revision": parsed.revision}
        if parsed.type != "model":
            self._version["repo_type"] = parsed.type

    def files(self) -> list[str]:
        """If the hub cannot be asked, those that have been fetched before."""
        try:
            names = self._client.list_repo_files(self._id, **self._version)
        except Exception as error:  # the hub's client passes on whatever its transports raise
            names = self._cached_files()
            if not names:
                raise ModelError(f"cannot list the files of {self._id}: {_why(error)}") from error
        paths = map(PurePosixPath, names)
        return [str(x.relative_to(self.path)) for x in paths if self.path in x.parents]

    def fetch(self, name: str) -> Path:
        """A file's place in the hub's cache. An ONNX model's external data comes with it."""
        path = self._download(self.path / name)
        if path.suffix.lower() == ".onnx":
            from calrt_async.formats.onnx_reader import external_files

            for relative in external_files(path):
                self._download((self.path / name).parent / relative)
        return path

    def _download(self, file: PurePosixPath) -> Path:
        try:
            return Path(self._client.hf_hub_download(self._id, str(file), **self._version))
        except Exception as error:
            raise ModelError(f"cannot fetch {str(file)!r} of {self._id}: {_why(error)}") from error

    def _cached_files(self) -> list[str]:
        try:
            # With no file wanted, a snapshot counts as whole however little of it is there.
            found = self._client.snapshot_download(
                self._id, local_files_only=True, ignore_patterns="*", **self._version
            )
        except (OSError, ValueError):
            return []
        root = Path(str(found))
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]


def _why(error: Exception) -> str:
    return " ".join(str(error.__cause__ or error).split())
