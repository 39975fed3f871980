"""The calbin container: an uncompressed zip archive of graphs and weights. See docs/calbin.md."""

import contextlib
import io
import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Final

import attrs
import numpy as np
import xxhash

from calrt_async.core.atomic_files import atomic_writer
from calrt_async.core.graph import Graph, ModelSource
from calrt_async.errors import ClosedError, InputError, ModelError
from calrt_async.formats.files import Contents, PathLike, map_file, release_pages
from calrt_async.formats.graph_json import GraphDecoder, GraphEncoder, expect, expect_list
from calrt_async.formats.locations import locate
from calrt_async.formats.quantization import with_quantization

VERSION: Final = 1
MAGIC: Final = b"PK\x03\x04"

_MANIFEST: Final = "calbin.json"
_PAGE_BYTES: Final = 4096
_HASHED_AT_ONCE: Final = 8 << 20

# From the zip specification: the record that ends an archive, the header before each member, and
# the extra fields in that header, for 64-bit sizes and (as Android's zipalign has it) for padding.
_END_MAGIC, _END_BYTES = b"PK\x05\x06", 22
_LOCAL_HEADER: Final = struct.Struct("<4s22xHH")
_ZIP64_EXTRA_BYTES: Final = 20
_PADDING_EXTRA_ID: Final = 0xD935


@attrs.frozen
class _Member:
    start: int
    stop: int
    checksum: str


@attrs.frozen
class _Entry:
    graph: _Member
    weights: _Member
    metadata: dict[str, str]
    csrs: tuple[str, ...]


class CalbinReader:
    """An open calbin. Opening checks its manifest, and reading a model checks that model."""

    def __init__(self, source: PathLike | bytes) -> None:
        if not isinstance(source, str | os.PathLike | bytes):
            raise InputError(
                f"a calbin is opened from a path or bytes, not {type(source).__name__}"
            )
        source = source if isinstance(source, bytes) else locate(source)
        self.path = None if isinstance(source, bytes) else source
        """Where the calbin was opened, or None if it was given as bytes."""
        self._label = "the calbin" if self.path is None else f"calbin {str(self.path)!r}"
        contents = source if isinstance(source, bytes) else map_file(source)
        self._contents: Contents | None = contents
        members = self._list_members(contents)
        with self._reporting_damage():
            manifest = _read_manifest(contents, members[_MANIFEST])
            self.version = expect(int, manifest["version"])
            """The version of the file format."""
            if self.version > VERSION:
                raise ModelError(
                    f"{self._label} is newer than this release reads: its format version is "
                    f"{self.version}, not {VERSION}; upgrade calrt-async"
                )
            self._entries = {
                name: _read_entry(entry, contents, members)
                for name, entry in expect(dict, manifest["models"]).items()
            }
            if self.version < 1 or not self._entries:
                raise ValueError("it has no format version, or no model")

    @property
    def names(self) -> tuple[str, ...]:
        """The models' names, in the order in which they were added."""
        return tuple(self._entries)

    def close(self) -> None:
        """Let go of the file. Models that were loaded from it keep working."""
        self._contents = None

    def read(self, name: str | None = None) -> ModelSource:
        """Check a model and return its graph. A calbin of one model needs no `name`."""
        contents = self._contents
        if contents is None:
            raise ClosedError(f"{self._label} is closed")
        if name is None and len(self._entries) == 1:
            (name,) = self._entries
        if name is None or name not in self.names:
            problem = "holds several models" if name is None else f"has no model {name!r}"
            raise InputError(f"{self._label} {problem}; name one of {list(self._entries)}")
        entry = self._entries[name]
        with self._reporting_damage():
            text = _verified(contents, entry.graph, f"the graph of {name!r}").tobytes()
            weights = _verified(contents, entry.weights, f"the weights of {name!r}")
            graph = with_quantization(GraphDecoder(weights).graph(json.loads(text)))
            if not graph.outputs:
                raise ValueError(f"{name!r} has no outputs")
            check_csrs(graph, entry.csrs)
        original = partial(_as_onnx, graph)
        return ModelSource(name, graph, dict(entry.metadata), entry.csrs, original)

    def _list_members(self, contents: Contents) -> dict[str, zipfile.ZipInfo]:
        if not MAGIC.startswith(contents[: len(MAGIC)]):
            raise ModelError(f"{self._label} is not a calbin, or is damaged at its start")
        if len(contents) < _END_BYTES or not contents[-_END_BYTES:].startswith(_END_MAGIC):
            raise ModelError(f"{self._label} is truncated: its list of contents is missing")
        file: Any = io.BytesIO(contents) if isinstance(contents, bytes) else contents
        with self._reporting_damage(), zipfile.ZipFile(file) as archive:
            members = {member.filename: member for member in archive.infolist()}
        if _MANIFEST not in members:
            raise ModelError(f"{self._label} is damaged, or another kind of zip: no {_MANIFEST}")
        return members

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise ModelError(f"{self._label} is damaged: {error} is missing or unknown") from error
        except (
            InputError,
            TypeError,
            ValueError,
            OverflowError,
            RecursionError,
            NotImplementedError,
            struct.error,
            zipfile.BadZipFile,
        ) as error:
            raise ModelError(f"{self._label} is damaged: {error}") from error


def write_calbin(path: PathLike, models: Iterable[ModelSource]) -> None:
    """Write the models, taking one at a time from the iterable."""
    entries = {}
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, chunks: Iterable[bytes | memoryview]) -> dict[str, str]:
            member = zipfile.ZipInfo(name)
            header_bytes = _LOCAL_HEADER.size + len(name) + _ZIP64_EXTRA_BYTES + 4
            padding = -(file.tell() + header_bytes) % _PAGE_BYTES if name.endswith(".bin") else 0
            member.extra = struct.pack("<HH", _PADDING_EXTRA_ID, padding) + bytes(padding)
            checksum = xxhash.xxh3_64()
            with archive.open(member, "w", force_zip64=True) as stream:
                for chunk in chunks:
                    stream.write(chunk)
                    checksum.update(chunk)
            member.extra = b""  # or the list of contents would repeat the padding
            return {"member": name, "xxh3_64": checksum.hexdigest()}

        for index, model in enumerate(models):
            encoder = GraphEncoder()
            entries[model.name] = {
                "graph": add(f"{index}/graph.json", [_dump(encoder.graph(model.graph))]),
                "weights": add(f"{index}/weights.bin", encoder.weights()),
                "metadata": dict(model.metadata),
                "csrs": model.csrs,
            }
        add(_MANIFEST, [_dump({"version": VERSION, "models": entries})])


def check_csrs(graph: Graph, csrs: Iterable[str]) -> None:
    """A CSR stands for an input that holds exactly one integer."""
    fitting = [
        info.name
        for info in graph.inputs
        if info.dtype is not None and info.dtype.kind in "iu" and not info.sequence
        if info.shape is not None and math.prod(extent == 1 for extent in info.shape)
    ]
    for name in csrs:
        if name not in fitting:
            raise InputError(f"{name!r} cannot be a CSR; the integer scalar inputs are {fitting}")


def _dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _read_manifest(contents: Contents, member: zipfile.ZipInfo) -> Any:
    start, stop = _locate(contents, member)
    text = contents[start:stop]
    if zlib.crc32(text) != member.CRC:
        raise ValueError("the checksum of its manifest is wrong")
    return json.loads(text)


def _read_entry(entry: Any, contents: Contents, members: dict[str, zipfile.ZipInfo]) -> _Entry:
    graph, weights = (
        _Member(*_locate(contents, members[part["member"]]), expect(str, part["xxh3_64"]))
        for part in (entry["graph"], entry["weights"])
    )
    metadata = {key: expect(str, value) for key, value in expect(dict, entry["metadata"]).items()}
    return _Entry(graph, weights, metadata, expect_list(str, entry["csrs"]))


def _locate(contents: Contents, member: zipfile.ZipInfo) -> tuple[int, int]:
    """Where a member's bytes lie. `zipfile` would only give a copy of them."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{member.filename!r} is compressed")
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(contents, member.header_offset)
    start = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    if magic != MAGIC or member.header_offset < 0 or start + member.file_size > len(contents):
        raise ValueError(f"{member.filename!r} is not where the list of contents says")
    return start, start + member.file_size


def _verified(contents: Contents, member: _Member, what: str) -> np.ndarray:
    data = np.frombuffer(contents, np.uint8, member.stop - member.start, member.start)
    checksum = xxhash.xxh3_64()
    for start in range(0, len(data), _HASHED_AT_ONCE):
        checksum.update(data[start : start + _HASHED_AT_ONCE].data)
        release_pages(contents)
    if checksum.hexdigest() != member.checksum:
        raise ValueError(f"the checksum of {what} is wrong")
    return data


def _as_onnx(graph: Graph) -> bytes:
    # Imported here, because loading a calbin must not pay for the onnx package.
    from calrt_async.formats.onnx_writer import write_onnx

    return write_onnx(graph)
