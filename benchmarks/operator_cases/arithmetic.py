"""Element-wise operators, casts, reductions and random numbers."""

import numpy as np
from onnx import TensorProto

from benchmarks.operator_cases.case import Case, between, codes, flags, normal, weights, whole

SHAPE = (8, 128, 768)
X, FRACTIONS, FLAGS = normal(*SHAPE), between(0.01, 0.99, *SHAPE), flags(*SHAPE)
IDS, BYTES, IMAGE = whole(1000, *SHAPE), codes(*SHAPE), normal(1, 256, 56, 56)

_UNARY = """
    Abs Atan Asinh Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish IsInf
    IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Swish
    Tan Tanh ThresholdedRelu"""
_ON_FRACTIONS = "Acos Asin Atanh Log Log1p Reciprocal Sqrt"
_BINARY = "Add Sub Mul Div Max Min Equal Less LessOrEqual Greater GreaterOrEqual"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

CASES = [
    *[Case(name, X) for name in _UNARY.split()],
    *[Case(name, FRACTIONS) for name in _ON_FRACTIONS.split()],
    Case("Acosh", between(1, 9, *SHAPE)),
    *[Case(name, X, X) for name in (*_BINARY.split(), "Sum", "Mean", "GeGLU", "SwiGLU")],
    *[
        Case(f"{name} int64", IDS, whole(9, 768, start=1))
        for name in ("Add", "Mul", "Div", "Min", "Equal", "Less")
    ],
    Case("Add int32", *[whole(1000, *SHAPE, dtype=np.int32)] * 2),
    Case("Add float16", *[normal(*SHAPE, dtype=np.float16)] * 2),
    Case("Add float64", *[normal(*SHAPE, dtype=np.float64)] * 2),
    Case("Mul by channel", IMAGE, normal(1, 256, 1, 1)),
    Case("Mul short rows", normal(200_000, 4), normal(4)),
    Case("Mod int64", IDS, 7),
    Case("Mod float", X, 0.7, fmod=1),
    Case("Pow square", X, 2.0),
    Case("Pow any", FRACTIONS, 0.3),
    Case("PRelu", IMAGE, weights(256, 1, 1)),
    Case("Clip", X, 0.0, 6.0),
    Case("Clip int64", IDS, 0, 511),
    Case("Not", FLAGS),
    *[Case(name, FLAGS, FLAGS) for name in ("And", "Or", "Xor")],
    Case("BitwiseNot", IDS),
    *[Case(f"Bitwise{name}", IDS, IDS) for name in ("And", "Or", "Xor")],
    Case("BitShift", BYTES, np.uint8(4), direction="RIGHT"),
    Case("Where", FLAGS, X, X),
    Case("Where int64", FLAGS, IDS, 0),
    Case("Where bool", FLAGS, FLAGS, FLAGS),
    Case("Cast int64 to float", IDS, to=TensorProto.FLOAT),
    Case("Cast int64 to int32", IDS, to=TensorProto.INT32),
    Case("Cast int64 to bool", IDS, to=TensorProto.BOOL),
    Case("Cast bool to int64", FLAGS, to=TensorProto.INT64),
    Case("Cast float to int64", X, to=TensorProto.INT64),
    Case("Cast float to uint8", between(0, 255, *SHAPE), to=TensorProto.UINT8),
    Case("Cast float to float16", X, to=TensorProto.FLOAT16),
    Case("Cast float to float64", X, to=TensorProto.DOUBLE),
    Case("CastLike", BYTES, 0.0),
    Case("BitCast", X, to=TensorProto.INT32),
    Case("QuantizeLinear", X, 0.02, np.uint8(128)),
    Case("DequantizeLinear", BYTES, 0.02, np.uint8(128)),
    Case("DynamicQuantizeLinear", X, outputs=3),
    Case("DequantizePacked", whole(60, 18 * 24_576, dtype=np.uint8), format="gguf:q4_0",
         shape=[1024, 768]),
    Case("Pack", whole(16, *SHAPE, dtype=np.uint8), bits=4),
    Case("Unpack", BYTES, 1536, bits=4),
    *[Case(f"Reduce{name}", between(0.9, 1.1, *SHAPE), [-1]) for name in _REDUCTIONS.split()],
    Case("ReduceMean middle axis", X, [1]),
    Case("ReduceMax channels", IMAGE, [1]),
    Case("ReduceSum outer axes", X, [0, 2]),
    Case("ReduceSum short rows", normal(200_000, 4), [1]),
    Case("ReduceSum int64", IDS, [-1]),
    Case("ReduceMax int64", IDS, [-1]),
    Case("ReduceMax bool", FLAGS, [-1]),
    Case("ArgMax", X, axis=-1),
    Case("ArgMax channels", normal(1, 21, 256, 256), axis=1),
    Case("ArgMin", X, axis=-1),
    Case("CumSum", X, 2),
    Case("CumSum middle axis", normal(1, 48_000, 9), 1),
    Case("CumSum int64", whole(2, 64, 512), 1),
    Case("CumProd", between(0.9, 1.1, *SHAPE), 2),
    Case("LogCumSumExp", X, axis=2),
    Case("Softmax", normal(12, 256, 256)),
    Case("Softmax channels", normal(1, 21, 256, 256), axis=1),
    Case("Softmax short rows", normal(100_000, 2)),
    Case("LogSoftmax", normal(200, 5000)),
    Case("LogSoftmax channels", normal(1, 21, 256, 256), axis=1),
    Case("Hardmax", X),
    Case("NegativeLogLikelihoodLoss", normal(200, 5000), whole(5000, 200)),
    Case("SoftmaxCrossEntropyLoss", normal(200, 5000), whole(5000, 200)),
    Case("Bernoulli", FRACTIONS),
    Case("Multinomial", normal(8, 32_000)),
    *[Case(f"Random{name}", shape=SHAPE) for name in ("Normal", "Uniform")],
    *[Case(f"Random{name}Like", X) for name in ("Normal", "Uniform")],
    Case("ai.onnx.preview.training.Adagrad", 0.1, 1, X, X, FRACTIONS, outputs=2),
    Case("ai.onnx.preview.training.Adam", 0.1, 1, X, X, X, FRACTIONS, outputs=3),
    Case("ai.onnx.preview.training.Momentum", 0.1, 1, X, X, X, outputs=2, alpha=0.9, beta=1.0,
         mode="standard", norm_coefficient=0.0),
]  # fmt: skip
