"""Activation functions."""

import math
from typing import Any

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, NUMBERS, SIGNED, widen
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_broadcasts_to,
    require_choice,
    require_dtype,
    require_same_dtype,
    require_scalar,
)
from calrt_async.ops.elementwise import Binary, Unary, define, erf


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


Relu = define(Unary, "Relu", 6, lambda x: np.maximum(x, 0), FLOATS | SIGNED)
Sigmoid = define(Unary, "Sigmoid", 6, sigmoid)
Softplus = define(Unary, "Softplus", 1, softplus)
Softsign = define(Unary, "Softsign", 1, lambda x: x / (1 + np.abs(x)))
HardSwish = define(Unary, "HardSwish", 14, lambda x: x * np.clip(x / 6 + 0.5, 0, 1))
Mish = define(Unary, "Mish", 18, lambda x: x * np.tanh(softplus(x)))


@attrs.frozen
class _WithAlpha(Unary):
    alpha: float = 1.0


@operator("Elu", since=6)
class Elu(_WithAlpha):
    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, self.alpha * np.expm1(x), x)


@operator("Celu", since=12)
class Celu(_WithAlpha):
    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0) + np.minimum(self.alpha * np.expm1(x / self.alpha), 0)


@operator("Swish", since=24)
class Swish(_WithAlpha):
    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * sigmoid(self.alpha * x)


@operator("ThresholdedRelu", since=10)
class ThresholdedRelu(_WithAlpha):
    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > self.alpha, x, 0)


@operator("LeakyRelu", since=6)
@attrs.frozen
class LeakyRelu(Unary):
    alpha: float = 0.01

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, self.alpha * x, x)


@operator("Selu", since=6)
@attrs.frozen
class Selu(Unary):
    alpha: float = 1.6732631921768188
    gamma: float = 1.0507010221481323

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.gamma * np.where(x > 0, x, self.alpha * np.expm1(x))


@operator("HardSigmoid", since=6)
@attrs.frozen
class HardSigmoid(Unary):
    alpha: float = 0.2
    beta: float = 0.5

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.clip(self.alpha * x + self.beta, 0, 1)


@operator("Shrink", since=9)
@attrs.frozen
class Shrink(Unary):
    accepts = NUMBERS
    bias: float = 0.0
    lambd: float = 0.5

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.select([x < -self.lambd, x > self.lambd], [x + self.bias, x - self.bias])


@operator("Gelu", since=20)
@attrs.frozen
class Gelu(Unary):
    approximate: str = "none"

    def __attrs_post_init__(self) -> None:
        require_choice("approximate", self.approximate, ("none", "tanh"))

    def formula(self, x: np.ndarray) -> np.ndarray:
        if self.approximate == "tanh":
            return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + erf(x / math.sqrt(2)))


@operator("PRelu", since=7)
class PRelu(Binary):
    __slots__ = ()
    accepts = NUMBERS

    def check(self, *inputs: TensorType) -> None:
        super().check(*inputs)
        x, slope = inputs
        require_broadcasts_to(slope, x.shape, "the slope")

    def formula(self, x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        return np.where(x < 0, slope * x, x)


@operator("Clip", since=6)
@attrs.frozen
class Clip(Operator):
    """The bounds are attributes before opset 11, and inputs from then on."""

    min: float | None = None
    max: float | None = None
    opset: int = 13

    def bounds(
        self, low: np.ndarray | None = None, high: np.ndarray | None = None
    ) -> tuple[Any, Any]:
        """The lower and upper bound as Python numbers, or None. If they cross, the upper wins."""
        if self.opset < 11:
            largest = float(np.finfo(np.float32).max)
            return (
                -largest if self.min is None else self.min,
                largest if self.max is None else self.max,
            )
        return (None if low is None else low.item(), None if high is None else high.item())

    def check(
        self, x: TensorType, low: TensorType | None = None, high: TensorType | None = None
    ) -> None:
        require_dtype(x, FLOATS if self.opset < 11 else NUMBERS)
        require_same_dtype(x, low, high)
        require_scalar(low, "min")
        require_scalar(high, "max")
        misplaced = (low, high) if self.opset < 11 else (self.min, self.max)
        if misplaced != (None, None):
            raise ModelError("min and max are attributes before opset 11, and inputs from then on")

    def infer_types(self, x: TensorType, *bounds: TensorType | None) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, x.shape),)

    def compute(
        self, x: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None
    ) -> np.ndarray:
        lower, upper = self.bounds(low, high)
        y = widen(x)
        if lower is not None:
            y = np.maximum(y, lower)
        if upper is not None:
            y = np.minimum(y, upper)
        return y.astype(x.dtype, copy=False)
