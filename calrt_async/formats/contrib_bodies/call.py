"""What a body knows of the node that it stands for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx

from calrt_async.core.tensors import Dimension, TensorInfo
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.formats.onnx_order import describe


class Call:
    """A node, as a body sees it: its inputs are `x0`, `x1`..., and its outputs `y0`, `y1`...

    Of what the file says, only integers become text. All else reaches a body by reference.
    """

    def __init__(self, node: onnx.NodeProto, types: Sequence[TensorInfo | None]) -> None:
        self._node, self._types = node, types
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self.input_count = len(node.input)
        self.wanted = {index for index, name in enumerate(node.output) if name}
        """The outputs that the node lists."""
        self.literals: list[onnx.AttributeProto] = []
        """Further attributes, which the body refers to."""

    def has(self, index: int) -> bool:
        return index < self.input_count and bool(self._node.input[index])

    def shape(self, index: int) -> tuple[Dimension, ...] | None:
        info = self._types[index] if self.has(index) else None
        return None if info is None else info.shape

    def rank(self, index: int) -> int | None:
        shape = self.shape(index)
        return None if shape is None else len(shape)

    def has_attribute(self, name: str) -> bool:
        return name in self._attributes

    def integer(self, name: str, default: int = 0) -> int:
        return self._attributes[name].i if name in self._attributes else default

    def integers(self, name: str) -> list[int]:
        return list(self._attributes[name].ints) if name in self._attributes else []

    def number(self, name: str, default: float) -> float:
        return self._attributes[name].f if name in self._attributes else default

    def numbers(self, name: str) -> list[float]:
        return list(self._attributes[name].floats) if name in self._attributes else []

    def word(self, name: str, default: str = "") -> str:
        """To choose by, and not to be put into the text."""
        given = self._attributes.get(name)
        return default if given is None else given.s.decode(errors="replace")

    def literal(self, value: float) -> str:
        """A reference to an attribute with this value."""
        self.literals.append(onnx.helper.make_attribute(f"literal{len(self.literals)}", value))
        return f"@{self.literals[-1].name}"

    def real(self, name: str, default: float) -> str:
        """A Constant with the attribute's value."""
        value = f"@{name}" if name in self._attributes else default
        return f"Constant <value_float: float = {value}> ()"

    def fault(self, reason: str) -> ModelError:
        return ModelError(f"{describe(self._node)}: {reason}")

    def lack(self, option: str) -> UnsupportedError:
        return UnsupportedError(f"{describe(self._node)}: {option} is not implemented")


class Body(NamedTuple):
    spell: Callable[[Call], str | None]
    """It gives None for a variant that it does not cover."""
    attributes: str = ""
    """One from a later ONNX Runtime may change the meaning, so a node with that is left alone."""


def passed_on(op_type: str, **kinds: str) -> str:
    """An operator with those of the node's attributes that are named, by their kind."""
    names = [(name, kind) for kind, listed in kinds.items() for name in listed.split()]
    return f"{op_type} <{', '.join(f'{name}: {kind} = @{name}' for name, kind in names)}>"


def permutation(before: str, after: str, rank: int | None) -> str:
    """An operator that reorders axes, which letters name. A `*` stands for all the others."""
    if rank is None or rank < len(before) - 1:
        equation = f"{before}->{after}".replace("*", "...")
        return f'Einsum <equation = "{equation}">'
    first, last = before.split("*")
    axes = {letter: [axis] for axis, letter in enumerate(first)}
    axes |= {letter: [axis] for axis, letter in enumerate(last, rank - len(last))}
    axes["*"] = list(range(len(first), rank - len(last)))
    return f"Transpose <perm = {[axis for letter in after for axis in axes[letter]]}>"
