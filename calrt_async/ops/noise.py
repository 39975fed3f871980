"""Random tensors. A seed fixes a node's stream of numbers, which carries on from run to run."""

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_dtype, require_rank


@attrs.frozen(kw_only=True)
class _Random(Operator):
    pure = False

    dtype: int | None = None
    seed: float | None = None
    _generator: np.random.Generator = attrs.field(init=False, eq=False)

    @_generator.default
    def _seeded_generator(self) -> np.random.Generator:
        # The seed is a float, whose bits tell 0.1 from 0.2.
        bits = None if self.seed is None else int(np.float32(self.seed).view(np.uint32))
        return np.random.default_rng(bits)

    def _typed(self, default: np.dtype, shape: Shape) -> tuple[TensorType, ...]:
        return (TensorType(default if self.dtype is None else dtypes.from_onnx(self.dtype), shape),)


@attrs.frozen(kw_only=True)
class _Noise(_Random):
    """Takes its shape from the attribute, or else from the input."""

    shape: tuple[int, ...] | None = None

    def infer_types(self, like: TensorType | None = None) -> tuple[TensorType, ...]:
        if like is not None:
            return self._typed(like.dtype, like.shape)
        if self.shape is None:
            raise ModelError("there is neither a shape nor an input to take one from")
        return self._typed(dtypes.FLOAT32, self.shape)

    def compute(self, like: np.ndarray | None = None) -> np.ndarray:
        (y,) = self.infer_types(None if like is None else TensorType.of(like))
        return self._draw(y.shape).astype(y.dtype)

    def _draw(self, shape: Shape) -> np.ndarray:
        raise NotImplementedError


@operator("RandomNormal")
@attrs.frozen(kw_only=True)
class RandomNormal(_Noise):
    mean: float = 0.0
    scale: float = 1.0

    def _draw(self, shape: Shape) -> np.ndarray:
        return self._generator.normal(self.mean, abs(self.scale), shape)


@operator("RandomNormalLike")
@attrs.frozen(kw_only=True)
class RandomNormalLike(RandomNormal):
    pass


@operator("RandomUniform")
@attrs.frozen(kw_only=True)
class RandomUniform(_Noise):
    high: float = 1.0
    low: float = 0.0

    def _draw(self, shape: Shape) -> np.ndarray:
        return self._generator.uniform(self.low, self.high, shape)


@operator("RandomUniformLike")
@attrs.frozen(kw_only=True)
class RandomUniformLike(RandomUniform):
    pass


@operator("Bernoulli", since=15)
@attrs.frozen(kw_only=True)
class Bernoulli(_Random):
    def infer_types(self, probabilities: TensorType) -> tuple[TensorType, ...]:
        require_dtype(probabilities, dtypes.FLOATS)
        return self._typed(probabilities.dtype, probabilities.shape)

    def compute(self, probabilities: np.ndarray) -> np.ndarray:
        (y,) = self.infer_types(TensorType.of(probabilities))
        return (self._generator.random(y.shape) < dtypes.widen(probabilities)).astype(y.dtype)


@operator("Multinomial", since=7)
@attrs.frozen(kw_only=True)
class Multinomial(_Random):
    sample_size: int = 1

    def infer_types(self, logits: TensorType) -> tuple[TensorType, ...]:
        require_dtype(logits, dtypes.FLOATS)
        require_rank(logits, 2, 2)
        if not logits.shape[1]:
            raise ModelError("there are no classes to draw from")
        return self._typed(np.dtype(np.int32), (logits.shape[0], self.sample_size))

    def compute(self, logits: np.ndarray) -> np.ndarray:
        (y,) = self.infer_types(TensorType.of(logits))
        scores = logits.astype(np.float64)
        bounds = np.exp(scores - scores.max(axis=1, keepdims=True)).cumsum(axis=1)
        draws = self._generator.random(y.shape) * bounds[:, -1:]
        classes = np.empty(y.shape, y.dtype)
        for row, (edges, points) in enumerate(zip(bounds, draws, strict=True)):
            classes[row] = np.searchsorted(edges[:-1], points, side="right")
        return classes
