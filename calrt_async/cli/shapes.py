"""Settling the shapes of a model's inputs from `--shape` options."""

import re
from collections.abc import Mapping, Sequence

from calrt_async.cli.options import split_pair
from calrt_async.core import limits
from calrt_async.core.tensors import Shape, TensorInfo
from calrt_async.devices.input_checks import describe, fits
from calrt_async.errors import InputError


class InputShapes:
    """A shape given for one input also sizes the named dimensions that others share with it."""

    def __init__(self, declared: Mapping[str, TensorInfo], options: Sequence[str]) -> None:
        self._declared = declared
        self._sizes: dict[str, int] = {}
        self.given: dict[str, Shape] = {}
        """The inputs for which an option gave a whole shape."""
        for option in options:
            self._add(option)

    def learn(self, info: TensorInfo, shape: Shape) -> None:
        """Take the sizes of named dimensions from an input's actual shape."""
        for dimension, size in zip(info.shape or (), shape, strict=False):
            if isinstance(dimension, str):
                self._sizes.setdefault(dimension, size)

    def settle(self, info: TensorInfo) -> Shape | None:
        """An input's shape, if it follows. A dynamic first axis is taken as a batch of one."""
        if info.name in self.given:
            return self.given[info.name]
        if info.shape is None:
            return None
        shape = []
        for axis, dimension in enumerate(info.shape):
            size = self._sizes.get(dimension) if isinstance(dimension, str) else dimension
            if size is None and axis > 0:
                return None
            shape.append(1 if size is None else size)
        return tuple(shape)

    def _add(self, option: str) -> None:
        name, text = split_pair(option, self._declared)
        shape = _parse_shape(text)
        if name is None:
            if len(self._declared) != 1:
                raise InputError(f"--shape needs NAME=..., one of {list(self._declared)}")
            (name,) = self._declared
        dimensions = dict.fromkeys(
            dimension
            for info in self._declared.values()
            for dimension in info.shape or ()
            if isinstance(dimension, str)
        )
        if name in self._declared:
            info = self._declared[name]
            if not fits(shape, info.shape):
                raise InputError(f"input {name!r} is {describe(info)}, not {list(shape)}")
            self.given[name] = shape
            self.learn(info, shape)
        elif name not in dimensions:
            raise InputError(
                f"--shape names {name!r}, but the model's inputs are {list(self._declared)} and "
                f"its named dimensions are {list(dimensions)}"
            )
        elif len(shape) == 1:
            self._sizes[name] = shape[0]
        else:
            raise InputError(f"the dimension {name!r} takes one size, not {text!r}")


def _parse_shape(text: str) -> Shape:
    """Sizes as 1,3,8 or 1x3x8, with or without brackets."""
    bare = text.strip().strip("[]()").strip().removesuffix(",")
    sizes = re.split(r"\s*[,xX]\s*|\s+", bare) if bare else []
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise InputError(f"{text!r} is not a shape; write sizes such as 1,3,224,224")
    shape = tuple(map(int, sizes))
    limits.check_size(shape)
    return shape
