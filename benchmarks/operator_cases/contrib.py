"""ONNX Runtime's own operators."""

from typing import Any

import numpy as np

from benchmarks.operator_cases.case import (
    Case,
    between,
    codes,
    fed,
    fixed,
    flags,
    normal,
    signed_weights,
    weights,
    whole,
)

X, TOKENS, ROW = normal(8, 128, 768), normal(1, 256, 768), weights(768)
CODING = (0.02, np.uint8(128))
CODED, CODED_IMAGE = (codes(8, 128, 768), *CODING), (codes(1, 256, 56, 56), *CODING)
MATRIX, SCALES = signed_weights(768, 768), fixed(between(0.001, 0.002, 768, 24))


def _case(title: str, *inputs: Any, **attributes: Any) -> Case:
    return Case(f"com.microsoft.{title}", *inputs, **attributes)


CASES = [
    *[_case(name, X) for name in ("Gelu", "QuickGelu")],
    *[_case(name, X, ROW) for name in ("BiasGelu", "FastGelu")],
    Case("SimplifiedLayerNormalization", X, ROW),
    _case("SkipLayerNormalization", X, X, ROW, ROW),
    _case("SkipSimplifiedLayerNormalization", X, X, ROW),
    _case("MultiHeadAttention", TOKENS, TOKENS, TOKENS, num_heads=12),
    _case("GroupQueryAttention", normal(1, 1, 768), *[normal(1, 1, 256)] * 2,
          *[normal(1, 4, 1023, 64)] * 2, fed(np.int32([1023])), fed(np.int32(1024)), outputs=3,
          num_heads=12, kv_num_heads=4),
    _case("RotaryEmbedding", TOKENS, whole(512, 1, 256), weights(512, 32), weights(512, 32)),
    _case("MatMulNBits", normal(1, 16, 768), fixed(codes(768, 24, 16)), SCALES, K=768, N=768,
          bits=4, block_size=32),
    _case("GatherBlockQuantized", fixed(codes(768, 384)), whole(768, 256), SCALES, block_size=32),
    _case("QuantizeLinear", X, *CODING),
    _case("DequantizeLinear", *CODED),
    _case("QGemm", codes(256, 768), *CODING, MATRIX, 0.002, np.int8(0)),
    *[_case(f"QLinear{name}", *CODED, *CODED, *CODING) for name in ("Add", "Mul")],
    *[_case(f"QLinear{name}", *CODED, *CODING) for name in ("LeakyRelu", "Sigmoid")],
    _case("QLinearSoftmax", codes(8192, 96), *CODING, 1 / 256, np.uint8(0), axis=-1, opset=13),
    _case("QLinearWhere", flags(8, 128, 768), *CODED, *CODED, *CODING),
    _case("QLinearConcat", 0.03, np.uint8(120), *CODED, *CODED, axis=1),
    _case("QLinearAveragePool", *CODED_IMAGE, *CODING, kernel_shape=[2, 2], strides=[2, 2]),
    _case("QLinearGlobalAveragePool", *CODED_IMAGE, *CODING, channels_last=0),
]  # fmt: skip
