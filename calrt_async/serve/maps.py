"""The protocol has only tensors, so a map travels as a string that holds a JSON object."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pydantic_core

from calrt_async.core.tensors import TensorInfo
from calrt_async.devices.input_checks import map_from_json
from calrt_async.errors import InputError

_MOST_CHARACTERS = 4 << 20  # parsed, they can take thirty times the memory
_ENTRY_BYTES = 32  # of a label and its score, as text


def read_maps(texts: np.ndarray, info: TensorInfo) -> Any:
    """A dictionary, or a list of them for a sequence."""
    if not texts.dtype.hasobject or not (info.sequence or texts.size == 1):
        raise InputError(f"input {info.name!r} takes each map as one BYTES element, in JSON")
    if sum(map(len, texts.flat)) > _MOST_CHARACTERS:
        raise InputError(f"input {info.name!r} is over {_MOST_CHARACTERS:,} characters long")
    try:
        contents = [pydantic_core.from_json(text) for text in texts.flat]
    except ValueError as error:
        raise InputError(f"input {info.name!r} is not valid JSON: {error}") from None
    found = [map_from_json(content, info) for content in contents]
    return found if info.sequence else found[0]


def are_maps(output: Any) -> bool:
    return isinstance(output, list) and (not output or isinstance(output[0], dict))


def text_bytes(maps: Sequence[Mapping[Any, Any]]) -> int:
    """About how long `as_texts` will be. A classifier's rows are all alike."""
    return _ENTRY_BYTES * len(maps) * len(maps[0]) if maps else 0


def as_texts(maps: Sequence[Mapping[Any, Any]]) -> np.ndarray:
    return np.array([pydantic_core.to_json(each).decode() for each in maps], object)
