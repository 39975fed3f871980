"""ONNX Runtime's operators for text features, which scikit-learn's vectorizers are exported to."""

from itertools import chain, repeat
from typing import Final

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_at_least, require_dtype, require_rank
from calrt_async.ops.extras import import_extra
from calrt_async.ops.patterns import Pattern, PlainPattern, Run, compile_pattern

_MARKS: Final = ("\x02", "\x03")
_HASHED: Final = {*map(np.dtype, ["i4", "u4", "i8", "u8", "f4", "f8"]), dtypes.STRING}


@operator("Tokenizer", domain="com.microsoft")
@attrs.frozen(kw_only=True)
class Tokenizer(Operator):
    """Adds an axis of tokens: what `tokenexp` matches, or what lies between `separators`."""

    dynamic = True

    mark: int
    mincharnum: int
    pad_value: str
    separators: tuple[str, ...] = ()
    tokenexp: str = ""
    patterns: tuple[Pattern, ...] = attrs.field(init=False, eq=False)
    """There are none if each character is a token."""

    @patterns.default
    def _compile(self) -> tuple[Pattern, ...]:
        require_at_least("mincharnum", (self.mincharnum,), 1)
        if not (self.separators or self.tokenexp):
            raise ModelError("either separators or tokenexp is required")
        if self.separators == ("",) or (not self.separators and self.tokenexp == "."):
            if self.mincharnum > 1:
                raise ModelError("mincharnum must be 1 where each character is a token")
            return ()
        return tuple(map(compile_pattern, self.separators or (self.tokenexp,)))

    def compute(self, x: np.ndarray) -> np.ndarray:
        rows = self._tokens(list_texts(x))
        if self.mark and any(rows):
            rows = [[_MARKS[0], *row, _MARKS[1]] for row in rows]
        width = max(map(len, rows), default=0)
        check_size(shape := (*x.shape, width), x.itemsize)
        for row in rows:
            row += [self.pad_value] * (width - len(row))
        return np.fromiter(chain.from_iterable(rows), object, x.size * width).reshape(shape)

    def as_words(self) -> Run | None:
        """What its tokens are, if each byte tells by itself whether it belongs to one."""
        plain = [each for each in self.patterns if isinstance(each, PlainPattern)]
        runs = [run for each in plain if (run := each.as_run(or_one=bool(self.separators)))]
        if self.mark or not runs or len(runs) < len(self.patterns):
            return None
        if not self.separators:
            return Run(runs[0].members, max(runs[0].least, self.mincharnum))
        members = [not any(run.members[code] for run in runs) for code in range(256)]
        return Run(members, self.mincharnum) if all(run.least == 1 for run in runs) else None

    def _tokens(self, texts: list[str]) -> list[list[str]]:
        if not self.patterns:
            return list(map(list, texts))
        if not self.separators:
            return self.patterns[0].find_all(texts, self.mincharnum)
        rows = [[text] for text in texts]
        for pattern in self.patterns:
            rows = pattern.split_all(rows, self.mincharnum)
        return rows


def list_texts(x: np.ndarray) -> list[str]:
    if x.dtype is not dtypes.STRING or not 1 <= x.ndim <= 2:
        require_dtype(TensorType.of(x), {dtypes.STRING})
        require_rank(TensorType.of(x), 1, 2)
    return x.ravel().tolist()


@operator("MurmurHash3", domain="com.microsoft")
@attrs.frozen(kw_only=True)
class MurmurHash3(Operator):
    """The 32-bit hash of each element's bytes, or of its UTF-8."""

    positive: int = 1
    seed: int = 0

    def __attrs_post_init__(self) -> None:
        import_extra("mmh3")

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, _HASHED)
        return (TensorType(np.dtype(np.uint32 if self.positive else np.int32), x.shape),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        if x.dtype not in _HASHED:
            require_dtype(TensorType.of(x), _HASHED)
        digest, seed = import_extra("mmh3").mmh3_32_uintdigest, self.seed % 2**32
        items = x.ravel() if x.dtype.hasobject else x.ravel().view(f"V{x.itemsize}")
        keys = map(str.encode, items.tolist()) if x.dtype.hasobject else items.tolist()
        try:
            hashes = np.fromiter(map(digest, keys, repeat(seed)), np.uint32, x.size).reshape(
                x.shape
            )
        except UnicodeEncodeError as error:
            raise InputError(f"a string is not valid Unicode: {error}") from error
        return hashes if self.positive else hashes.view(np.int32)
