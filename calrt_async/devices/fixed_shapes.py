"""Settling a model's tensors on one size each, so that memory can be set aside for them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from calrt_async.core import limits
from calrt_async.core.tensors import TensorInfo, TensorType
from calrt_async.devices.input_checks import describe, fits
from calrt_async.errors import InputError, ModelError, UnsupportedError

Shapes = Mapping[str, Sequence[int]]


def has_fixed_shape(info: TensorInfo) -> bool:
    return info.shape is not None and all(isinstance(size, int) for size in info.shape)


def fixed_types(declared: Sequence[TensorInfo], shapes: Shapes) -> dict[str, TensorType]:
    """The type of each tensor, by name. `shapes` settles those that the model leaves open."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a mapping by tensor name, not {type(shapes).__name__}")
    names = [info.name for info in declared]
    for name in shapes:
        if name not in names:
            raise InputError(
                f"there is no tensor {name!r}; there are: {', '.join(map(repr, names))}"
            )
    return {info.name: _type_of(info, shapes.get(info.name)) for info in declared}


def _type_of(info: TensorInfo, given: Any) -> TensorType:
    what = f"tensor {info.name!r} ({describe(info)})"
    if info.sequence or info.dtype is None or info.dtype.hasobject:
        raise UnsupportedError(f"{what} has no fixed size; only numeric tensors do")
    if given is None:
        if not has_fixed_shape(info):
            raise InputError(f"{what} has no fixed shape; give it one in `shapes`")
        given = info.shape
    if not isinstance(given, Sequence) or not all(isinstance(n, numbers.Integral) for n in given):
        raise InputError(f"the shape for {what} must be a sequence of integers, not {given!r}")
    shape = tuple(map(int, given))
    if not fits(shape, info.shape):
        raise InputError(f"{what} cannot have the shape {list(shape)}")
    try:
        limits.check_size(shape, info.dtype.itemsize)
    except ModelError as error:
        raise InputError(f"{what}: {error}") from None
    return TensorType(info.dtype, shape)
