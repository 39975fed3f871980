"""Finds the values in which a moved rounding could grow into another answer.

A comparison turns the last bit of a value into a yes or no, and a division turns noise around zero
into anything. All that such a node depends on is *watched*. See docs/numerics.md.
"""

import numpy as np

from calrt_async.compiler.draft import Call, Draft, Watch
from calrt_async.core.dtypes import FLOATS, HALVES, ONNX_DTYPES
from calrt_async.ops.cast import Cast
from calrt_async.ops.control import If
from calrt_async.ops.registry import is_built_in
from calrt_async.ops.shapes import ShapeReader


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_KEEPING_SIGN = _names("""
    Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Gather Split Cast Sqrt
    Reciprocal ReduceSum ReduceMean ReduceMax ReduceMin GlobalAveragePool GlobalMaxPool MaxPool""")
_NEVER_NEGATIVE = _names("Abs Relu HardSigmoid ReduceL1 ReduceL2 ReduceSumSquare")
_POSITIVE = _names("Exp Sigmoid Softplus Softmax")
_DEQUANTIZING = _names("""
    DequantizeLinear MatMulInteger ConvInteger QLinearConv QLinearMatMul MatMulNBits MatMulBnb4
    GatherBlockQuantized""")
_QUANTIZING = _names("QuantizeLinear DynamicQuantizeLinear")
_WITH_POLES = _names("""
    Div Reciprocal Pow Sqrt Log Log1p ReduceLogSum LpNormalization MeanVarianceNormalization
    Asin Acos Acosh Atanh Tan""")
_CONTINUOUS = _KEEPING_SIGN | _NEVER_NEGATIVE | _POSITIVE | _DEQUANTIZING | _names("""
    Add Sub Mul Neg Sum Mean Max Min Clip Where Erf Expm1 Sin Cos Atan Sinh Cosh Tanh Asinh
    LeakyRelu PRelu Elu Celu Selu Gelu Swish HardSwish Mish Softsign LogSoftmax Dropout
    Conv ConvTranspose DeformConv MatMul Gemm Einsum RNN GRU LSTM DFT STFT Resize Upsample
    AffineGrid AveragePool LpPool GlobalLpPool RoiAlign ReduceProd ReduceLogSumExp CumSum CumProd
    LRN BatchNormalization LayerNormalization RMSNormalization InstanceNormalization
    GroupNormalization Concat Pad CenterCropPad DepthToSpace SpaceToDepth Col2Im Trilu
    ReverseSequence GatherElements GatherND Scatter ScatterElements ScatterND TensorScatter
    SequenceConstruct SequenceInsert SequenceAt SplitToSequence ConcatFromSequence EyeLike
    RandomNormalLike RandomUniformLike Attention GroupQueryAttention MultiHeadAttention
    RotaryEmbedding
""")  # fmt: skip
"""Whatever is not listed, custom operators included, is taken to decide something."""

_ANY_SIGN, _AT_LEAST_ZERO, _ABOVE_ZERO = range(3)
_FAINT = 1e-3  # a floor below this holds off only the square of noise
_LARGEST_INSPECTED = 4096  # elements of a constant; more would mean reading the weights


def find_watched(draft: Draft) -> dict[str, Watch]:
    watcher = _Watcher(draft)
    watcher.look_back(draft)
    return watcher.watched


class _Watcher:
    def __init__(self, draft: Draft) -> None:
        self.watched: dict[str, Watch] = {}
        self._scope = scope = draft.scope
        self._signs: dict[str, int] = {}
        self._shares: set[str] = set()
        self._squares: set[str] = set()
        self._quantized: set[str] = set()
        self._from_floats = {name for name in draft.inputs if scope.has_dtype(name, *FLOATS)}
        for call in draft.walk():
            kind, reads = _kind(call), () if isinstance(call.op, ShapeReader) else call.reads
            if kind in _DEQUANTIZING or not self._quantized.isdisjoint(reads):
                self._quantized.update(call.outputs)
            if not self._from_floats.isdisjoint(reads):
                self._from_floats.update(call.outputs)
            if kind == "Softmax":
                self._shares.update(call.outputs)
            if self._is_square(kind, call.inputs):
                self._squares.update(call.outputs)
            self._signs[call.outputs[0]] = self._sign_of_result(kind, call)

    def look_back(self, draft: Draft) -> None:
        for call in reversed(draft.calls):
            if isinstance(call.op, ShapeReader):
                continue
            level = max(self.watched.get(name, Watch.NONE) for name in call.outputs)
            if type(call.op) is not If:
                level = max(level, self._own_level(call))
            self._watch(call.inputs, level)
            for body in call.bodies.values():
                self._watch(body.outputs, level)
                self.look_back(body)
            # These give shapes, which is to say that they are rounded.
            static = [name for i, name in enumerate(call.inputs) if i in call.op.static_inputs]
            self._watch(static, Watch.BITS)
            if _kind(call) == "Div" and self._sign(call.inputs[1]) < _ABOVE_ZERO:
                self._watch(call.inputs[1:], Watch.ZEROS)

    def _watch(self, names: list[str], level: Watch) -> None:
        for name in names:
            if name and level > self.watched.get(name, Watch.NONE):
                self.watched[name] = level

    def _own_level(self, call: Call) -> Watch:
        """How closely the call itself looks at all its inputs."""
        op, kind = call.op, _kind(call)
        if kind == "Cast" and isinstance(op, Cast):
            to = ONNX_DTYPES.get(op.to)
            return Watch.NOISE if to in HALVES else Watch.NONE if to in FLOATS else Watch.BITS
        if kind in _QUANTIZING:  # a quantized model has accepted far more noise than one rounding
            return Watch.NONE if call.inputs[0] in self._quantized else Watch.BITS
        if kind == "IsNaN" and call.inputs[0] in self._shares:  # it finds rows masked throughout
            return Watch.NONE
        if kind == "GridSample":
            return Watch.BITS if getattr(op, "mode", "") == "nearest" else Watch.NONE
        if kind in _WITH_POLES:
            return Watch.NONE if self._avoids_pole(kind, call.inputs) else Watch.ZEROS
        if kind not in _CONTINUOUS or (kind == "MaxPool" and len(call.outputs) > 1):
            return Watch.BITS
        return Watch.NONE if getattr(op, "epsilon", 1) > 0 else Watch.ZEROS

    def _avoids_pole(self, kind: str, inputs: list[str]) -> bool:
        sign = self._sign(inputs[0])
        if kind == "Div":  # a divisor made of shapes and counts leaves the dividend alone
            return self._sign(inputs[1]) == _ABOVE_ZERO or inputs[1] not in self._from_floats
        if kind == "Pow":
            exponent = self._scope.scalar(inputs[1])
            return sign == _ABOVE_ZERO or exponent in (1, 2, 3, 4)
        return kind in ("Sqrt", "Reciprocal") and sign == _ABOVE_ZERO

    def _is_square(self, kind: str, inputs: list[str]) -> bool:
        """Or a mean or norm of squares, which is zero only if all of them are."""
        if kind in ("Mul", "Pow"):
            return inputs[0] == inputs[1] if kind == "Mul" else self._scope.scalar(inputs[1]) == 2
        is_norm = kind in ("ReduceL2", "ReduceSumSquare")
        return is_norm or (kind in _KEEPING_SIGN and inputs[0] in self._squares)

    def _sign(self, name: str, floor: float = 0) -> int:
        value = self._scope.constants.get(name)
        if value is None or value.dtype not in FLOATS or value.size > _LARGEST_INSPECTED:
            return self._signs.get(name, _ANY_SIGN)
        return _ABOVE_ZERO if np.all(value > floor) else int(np.all(value >= 0))

    def _sign_of_result(self, kind: str, call: Call) -> int:
        inputs, is_square = call.inputs, call.outputs[0] in self._squares
        if kind in _POSITIVE or kind in _NEVER_NEGATIVE:
            return _ABOVE_ZERO if kind in _POSITIVE else _AT_LEAST_ZERO
        if kind in _KEEPING_SIGN or kind == "Pow":
            return max(self._sign(inputs[0]), int(is_square))
        if kind in ("Mul", "Div"):
            return max(min(map(self._sign, inputs)), int(is_square))
        if kind not in ("Add", "Max", "Clip"):
            return _ANY_SIGN
        floor = _FAINT if self._squares.isdisjoint(inputs) else 0
        signs = [self._sign(name, floor) for name in inputs]
        if kind == "Clip":
            low = getattr(call.op, "min", None) or 0
            return _ABOVE_ZERO if low > floor else max(signs[:2])
        return max(signs) if kind == "Max" or min(signs) else _ANY_SIGN


def _kind(call: Call) -> str:
    return call.op.op_type if is_built_in(type(call.op)) else ""
