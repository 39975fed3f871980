"""Reading tensors from .npy, .npz, .pb and JSON files, and writing them to .npz."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from calrt_async.cli import json_tensors
from calrt_async.core import dtypes, limits
from calrt_async.core.atomic_files import atomic_writer
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import InputError

# What numpy and zipfile raise for a damaged, encrypted or oddly compressed file.
_DAMAGE = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_inputs(path: Path, declared: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Read inputs by name. A file of one nameless tensor will do for a model of one input."""
    with _reading(path):
        return _as_inputs(_parse(path), declared)


def read_input_set(
    path: Path, declared: Mapping[str, TensorInfo], shared: Collection[str]
) -> dict[str, dict[str, Any]]:
    """A file's one request, less the `shared` inputs. If one is left, an .npz may hold many."""
    own = {name: info for name, info in declared.items() if name not in shared}
    with _reading(path):
        content = _parse(path)
        if isinstance(content, dict) and (twice := [name for name in content if name in shared]):
            raise InputError(f"it names {twice[:8]}, which --inputs or --input gives already")
        holds_many = path.suffix.lower() == ".npz" and len(own) == 1 and len(content) > 1
        if holds_many and own.keys().isdisjoint(content):
            return {f"{path}[{key}]": _as_inputs(x, own) for key, x in content.items()}
        return {str(path): _as_inputs(content, own)}


def _as_inputs(content: Any, declared: Mapping[str, TensorInfo]) -> dict[str, Any]:
    is_bare = len(declared) == 1 and _is_bare_map(content, *declared.values())
    if is_bare or not isinstance(content, dict):
        if len(declared) != 1:
            raise InputError(
                f"it holds one tensor with no name, but the model takes {list(declared)}; "
                "use --input NAME=FILE"
            )
        content = dict.fromkeys(declared, content)
    elif list(content) == ["arr_0"] and len(declared) == 1:  # as `np.savez(file, x)` names it
        content = dict.fromkeys(declared, content["arr_0"])
    if unknown := [name for name in content if name not in declared]:
        raise InputError(f"it names {unknown[:8]}, but the model takes {list(declared)}")
    return {name: _as_value(value, declared[name]) for name, value in content.items()}


def read_input(path: Path, info: TensorInfo) -> Any:
    """Read one input from a file of one tensor, or of several by name."""
    with _reading(path):
        content = _parse(path)
        if isinstance(content, dict) and not _is_bare_map(content, info):
            if info.name not in content and len(content) != 1:
                raise InputError(f"it holds {list(content)[:8]}, but not {info.name!r}")
            content = content[info.name] if info.name in content else content.popitem()[1]
        return _as_value(content, info)


def flatten(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Outputs as tensors. The items of a sequence or a map `y` become `y.0`, `y.1` and so on."""
    tensors: dict[str, np.ndarray] = {}

    def add(name: str, value: Any) -> None:
        if isinstance(value, list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{name}.{key}", item)
        elif name in tensors:
            raise InputError(f"two outputs would both be named {name!r}")
        elif value is not None:
            tensors[name] = np.asarray(value)

    for name, value in outputs.items():
        add(name, value)
    return tensors


def portable(x: np.ndarray) -> np.ndarray:
    """`x` in a type that numpy alone can read back, without pickle."""
    if x.dtype == dtypes.STRING:
        return x.astype(str)
    if x.dtype in dtypes.NARROW_INTEGERS:
        return x.astype(np.int8)
    return x if x.dtype == np.float16 else dtypes.widen(x)


def write_npz(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    # `np.savez` takes names as keywords, so it cannot store a tensor named "file".
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, x in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, portable(x), allow_pickle=False)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except (InputError, MemoryError, *_DAMAGE) as error:
        raise InputError(f"cannot use {str(path)!r}: {error}") from error


def _parse(path: Path) -> Any:
    """An array, a JSON value, or a dict of either. Pipes such as /dev/stdin count as JSON."""
    match path.suffix.lower():
        case ".npy":
            with path.open("rb") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        case ".npz":
            return _parse_npz(path)
        case ".pb":
            from calrt_async.formats.onnx_reader import read_tensor

            return read_tensor(path)
        case ".json" | ".txt" | "":
            return json_tensors.parse(path)
    raise InputError("inputs are read from .npz, .npy, .pb and .json files")


def _parse_npz(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > limits.MAX_BYTES:
            raise InputError(f"it unpacks to {size:,} bytes; the limit is {limits.MAX_BYTES:,}")
        arrays = {}
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(
                    member, allow_pickle=False
                )
        return arrays


def _is_bare_map(content: Any, info: TensorInfo) -> bool:
    """Whether a JSON object is the input's own value, and not a table of inputs by name."""
    is_map = info.map_of is not None and not info.sequence and isinstance(content, dict)
    return is_map and not any(isinstance(x, dict | list | np.ndarray) for x in content.values())


def _as_value(content: Any, info: TensorInfo) -> Any:
    return content if isinstance(content, np.ndarray) else json_tensors.to_value(content, info)
