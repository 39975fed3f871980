"""Turning whatever a caller passes into the arrays that a model declares."""

import contextlib
from collections.abc import Mapping, Sequence
from operator import countOf
from typing import Any

import numpy as np
from numpy import ndarray  # Python cannot cache a look-up in numpy, which has a `__getattr__`.

from calrt_async.core import dtypes, limits
from calrt_async.core.tensors import Dimension, Map, Shape, TensorInfo
from calrt_async.errors import InputError, ModelError

_FLOATS = dtypes.FLOATS | dtypes.NARROW_FLOATS
_WHOLE = dtypes.INTEGERS | dtypes.NARROW_INTEGERS | dtypes.BOOLS


class InputChecker:
    """Checks one model's requests. Only fixed sizes bind: exports reuse symbolic names freely."""

    def __init__(
        self, declared: Sequence[TensorInfo], overridable: Sequence[TensorInfo] = ()
    ) -> None:
        self._overridable = {info.name: _Input(info) for info in overridable}
        self._inputs = [_Input(info) for info in declared]
        self._names = dict.fromkeys(info.name for info in declared).keys()

    def check(self, given: Any) -> list[Any]:
        """The inputs in graph order, C-contiguous. They may still be the caller's own arrays.

        If it feeds initializers, one list follows, with a value or None for each overridable one.
        """
        if type(given) is not dict or given.keys() != self._names:
            if isinstance(given, Mapping) and not self._overridable.keys().isdisjoint(given):
                return self._with_overrides(given)
            given = self._by_name(given)
        values = []
        for each in self._inputs:
            x = given[each.name]
            usual = type(x) is ndarray and x.dtype is each.dtype and x.shape == each.last_shape
            if usual and each.takes_strings:
                usual = type(x.item()) is str if x.size == 1 else _holds_only_str(x)
            values.append(x if usual and x.flags.carray else each.convert(x))
        return values

    def _with_overrides(self, given: Mapping[str, Any]) -> list[Any]:
        values = self.check({name: x for name, x in given.items() if name not in self._overridable})
        fed = [x.convert(given[n]) if n in given else None for n, x in self._overridable.items()]
        return [*values, fed]

    def _by_name(self, given: Any) -> Mapping[str, Any]:
        if not isinstance(given, Mapping):
            if len(self._inputs) != 1:
                raise InputError(
                    f"inputs must be a mapping by name, not {type(given).__name__}; "
                    f"{self._expected()}"
                )
            return {self._inputs[0].name: given}
        unknown = [name for name in given if name not in self._names]
        missing = [x.name for x in self._inputs if x.name not in given and not x.info.optional]
        faults = [
            f"{fault} input {', '.join(map(repr, names[:8]))}"
            for fault, names in (("unknown", unknown), ("missing", missing))
            if names
        ]
        if faults:
            raise InputError(f"{' and '.join(faults)}; {self._expected()}")
        return {name: given.get(name) for name in self._names}

    def _expected(self) -> str:
        inputs = ", ".join(f"{x.name!r} ({describe(x.info)})" for x in self._inputs)
        return f"the model takes {inputs or 'no inputs'}"


def fits(shape: Shape, declared: tuple[Dimension, ...] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, declared, strict=True)
    )


def describe(info: TensorInfo) -> str:
    """Such as `float32 [N, 3]`."""
    words = ["optional"] if info.optional else []
    if info.sequence:
        words.append("sequence of")
    if info.map_of is not None:
        return " ".join([*words, "map from {} to {}".format(*map(_type_name, info.map_of))])
    words.append("any type" if info.dtype is None else _type_name(info.dtype))
    if info.shape is not None:
        words.append(f"[{', '.join('?' if size is None else str(size) for size in info.shape)}]")
    return " ".join(words)


def map_from_json(content: Any, info: TensorInfo) -> dict[Any, Any]:
    """JSON's keys are always strings, even where they stand for integers."""
    if not isinstance(content, dict) or info.map_of is None:
        raise InputError(f"input {info.name!r} is a {describe(info)}; expected a JSON object")
    if info.map_of[0].hasobject:
        return content
    try:
        return {int(key): value for key, value in content.items()}
    except ValueError:
        raise InputError(f"the keys of input {info.name!r} must be whole numbers") from None


class _Input:
    __slots__ = ("dtype", "info", "last_shape", "name", "takes_strings")

    def __init__(self, info: TensorInfo) -> None:
        self.info = info
        self.name = info.name
        self.dtype = info.dtype
        self.takes_strings = info.dtype is not None and info.dtype.hasobject
        self.last_shape: Shape | None = None
        """An array of the right dtype and this shape needs no further look, but at its strings."""

    def convert(self, given: Any) -> Any:
        if given is None:
            if not self.info.optional:
                raise self._error(f"is None; expected {describe(self.info)}")
            return None
        if self.info.sequence:
            if not isinstance(given, list | tuple):
                raise self._error(f"must be a list of arrays, not {type(given).__name__}")
            if self.info.map_of is not None:
                return [self._as_map(element, *self.info.map_of) for element in given]
            return [self._cast(self._as_array(element)) for element in given]
        if self.info.map_of is not None:
            return self._as_map(given, *self.info.map_of)
        x = self._as_array(given)
        if not fits(x.shape, self.info.shape):
            raise self._error(f"has shape {list(x.shape)}; expected {describe(self.info)}")
        x = self._cast(x)
        self.last_shape = x.shape
        return x

    def _as_map(self, given: Any, key_dtype: np.dtype, value_dtype: np.dtype) -> Map:
        if not isinstance(given, Mapping):
            raise self._error(f"must be a dictionary, not {type(given).__name__}")
        if key_dtype.hasobject and value_dtype.char in "fd" and _is_usual_map(given):
            return Map(given.items(), key_dtype, value_dtype)
        keys = _Input(TensorInfo(self.name, key_dtype, None)).convert(list(given))
        values = _Input(TensorInfo(self.name, value_dtype, None)).convert(list(given.values()))
        if keys.ndim != 1 or values.ndim != 1:
            raise self._error("must have single numbers or strings as its keys and values")
        return Map(zip(keys.tolist(), values.tolist(), strict=True), key_dtype, value_dtype)

    def _as_array(self, given: Any) -> np.ndarray:
        try:
            # As objects, strings keep trailing NULs and numbers do not pass for text.
            x = _read_array(given, object if self.dtype == dtypes.STRING else None)
        except Exception as error:
            raise self._error(f"cannot be read as an array: {error}") from error
        try:
            limits.check_size(x.shape, (x.dtype if self.dtype is None else self.dtype).itemsize)
        except ModelError as error:
            raise self._error(f"is too large: {error}") from None
        return x

    def _cast(self, x: np.ndarray) -> np.ndarray:
        have = x.dtype if x.dtype.isnative else x.dtype.newbyteorder()
        want = have if self.dtype is None else self.dtype
        if want.kind in "OUST":
            return self._strings(x)
        if have == want:
            return np.require(x, want, ["C", "A"])
        if not x.size:
            return np.empty(x.shape, want)
        refusal = f"is {_type_name(have)}, which does not convert to {want}"
        inexact = want in _FLOATS or want.kind == "c"
        is_float = have in _FLOATS or have.kind == "f"
        if not (have in _WHOLE or (inexact and is_float) or have.kind == want.kind == "c"):
            raise self._error(f"{refusal} without loss")
        with np.errstate(all="ignore"):
            y = _convert(x, want)
            changed = _misfits(x, y) if have in _WHOLE else np.isfinite(x) & ~np.isfinite(y)
        if changed.any():
            raise self._error(f"{refusal}: the value {x[changed][0]} does not fit")
        return y

    def _strings(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.hasobject and x.flags.carray and _holds_only_str(x):
            return x
        texts = np.empty(x.size, object)
        for index, item in enumerate(x.flat):
            if not isinstance(item, str | bytes):
                raise self._error(f"holds {type(item).__name__}; expected strings")
            try:
                texts[index] = item.decode() if isinstance(item, bytes) else str(item)
            except UnicodeDecodeError as error:
                raise self._error(f"holds bytes that are not UTF-8: {error}") from error
        return texts.reshape(x.shape)

    def _error(self, fault: str) -> InputError:
        return InputError(f"input {self.name!r} {fault}")


def _is_usual_map(given: Mapping[Any, Any]) -> bool:
    """From strings to floats that float32 can hold."""
    kinds, values = set(map(type, given)), given.values()
    return kinds <= {str} and set(map(type, values)) <= {float} and sum(map(abs, values)) < 1e38


def _holds_only_str(x: np.ndarray) -> bool:
    return countOf(map(type, x.ravel().tolist()), str) == x.size


def _read_array(given: Any, dtype: type | None) -> np.ndarray:
    if not hasattr(given, "__dlpack__"):
        return np.asarray(given, dtype)
    if not hasattr(given, "__array__"):
        return np.from_dlpack(given)
    try:
        return np.asarray(given, dtype)
    except Exception:
        # Some libraries forbid implicit conversion. If both fail, the first says more.
        with contextlib.suppress(Exception):
            return np.from_dlpack(given)
        raise


def _convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    # Not every pair of narrow types has a cast of its own, but float32 holds them all.
    direct = np.can_cast(x.dtype, dtype, "unsafe")
    return (x if direct else x.astype(np.float32)).astype(dtype, order="C")


def _misfits(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Where the integers `x` did not survive becoming `y`."""
    real = y.real if y.dtype.kind == "c" else y
    # The way back shows rounding; the comparison as floats shows a wrap that the way back undoes.
    return (_convert(real, x.dtype) != x) | (real.astype(np.float64) != x.astype(np.float64))


def _type_name(dtype: np.dtype) -> str:
    return "string or object" if dtype.kind in "OUST" else str(dtype)
