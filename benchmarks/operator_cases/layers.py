"""Products, convolutions, pools, norms, sampling, attention and signals."""

import numpy as np

from benchmarks.operator_cases.case import (
    Case,
    Data,
    between,
    codes,
    fed,
    fixed,
    normal,
    signed_weights,
    weights,
    whole,
)

TOKENS, HEADS = normal(1, 256, 768), normal(1, 12, 256, 64)
IMAGE, SIGNAL, VOLUME = normal(1, 64, 56, 56), normal(1, 128, 4000), normal(1, 32, 16, 28, 28)
FEATURES, PHOTO, GRID = normal(1, 256, 50, 50), normal(1, 3, 480, 640), (1, 112, 112, 2)
BY_CHANNEL, STEPS = fixed(between(0.5, 1.5, 64)), normal(100, 1, 256)
ONE, HALVING = [1] * 4, {"kernel_shape": [2, 2], "strides": [2, 2]}
CODED, SIGNED = (0.02, np.uint8(128)), (0.002, np.int8(0))
CORNERS = Data(lambda rng: np.sort(49 * rng.random((100, 2, 2), np.float32), 1).reshape(100, 4))
PEAKS = Data(lambda _: np.arange(0, 4 * 64 * 56 * 56, 4).reshape(1, 64, 56, 56))


def _recurrent(name: str, gates: int, *later: Data | None, **attributes: object) -> Case:
    parameters = weights(1, gates * 256, 256), weights(1, gates * 256, 256), weights(1, gates * 512)
    return Case(name, STEPS, *parameters, *later, hidden_size=256, **attributes)


CASES = [
    Case("MatMul", TOKENS, weights(768, 768)),
    Case("MatMul of two inputs", HEADS, normal(1, 12, 64, 256)),
    Case("MatMul int32", *[whole(9, 256, 256, dtype=np.int32)] * 2),
    Case("MatMul float64", *[normal(256, 256, dtype=np.float64)] * 2),
    Case("Gemm", normal(64, 1024), weights(1000, 1024), weights(1000), transB=1),
    Case("GroupedMatMul", normal(64, 256), weights(8, 256, 256), whole(8, 64, 2)),
    Case("Einsum", HEADS, HEADS, equation="bhqd,bhkd->bhqk"),
    Case("Einsum outer", normal(2048), normal(256), equation="i,j->ij"),
    Case("MatMulInteger", codes(256, 768), signed_weights(768, 768), CODED[1]),
    Case("QLinearMatMul", codes(256, 768), *CODED, signed_weights(768, 768), *SIGNED, 0.1,
         CODED[1]),
    Case("Det", normal(10_000, 3, 3)),
    Case("Conv 3x3", IMAGE, weights(64, 64, 3, 3), weights(64), pads=ONE),
    Case("Conv 1x1", IMAGE, weights(256, 64, 1, 1)),
    Case("Conv stem", normal(1, 3, 224, 224), weights(64, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
    Case("Conv dilated", IMAGE, weights(64, 64, 3, 3), pads=[6] * 4, dilations=[6, 6]),
    Case("Conv grouped", FEATURES, weights(256, 8, 3, 3), pads=ONE, group=32),
    Case("Conv depthwise", FEATURES, weights(256, 1, 3, 3), pads=ONE, group=256),
    Case("Conv depthwise, doubling", IMAGE, weights(128, 1, 3, 3), pads=ONE, group=64),
    Case("Conv 1-D", SIGNAL, weights(128, 128, 7), pads=[9, 9], dilations=[3]),
    Case("Conv 1-D depthwise", SIGNAL, weights(128, 1, 31), pads=[15, 15], group=128),
    Case("Conv 1-D to one channel", normal(1, 32, 48_000), weights(1, 32, 7), pads=[3, 3]),
    Case("Conv 3-D", VOLUME, weights(32, 32, 3, 3, 3), pads=[1] * 6),
    Case("Conv 3-D depthwise", VOLUME, weights(32, 1, 3, 3, 3), pads=[1] * 6, group=32),
    Case("ConvTranspose", IMAGE, weights(64, 64, 4, 4), weights(64), strides=[2, 2], pads=ONE),
    Case("ConvTranspose 1-D", normal(1, 256, 500), weights(256, 128, 16), strides=[8], pads=[4, 4]),
    Case("ConvTranspose depthwise", IMAGE, weights(64, 1, 4, 4), strides=[2, 2], group=64),
    Case("ConvTranspose 3-D", VOLUME, weights(32, 16, 2, 2, 2), strides=[2] * 3),
    Case("ConvTranspose fed weights", IMAGE, normal(64, 64, 3, 3), strides=[2, 2]),
    Case("ConvInteger", codes(1, 64, 56, 56), signed_weights(64, 64, 3, 3), CODED[1], pads=ONE),
    Case("QLinearConv", codes(1, 64, 56, 56), *CODED, signed_weights(64, 64, 3, 3), *SIGNED, 0.1,
         CODED[1], pads=ONE),
    Case("DeformConv", IMAGE, weights(64, 64, 3, 3), normal(1, 18, 56, 56), pads=ONE),
    Case("CausalConvWithState", SIGNAL, weights(128, 1, 4), outputs=2),
    Case("MaxPool", normal(1, 64, 112, 112), kernel_shape=[3, 3], strides=[2, 2], pads=ONE),
    Case("MaxPool with indices", IMAGE, outputs=2, **HALVING),
    Case("MaxPool 3-D", VOLUME, kernel_shape=[2] * 3, strides=[2] * 3),
    Case("AveragePool", FEATURES, kernel_shape=[3, 3], pads=ONE),
    Case("AveragePool 1-D", SIGNAL, kernel_shape=[2], strides=[2]),
    Case("AveragePool 3-D", VOLUME, kernel_shape=[2] * 3, strides=[2] * 3),
    Case("LpPool", FEATURES, **HALVING),
    Case("MaxUnpool", IMAGE, PEAKS, **HALVING),
    *[Case(f"Global{kind}Pool", FEATURES) for kind in ("Average", "Max", "Lp")],
    Case("BatchNormalization", normal(1, 64, 112, 112), *[BY_CHANNEL] * 4),
    Case("InstanceNormalization", normal(1, 64, 112, 112), BY_CHANNEL, BY_CHANNEL),
    Case("GroupNormalization", normal(1, 64, 112, 112), BY_CHANNEL, BY_CHANNEL, num_groups=32),
    Case("LayerNormalization", normal(8, 128, 768), weights(768), weights(768)),
    Case("RMSNormalization", normal(8, 128, 768), weights(768)),
    Case("LpNormalization", normal(1024, 768)),
    Case("MeanVarianceNormalization", FEATURES),
    Case("LRN", IMAGE, size=5),
    *[Case(f"Resize {m}", IMAGE, None, [1.0, 1, 2, 2], mode=m) for m in ("nearest", "linear")],
    Case("Resize cubic", IMAGE, None, [1.0, 1, 2, 2], mode="cubic"),
    Case("Resize nearest, uneven", IMAGE, None, None, [1, 64, 75, 75]),
    Case("Resize photo", PHOTO, None, None, [1, 3, 224, 224], mode="linear"),
    Case("Resize antialiased", PHOTO, None, None, [1, 3, 224, 224], mode="cubic", antialias=1),
    Case("Resize bytes", codes(1, 3, 480, 640), None, None, [1, 3, 224, 224], mode="linear"),
    Case("Resize mask", normal(1, 1, 256, 256), None, None, [1, 1, 1024, 1024], mode="linear"),
    Case("Resize 1-D", normal(1, 9, 400), None, [1.0, 1, 300], mode="linear"),
    Case("Resize 3-D", VOLUME, None, [1.0, 1, 2, 2, 2], mode="linear"),
    Case("Upsample", IMAGE, [1.0, 1, 2, 2], version=9),
    Case("GridSample", IMAGE, between(-1.1, 1.1, *GRID)),
    Case("GridSample photo", PHOTO, between(-1, 1, 1, 480, 640, 2), padding_mode="border"),
    Case("GridSample nearest", IMAGE, between(-1.1, 1.1, *GRID), mode="nearest"),
    Case("AffineGrid", normal(8, 2, 3), [8, 3, 224, 224]),
    Case("RoiAlign", FEATURES, CORNERS, whole(1, 100), output_height=7, output_width=7,
         sampling_ratio=2),
    Case("MaxRoiPool", FEATURES, Data(lambda rng: np.pad(CORNERS.make(rng), ((0, 0), (1, 0)))),
         pooled_shape=[7, 7]),
    _recurrent("LSTM", 4),
    _recurrent("LSTM with lengths", 4, fed(np.int32([90]))),
    _recurrent("GRU", 3, linear_before_reset=1),
    _recurrent("GRU reset first", 3),
    _recurrent("RNN", 1),
    Case("Attention", HEADS, HEADS, HEADS, is_causal=1),
    Case("ai.onnx.preview.FlexAttention", HEADS, HEADS, HEADS),
    Case("LinearAttention", *[normal(1, 64, 256)] * 3, outputs=2, q_num_heads=4, kv_num_heads=4,
         update_rule="linear"),
    Case("RotaryEmbedding", HEADS, weights(512, 32), weights(512, 32), whole(512, 1, 256)),
    Case("STFT", normal(1, 160_000, 1), 160, weights(400)),
    Case("STFT short frames", normal(1, 72_000, 1), 5, weights(20)),
    Case("DFT", normal(500, 512, 1), onesided=1),
    Case("MelWeightMatrix", fed(80), 400, 16_000, 0.0, 8000.0),
    *[Case(f"{name}Window", fed(400)) for name in ("Blackman", "Hamming", "Hann")],
]  # fmt: skip
