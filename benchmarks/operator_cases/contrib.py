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
IDS, TABLE = whole(512, 8, 128, dtype=np.int32), weights(512, 768)


def _case(title: str, *inputs: Any, **attributes: Any) -> Case:
    return Case(f"com.microsoft.{title}", *inputs, **attributes)


CASES = [
    *[_case(name, X) for name in ("Gelu", "QuickGelu")],
    *[_case(name, X, ROW) for name in ("BiasGelu", "FastGelu")],
    Case("SimplifiedLayerNormalization", X, ROW),
    _case("SkipLayerNormalization", X, X, ROW, ROW),
    _case("SkipSimplifiedLayerNormalization", X, X, ROW),
    _case("EmbedLayerNormalization", IDS, IDS, TABLE, TABLE, TABLE, ROW, ROW, outputs=2),
    _case("QEmbedLayerNormalization", IDS, IDS, *[fixed(codes(512, 768))] * 3,
          *[fixed(codes(768))] * 2, None, *CODING[:1] * 5, *CODING[1:] * 5, outputs=2),
    _case("FusedMatMul", normal(12, 256, 64), normal(12, 256, 64), alpha=0.125, transB=1),
    _case("FusedGemm", normal(256, 768), weights(768, 768), ROW, activation="Relu"),
    _case("FusedConv", normal(1, 64, 56, 56), weights(64, 64, 3, 3), activation="Relu"),
    _case("Attention", TOKENS, weights(768, 2304), weights(2304), num_heads=12),
    _case("QAttention", codes(1, 256, 768), signed_weights(768, 2304), weights(2304), 0.01, 0.001,
          None, np.uint8(128), num_heads=12),
    _case("MultiHeadAttention", TOKENS, TOKENS, TOKENS, num_heads=12),
    _case("GroupQueryAttention", normal(1, 1, 768), *[normal(1, 1, 256)] * 2,
          *[normal(1, 4, 1023, 64)] * 2, fed(np.int32([1023])), fed(np.int32(1024)), outputs=3,
          num_heads=12, kv_num_heads=4),
    _case("CausalConvWithState", normal(1, 768, 256), weights(768, 1, 4), ROW, normal(1, 768, 3),
          outputs=2, activation="silu"),
    _case("RotaryEmbedding", TOKENS, whole(512, 1, 256), weights(512, 32), weights(512, 32)),
    _case("MatMulNBits", normal(1, 16, 768), fixed(codes(768, 24, 16)), SCALES, K=768, N=768,
          bits=4, block_size=32),
    _case("MatMulBnb4", normal(1, 16, 768), fixed(codes(768 * 384)),
          fixed(between(0.01, 0.02, 768 * 12)), K=768, N=768, block_size=64, quant_type=1),
    _case("GatherBlockQuantized", fixed(codes(768, 384)), whole(768, 256), SCALES, block_size=32),
    _case("QuantizeLinear", X, *CODING),
    _case("DequantizeLinear", *CODED),
    _case("DynamicQuantizeMatMul", TOKENS, MATRIX, 0.002),
    _case("MatMulIntegerToFloat", codes(256, 768), MATRIX, 0.02, 0.002, np.uint8(128)),
    _case("DynamicQuantizeLSTM", normal(64, 1, 256), *[signed_weights(1, 256, 1024)] * 2,
          *[None] * 5, *[[5e-4], np.int8([0])] * 2, hidden_size=256),
    _case("QGemm", codes(256, 768), *CODING, MATRIX, 0.002, np.int8(0)),
    *[_case(f"QLinear{name}", *CODED, *CODED, *CODING) for name in ("Add", "Mul")],
    *[_case(f"QLinear{name}", *CODED, *CODING) for name in ("LeakyRelu", "Sigmoid")],
    _case("QLinearSoftmax", codes(8192, 96), *CODING, 1 / 256, np.uint8(0), axis=-1, opset=13),
    _case("QLinearWhere", flags(8, 128, 768), *CODED, *CODED, *CODING),
    _case("QLinearConcat", 0.03, np.uint8(120), *CODED, *CODED, axis=1),
    _case("QLinearAveragePool", *CODED_IMAGE, *CODING, kernel_shape=[2, 2], strides=[2, 2]),
    _case("QLinearGlobalAveragePool", *CODED_IMAGE, *CODING, channels_last=0),
    _case("QLinearConv", codes(1, 56, 56, 64), *CODING, signed_weights(64, 64, 3, 3), 0.002,
          np.int8(0), 0.1, np.uint8(128), channels_last=1),
    _case("NhwcMaxPool", codes(1, 112, 112, 64), kernel_shape=[3, 3], strides=[2, 2]),
    _case("MatMulInteger16", *[whole(999, 256, 256, dtype=np.int16)] * 2),
    _case("TransposeMatMul", TOKENS, weights(768, 768), transB=1),
    _case("CDist", normal(256, 64), weights(2048, 64), metric="euclidean"),
    _case("ExpandDims", X, np.int32(1)),
    _case("GatherND", X, whole(8, 1024, 2)),
    _case("GridSample", normal(1, 32, 64, 64), between(-1, 1, 1, 64, 64, 2)),
    _case("Pad", X, [0, 1, 1, 0, 1, 1]),
    _case("Range", fed(0), fed(4096)),
    _case("Trilu", X),
    _case("Unique", whole(1000, 4096, dtype=np.float32), outputs=3),
    _case("LinearAttention", *[normal(1, 64, 256)] * 3, outputs=2, q_num_heads=4, kv_num_heads=4,
          update_rule="linear"),
    _case("LinearAttentionGate", X, ROW, ROW, X, outputs=2),
    _case("GatedAdd", X, X, normal(8, 128, 1)),
    _case("GatedRMSNorm", X, weights(128), X),
    _case("ScaledSiLU", X, alpha=0.5),
    # ONNX withdrew these.
    *[Case(name, X, alpha=1.5, beta=0.5, version=8)
      for name in ("Affine", "ParametricSoftplus", "ScaledTanh")],
    *[Case(name, X, version=8) for name in ("MemcpyFromHost", "MemcpyToHost")],
    Case("Scale", X, scale=2.0, version=8),
    Case("Crop", normal(1, 64, 112, 112), border=[8] * 4, version=8),
    Case("DynamicSlice", X, [0], [384], [2], version=8),
    Case("ImageScaler", normal(1, 3, 416, 416), scale=0.5, bias=[1.0, 2.0, 3.0], version=8),
]  # fmt: skip
