"""Models on the Hugging Face hub, which `hf://` addresses name."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from calrt_async.errors import InputError, ModelError, UnsupportedError

_SCHEME = "hf://"
_FORM = "hf://OWNER/REPO[@REVISION]/FILE"


def is_hub_address(source: object) -> bool:
    return isinstance(source, str) and source[: len(_SCHEME)].lower() == _SCHEME


def locate(source: str | os.PathLike[str]) -> Path:
    """A model's local path. One on the hub is first fetched, with its external data."""
    if not is_hub_address(source):
        return Path(source)
    try:
        from huggingface_hub import hf_hub_download, parse_hf_uri
    except ImportError as error:
        raise UnsupportedError(
            "models on the hub need an extra: pip install --upgrade 'calrt-async[hub]'"
        ) from error
    try:
        address = parse_hf_uri(_SCHEME + str(source)[len(_SCHEME) :])
    except ValueError as error:
        raise InputError(f"{source!r} is not of the form {_FORM}: {error}") from error
    if address.is_bucket or not address.path_in_repo:
        raise InputError(f"{source!r} names no file of a repository, as {_FORM} does")
    kind: dict[str, Any] = {} if address.type == "model" else {"repo_type": address.type}

    def fetch(name: str) -> Path:
        try:
            return Path(hf_hub_download(address.id, name, revision=address.revision, **kind))
        except Exception as error:  # the hub's client passes on whatever its transports raise
            reason = " ".join(str(error.__cause__ or error).split())
            raise ModelError(f"cannot fetch {name!r} of {address.id}: {reason}") from error

    path = fetch(address.path_in_repo)
    if path.suffix.lower() == ".onnx":
        from calrt_async.formats.onnx_reader import external_files

        for relative in external_files(path):
            fetch(str(PurePosixPath(address.path_in_repo).parent / relative))
    return path
