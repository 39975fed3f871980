"""Einstein summation."""

import re
import string
from collections.abc import Sequence
from typing import Final

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import broadcast, require_dtype, require_same_dtype

_TERM: Final = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")


@operator("Einsum", since=12)
@attrs.frozen(kw_only=True)
class Einsum(Operator):
    equation: str

    def labels(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        """A letter for each axis of each input and of the output, with nothing left implicit."""
        left, arrow, result = self.equation.replace(" ", "").partition("->")
        terms = left.split(",")
        if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, (*terms, result))):
            raise ModelError(f"{self.equation!r} is not an equation for {len(ranks)} inputs")
        if not arrow:
            result = "..." + "".join(sorted(c for c in string.ascii_letters if left.count(c) == 1))

        # An ellipsis stands for the last few of these, so that broadcast axes line up.
        unused = "".join(c for c in string.ascii_letters if c not in self.equation)
        inputs, widest = [], ""
        for term, rank in zip(terms, ranks, strict=True):
            width = rank - len(term.replace("...", "")) if "..." in term else 0
            filler = unused[-width:] if width > 0 else ""
            inputs.append(term.replace("...", filler))
            widest = max(widest, filler, key=len)
            if len(inputs[-1]) != rank:
                raise ModelError(f"term {term!r} does not fit an input of rank {rank}")
        output = result.replace("...", widest)
        if len(set(output)) != len(output) or not set(output) <= set("".join(inputs)):
            raise ModelError(f"the output of {self.equation!r} has a repeated or unknown label")
        return inputs, output

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        require_dtype(inputs[0], dtypes.NUMBERS)
        require_same_dtype(*inputs)
        terms, output = self.labels([x.rank for x in inputs])
        sizes: dict[str, int] = {}
        for term, x in zip(terms, inputs, strict=True):
            if len(set(zip(term, x.shape, strict=True))) != len(set(term)):
                raise ModelError(f"shape {list(x.shape)} has no diagonal {term!r}")
            for label, size in zip(term, x.shape, strict=True):
                (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))
        return (TensorType(inputs[0].dtype, tuple(sizes[label] for label in output)),)

    def compute(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        operands = [dtypes.widen(x) for x in (first, *others)]
        terms, output = self.labels([x.ndim for x in operands])
        result = np.einsum(f"{','.join(terms)}->{output}", *operands, optimize=bool(others))
        return np.array(result, first.dtype)
