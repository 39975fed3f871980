"""What there is to run: a model file and its inputs, or a generator and the size of its job."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import xxhash

from calrt_async.core import limits
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import InputError

Feed = Mapping[str, Any]


@attrs.frozen
class Workload:
    path: Path
    feed: Feed
    name: str | None = None
    """Which model of a calbin."""
    input_set: Mapping[str, Feed] = attrs.Factory(dict)
    """Several requests' inputs, by where they came from. `feed` is then the first."""

    @property
    def title(self) -> str:
        return self.path.name if self.name is None else f"{self.name} in {self.path.name}"

    @property
    def feeds(self) -> list[Feed]:
        return list(self.input_set.values()) or [self.feed]


@attrs.frozen(kw_only=True)
class Prompting:
    title: str
    folder: Path
    file: str
    prompt_tokens: int
    new_tokens: int

    @property
    def path(self) -> Path:
        return self.folder / self.file


def batched(feed: Feed, declared: Sequence[TensorInfo], size: int) -> Feed:
    """`feed` with its rows repeated or cut to `size`, along the dimension of the batch.

    That is the first open leading axis among the inputs, and every axis of the same name. Leading
    axes without a name count too.
    """
    shapes = {x.name: x.shape for x in declared if x.shape and isinstance(feed[x.name], np.ndarray)}
    leading = [shape[0] for shape in shapes.values() if not isinstance(shape[0], int)]
    if not leading:
        raise InputError("no input has an open first axis, so the batch size cannot be swept")
    resized = dict(feed)
    for name, shape in shapes.items():
        for axis, dimension in enumerate(shape):
            if (axis == 0) if dimension is None else (dimension == leading[0]):
                x = resized[name]
                if not x.shape[axis]:
                    raise InputError(f"input {name!r} has no rows to make a batch of")
                limits.check_size((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.itemsize)
                resized[name] = np.take(x, np.arange(size) % x.shape[axis], axis)
    return resized


def file_digest(path: Path, name: str | None = None) -> str:
    digest = xxhash.xxh3_64(repr(name).encode())
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def values_digest(value: Any) -> str:
    if isinstance(value, Mapping):
        return values_digest([[key, item] for key, item in value.items()])
    if isinstance(value, list):
        content = " ".join(map(values_digest, value)).encode()
    elif isinstance(value, np.ndarray):
        data = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        content = f"{value.dtype}{value.shape}".encode() + data
    else:
        content = repr(value).encode()
    return xxhash.xxh3_64_hexdigest(content)
