"""From what the user typed to a model file, on disk or on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from calrt_async.errors import InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from calrt_async.core.graph import ModelSource

HUB_SCHEME = "hf://"


def locate(model: str) -> Path:
    """The model's local path. One on the hub is downloaded into the hub's cache first."""
    if model.lower().startswith(HUB_SCHEME):
        return _download(model)
    return Path(model)


def read(path: Path, name: str | None) -> ModelSource:
    """Read a model's graph, without compiling it for any device."""
    from calrt_async.formats.sources import model_names, read_model
    from calrt_async.ops.registry import OperatorRegistry

    names = model_names(path) or ()
    if name is None and len(names) > 1:
        raise InputError(f"{str(path)!r} holds the models {list(names)}; choose one with --name")
    return read_model(path, name=name, implements=OperatorRegistry().implements)


def _download(address: str) -> Path:
    parts = address[len(HUB_SCHEME) :].split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address!r} is not of the form hf://OWNER/REPO[@REVISION]/FILE")
    owner, repository, file = parts
    repository, _, revision = repository.partition("@")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError(
            "models on the hub need an extra: pip install 'calrt-async[hub]'"
        ) from error

    def fetch(name: str) -> Path:
        try:
            return Path(hf_hub_download(f"{owner}/{repository}", name, revision=revision or None))
        except Exception as error:  # the hub's client passes on whatever its transports raise
            reason = " ".join(str(error.__cause__ or error).split())
            raise ModelError(f"cannot fetch {name!r} of {owner}/{repository}: {reason}") from error

    path = fetch(file)
    if path.suffix.lower() == ".onnx":
        from calrt_async.formats.onnx_reader import external_files

        for location in external_files(path):
            relative = PurePosixPath(location)
            if not relative.is_absolute() and ".." not in relative.parts:  # reading refuses those
                fetch(str(PurePosixPath(file).parent / relative))
    return path
