"""Tensors as nested JSON lists."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorInfo
from calrt_async.devices.input_checks import map_from_json
from calrt_async.errors import InputError

MAX_JSON_BYTES = 256 << 20

_WHOLE = dtypes.INTEGERS | dtypes.NARROW_INTEGERS | dtypes.BOOLS
_EXACT_FLOATS_END = 2**53


def parse(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise InputError(f"it is over {MAX_JSON_BYTES >> 20} MiB; use .npz for data of this size")
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(_syntax_fault(error)) from error
    except UnicodeDecodeError as error:
        raise InputError(f"it is not JSON in UTF-8: {error}") from error
    except RecursionError as error:
        raise InputError("its lists are nested too deeply") from error


def to_value(content: Any, info: TensorInfo) -> Any:
    """The array, dictionary, list of either or None that `content` stands for.

    Only what is particular to JSON is checked here. The runtime checks shapes and ranges.
    """
    if content is None:
        return None
    convert = map_from_json if info.map_of else _to_array
    if info.sequence and isinstance(content, list):
        return [convert(item, info) for item in content]
    return convert(content, info)


def _syntax_fault(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    near = " ".join(error.doc[max(error.pos - 12, 0) : error.pos + 20].split())
    return (
        f"it is not valid JSON at line {error.lineno}, column {error.colno}, near {near!r}: "
        f"{error.msg}"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"it gives {key!r} more than once")
    return dict(pairs)


def _to_array(content: Any, info: TensorInfo) -> np.ndarray:
    items = np.array(content, object)
    flat = items.ravel()
    kinds = set(map(type, flat))
    if list in kinds:
        raise InputError(f"the lists of input {info.name!r} differ in length or depth")

    is_text = kinds == {str} if info.dtype is None else info.dtype == dtypes.STRING
    allowed = (str,) if is_text else (int, float, bool)
    if not kinds.issubset(allowed):
        index = next(index for index, item in enumerate(flat) if type(item) not in allowed)
        raise _misfit(items, index, info, "a string" if is_text else "a number")
    if is_text:
        return items

    # JSON has one kind of number: writers put 1.0 for 1, and 1 for 1.0.
    if info.dtype in _WHOLE or (info.dtype is None and float not in kinds):
        return _integers(items, info)
    return items.astype(np.float64)


def _integers(items: np.ndarray, info: TensorInfo) -> np.ndarray:
    dtype = np.dtype(np.uint64 if info.dtype == np.uint64 else np.int64)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    for index, item in enumerate(items.ravel()):
        exact = not isinstance(item, float) or (item.is_integer() and abs(item) < _EXACT_FLOATS_END)
        if not exact or not least <= item <= most:
            raise _misfit(items, index, info, f"a whole number that fits {info.dtype or dtype}")
    return items.astype(dtype)


def _misfit(items: np.ndarray, index: int, info: TensorInfo, expected: str) -> InputError:
    position = "".join(f"[{int(step)}]" for step in np.unravel_index(index, items.shape))
    item = items.ravel()[index]
    found = "an object" if isinstance(item, dict) else json.dumps(item, ensure_ascii=False)[:40]
    where = f" at {position}" if position else ""
    return InputError(f"input {info.name!r} has {found}{where}; expected {expected}")
