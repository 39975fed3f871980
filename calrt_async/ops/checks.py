"""Checks and shape arithmetic that operators share.

They work on tuples, not arrays, and compare a size only with what it must be: planning may give
them open sizes, and every comparison then narrows the shapes that its plan can serve.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from calrt_async.core.open_sizes import same
from calrt_async.core.tape import pinned
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError


def require_dtype(x: TensorType, allowed: Collection[np.dtype]) -> None:
    if x.dtype not in allowed:
        names = ", ".join(sorted(dtype.name for dtype in allowed))
        raise ModelError(f"an input is {x.dtype}; expected one of {names}")


def require_same_dtype(first: TensorType, *others: TensorType | None) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise ModelError(f"inputs must have one type, but are {first.dtype} and {other.dtype}")


def require_rank(x: TensorType, least: int, most: int | None = None) -> None:
    rank = len(x.shape)
    if rank < least or (most is not None and rank > most):
        wanted = "or more" if most is None else "exactly" if most == least else f"to {most}"
        raise ModelError(f"an input has shape {list(x.shape)}; expected rank {least} {wanted}")


def require_shape(x: TensorType | None, shape: Shape, name: str) -> None:
    if x is not None and x.shape != shape:
        raise ModelError(f"{name} has shape {list(x.shape)}; expected {list(shape)}")


def require_scalar(x: TensorType | None, name: str) -> None:
    """Exporters write scalars with rank 0 or rank 1, so any single element will do."""
    if x is not None and x.size != 1:
        raise ModelError(f"{name} has shape {list(x.shape)}; expected a single value")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def require_at_least(name: str, values: Collection[int], least: int) -> None:
    for value in values:
        if value < least:
            raise ModelError(f"{name} must be at least {least}, but found {min(values)}")


def require_broadcasts_to(x: TensorType | None, shape: Shape, name: str) -> None:
    if x is not None and broadcast(shape, x.shape) != shape:
        raise ModelError(f"{name} of shape {list(x.shape)} does not broadcast to {list(shape)}")


def resolve_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return pinned(axis) % rank


def resolve_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given."""
    resolved = [resolve_axis(axis, rank) for axis in axes]
    if len(set(resolved)) != len(resolved):
        raise ModelError(f"axes {resolved} name an axis twice")
    return tuple(resolved)


def broadcast(*shapes: Shape) -> Shape:
    """The shape that numpy-style broadcasting gives."""
    result = shapes[0]
    for shape in shapes[1:]:
        if not shape or (len(shape) == len(result) and all(map(same, shape, result))):
            continue
        longer, shorter = (result, shape) if len(result) >= len(shape) else (shape, result)
        merged = list(longer)
        for axis, extent in enumerate(shorter, len(longer) - len(shorter)):
            if same(merged[axis], 1):
                merged[axis] = extent
            elif same(extent, 1) or extent == merged[axis] or extent == 1:
                continue
            elif merged[axis] == 1:
                merged[axis] = extent
            else:
                raise ModelError(f"shapes {list(result)} and {list(shape)} do not broadcast")
        result = tuple(merged)
    return result


def integers(array: np.ndarray | None) -> list[int]:
    """The elements of a scalar or vector that gives sizes, axes or positions."""
    if array is None:
        raise ModelError("an input that gives sizes or axes is missing")
    if array.dtype.kind not in "iu" or array.ndim > 1:
        raise ModelError(
            f"sizes and axes must be a vector of integers, not {array.dtype} {list(array.shape)}"
        )
    return array.tolist() if array.ndim else [array.item()]


def single(array: np.ndarray | None, name: str) -> Any:
    """The only element of a tensor, as a Python value."""
    if not isinstance(array, np.ndarray) or array.size != 1:
        raise ModelError(f"{name} must be a tensor of one element")
    return array.item()


def sole_integer(x: TensorType, name: str) -> int:
    """The value of a static input with one element. Unlike `single`, it may be an open size."""
    require_scalar(x, name)
    return integers(x.value)[0]


def listed(attribute: tuple[int, ...] | None, x: TensorType | None) -> list[int] | None:
    """Integers that older opsets give as an attribute and newer ones as an input, if either is."""
    if x is None:
        return None if attribute is None else list(attribute)
    if attribute is not None:
        raise ModelError("the same setting is given both as an attribute and as an input")
    return integers(x.value)


def known(array: np.ndarray | None) -> TensorType | None:
    """An optional input of `compute` as the earlier stages see it."""
    return None if array is None else TensorType(array.dtype, array.shape, array)
