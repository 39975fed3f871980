"""Operators that look values up: categories on the way in, and labels on the way out."""

from functools import cached_property
from itertools import repeat
from operator import itemgetter
from struct import pack_into
from typing import Any, Final

import attrs
import numpy as np
from numpy import empty, fromiter  # Python cannot cache a look-up in numpy.

from calrt_async.core import dtypes
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_dtype
from calrt_async.ops.ml import DOMAIN
from calrt_async.ops.ml.scores import label_array

_FEW: Final = 100  # keys, for which a call into numpy is not worth while


class Table:
    """The last of equal keys counts. With a default of None, an unknown key is an error."""

    def __init__(self, keys: np.ndarray, values: np.ndarray, default: Any) -> None:
        if len(keys) != len(values):
            raise ModelError(f"there are {len(keys)} keys but {len(values)} values")
        self.keys, self.values, self.default = keys, values, default
        self.is_strict = default is None
        self._key_dtype, self._value_dtype = keys.dtype, values.dtype
        self._has_floats = keys.dtype.kind == "f"
        self._is_numbered = keys.dtype.kind == "i" and np.array_equal(keys, range(len(keys)))
        self._entries = dict(zip(self._listed(keys), values.tolist(), strict=True))

    def look_up(self, x: np.ndarray) -> np.ndarray:
        if x.dtype is not self._key_dtype:
            require_dtype(TensorType.of(x), {self._key_dtype})
        if x.size == 1 and (value := self._entries.get(x.item())) is not None:  # as in one row
            y = empty(x.shape, self._value_dtype)
            y.fill(value)
            return y
        if self._is_numbered and x.size > _FEW and 0 <= x.min() <= x.max() < len(self.values):
            return self.values.take(x)
        return self.find(self._listed(x), x.shape)

    def find(self, keys: list[Any], shape: Shape) -> np.ndarray:
        """Each step is the quickest that Python has: in all, 35 ns for a key."""
        entries, dtype = self._entries, self._value_dtype
        try:
            found = itemgetter(*keys)(entries) if len(keys) > 1 else [entries[k] for k in keys]
        except KeyError as error:
            if self.is_strict:
                raise InputError(f"{error.args[0]!r} is not a known category") from None
            found = map(entries.get, keys, repeat(self.default))
        if dtype.char not in "fdilq":
            return fromiter(found, dtype, len(keys)).reshape(shape)
        y: Any = empty(shape, dtype)
        pack_into(f"{len(keys)}{dtype.char}", y, 0, *found)
        return y

    def _listed(self, x: np.ndarray) -> list[Any]:
        """NaN differs from itself, so it is looked up as None."""
        keys = x.ravel().tolist()
        return [key if key == key else None for key in keys] if self._has_floats else keys


@attrs.frozen
class Translate(Operator):
    """The look-up that is left for the host when the compiler takes an operator apart."""

    table: Table

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.table.values.dtype, x.shape),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self.table.look_up(x)


@operator("OneHotEncoder", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class OneHotEncoder(Operator):
    cats_int64s: tuple[int, ...] = ()
    cats_strings: tuple[str, ...] = ()
    zeros: int = 1

    @cached_property
    def table(self) -> Table:
        """Gives each category's place as a float, which formulas can compare."""
        categories = label_array(self.cats_strings, self.cats_int64s)
        places = np.arange(len(categories), dtype=np.float32)
        return Table(categories, places, -1 if self.zeros else None)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, {dtypes.STRING} if self.cats_strings else dtypes.NUMBERS)
        return (TensorType(dtypes.FLOAT32, (*x.shape, len(self.table.keys))),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        places = self.table.look_up(x.astype(self.table.keys.dtype))
        return (places[..., None] == self.table.values).astype(np.float32)


@operator("LabelEncoder", domain=DOMAIN, since=2)
@attrs.frozen(kw_only=True, eq=False)
class LabelEncoder(Operator):
    default_float: float = -0.0
    default_int64: int = -1
    default_string: str = "_Unused"
    default_tensor: np.ndarray | None = None
    keys_floats: tuple[float, ...] = ()
    keys_int64s: tuple[int, ...] = ()
    keys_strings: tuple[str, ...] = ()
    keys_tensor: np.ndarray | None = None
    values_floats: tuple[float, ...] = ()
    values_int64s: tuple[int, ...] = ()
    values_strings: tuple[str, ...] = ()
    values_tensor: np.ndarray | None = None

    @cached_property
    def table(self) -> Table:
        keys = _given(self.keys_tensor, self.keys_floats, self.keys_strings, self.keys_int64s)
        values = _given(
            self.values_tensor, self.values_floats, self.values_strings, self.values_int64s
        )
        defaults = {"O": self.default_string, "f": self.default_float}
        default = defaults.get(values.dtype.kind, self.default_int64)
        if self.default_tensor is not None:
            default = self.default_tensor.item()
        return Table(keys, values, default)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self.table.look_up(x)


@attrs.frozen(kw_only=True)
class _BothWays(Operator):
    """Maps strings to integers or integers to strings, whichever it is given."""

    default_int64: int = -1
    default_string: str = "_Unused"

    def _pairs(self) -> tuple[tuple[str, ...], Any]:
        raise NotImplementedError

    @cached_property
    def _tables(self) -> tuple[Table, Table]:
        strings, integers = map(np.array, self._pairs(), (object, np.int64))
        return (
            Table(strings, integers, self.default_int64),
            Table(integers, strings, self.default_string),
        )

    def compute(self, x: np.ndarray) -> np.ndarray:
        from_strings, from_integers = self._tables
        return (from_strings if x.dtype == dtypes.STRING else from_integers).look_up(x)


@operator("CategoryMapper", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class CategoryMapper(_BothWays):
    cats_int64s: tuple[int, ...]
    cats_strings: tuple[str, ...]

    def _pairs(self) -> tuple[tuple[str, ...], Any]:
        return self.cats_strings, self.cats_int64s


@operator("LabelEncoder", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class FirstLabelEncoder(_BothWays):
    classes_strings: tuple[str, ...] = ()

    def _pairs(self) -> tuple[tuple[str, ...], Any]:
        return self.classes_strings, range(len(self.classes_strings))


def _given(
    tensor: np.ndarray | None,
    floats: tuple[float, ...],
    strings: tuple[str, ...],
    integers: tuple[int, ...],
) -> np.ndarray:
    if tensor is not None:
        return tensor.ravel()
    return np.array(floats, np.float32) if floats else label_array(strings, integers)
