"""Telling when the files behind a source have changed, and have then come to rest.

It polls, since notifications miss network file systems, and links that are swapped further up.
"""

import contextlib
import os
from pathlib import Path

from calrt_async.errors import CalrtError
from calrt_async.formats.external_data import find_external_data
from calrt_async.formats.sources import model_names
from calrt_async.text.folder import Files, files_under

_Stamps = dict[str, tuple[int, ...] | None]
_SETTING_SUFFIXES = (".json", ".jinja", ".safetensors")


class Watch:
    def __init__(self, location: str, file: str | None) -> None:
        self._path, self._file = Path(location), file
        self._model = self._path
        self._external: list[str] = []
        self._seen: _Stamps = {}
        self._tried: _Stamps = {}

    def is_due(self) -> bool:
        """Whether the files differ from those last tried, but not from those of the last call."""
        before, self._seen = self._seen, self._stamps()
        return self._tried != self._seen == before

    def begin_load(self) -> bool:
        """Learn which files the model now has. False if some have yet to be seen at rest."""
        stamps = self._stamps()  # before anything is read
        self._external = []
        with contextlib.suppress(CalrtError):  # The load will say what is wrong.
            self._find_external_data()
        before, self._seen = self._seen, {x: stamps.get(x, y) for x, y in self._stamps().items()}
        return self._seen == before

    def end_load(self) -> bool:
        """False if the files changed meanwhile, so that the load may have read a mixture."""
        if self._stamps() != self._seen:
            return False
        self._tried = self._seen
        return True

    def _find_external_data(self) -> None:
        is_folder = os.path.isdir(self._path)
        self._model = self._path / Files(self._path, self._file).file if is_folder else self._path
        if model_names(self._model) is None:
            from calrt_async.formats.onnx_reader import external_files  # importing onnx is slow

            self._external = [*map(str, external_files(self._model))]

    def _stamps(self) -> _Stamps:
        paths = [self._model]
        if os.path.isdir(self._path):
            # Not all of them: a log beside the model would never come to rest.
            suffixes = _SETTING_SUFFIXES if self._file else (*_SETTING_SUFFIXES, ".onnx")
            names = (x for x in files_under(self._path) if x.lower().endswith(suffixes))
            paths = [self._path / name for name in (*names, *filter(None, [self._file]))]
        for location in self._external:
            with contextlib.suppress(CalrtError, OSError):
                paths.append(find_external_data(self._model, location))
        return {str(path): _stamp(path) for path in paths}


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    # A copy may keep the old size and time of modification, but nothing keeps the time of change.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
