"""Operators that rearrange, pick or make elements, and control flow."""

import io

import numpy as np
from onnx import numpy_helper
from onnx.parser import parse_graph

from benchmarks.operator_cases.case import Case, Data, between, fed, fixed, flags, normal, whole

X, IMAGE, SIGNAL = normal(8, 128, 768), normal(1, 64, 112, 112), normal(1, 128, 8000)
BORDER = [0, 0, 3, 3, 0, 0, 3, 3]
NODES, EDGES = normal(10_000, 64), normal(30_000, 64)
SEQUENCE = Data(lambda rng: list(rng.standard_normal((16, 64, 768), np.float32)))
DISTINCT_ROWS = Data(lambda rng: rng.permutation(10_000)[:4000, None])
DISTINCT_CELLS = Data(lambda rng: np.argwhere(rng.random((512, 512)) < 0.25))
DISTINCT_COLUMNS = Data(lambda rng: rng.random((512, 1000)).argsort()[:, :200].copy())
TARGETS = Data(lambda rng: rng.integers(0, 10_000, (30_000, 1)).repeat(64, 1))
BOXES = Data(lambda rng: rng.random((1, 8400, 4), np.float32) * np.float32([640, 640, 99, 99]))

_BRANCH = "branch () => (float[8, 128, 768] y) {{ y = {}(x1) }}"
_TRIP = """trip (int64 i, bool go, float[64, 256] h) => (bool on, float[64, 256] next) {
    on = Identity(go)
    next = Tanh(h)
}"""
_SCANNED = """step (float[64, 256] h, float[64, 256] x) => (float[64, 256] next) {
    next = Add(h, x)
}"""


def _photo(rng: np.random.Generator) -> np.ndarray:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (480, 640, 3), np.uint8)).save(file, "jpeg")
    return np.frombuffer(file.getvalue(), np.uint8)


CASES = [
    *[Case(name, X) for name in ("Identity", "Dropout", "Flatten", "Shape", "Size")],
    Case("Reshape", X, [8, 128, 12, 64]),
    Case("Squeeze", IMAGE, [0]),
    Case("Unsqueeze", X, [0]),
    Case("Transpose heads", normal(8, 128, 12, 64), perm=[0, 2, 1, 3]),
    Case("Transpose to channels last", IMAGE, perm=[0, 2, 3, 1]),
    Case("Transpose to planes", normal(1, 512, 512, 3), perm=[0, 3, 1, 2]),
    Case("Transpose bytes", whole(256, 1, 640, 640, 3, dtype=np.uint8), perm=[0, 3, 1, 2]),
    Case("Concat", IMAGE, IMAGE, axis=1),
    Case("Concat short rows", *[normal(100_000, 1)] * 4, axis=1),
    Case("Split", X, outputs=3, axis=2, num_outputs=3),
    Case("Slice", X, [0], [384], [2]),
    Case("Slice every other", IMAGE, [0, 0], [112, 112], [2, 3], [2, 2]),
    Case("Slice reversed", X, [-1], [-769], [2], [-1]),
    Case("Expand", normal(8, 1, 768), [8, 128, 768]),
    Case("Tile", normal(1, 128, 96), [8, 1, 8]),
    Case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    Case("SpaceToDepth", IMAGE, blocksize=2),
    *[Case(f"Pad {m}", IMAGE, BORDER, mode=m) for m in ("constant", "reflect", "edge", "wrap")],
    Case("Pad cropping", SIGNAL, [0, 0, 4, 0, 0, -4]),
    Case("CenterCropPad", IMAGE, [96, 128], axes=[2, 3]),
    Case("Col2Im", normal(1, 64 * 9, 56 * 56), [56, 56], [3, 3], pads=[1] * 4),
    Case("ReverseSequence", normal(128, 8, 768), whole(129, 8, start=1)),
    Case("Trilu", normal(4, 512, 512), upper=0),
    Case("EyeLike", normal(768, 768)),
    Case("OneHot", whole(1000, 1024), 1000, [0.0, 1.0]),
    Case("Constant", value=Data(lambda rng: numpy_helper.from_array(X.make(rng)))),
    Case("ConstantOfShape", fed([8, 128, 768])),
    Case("Range", 0, fed(4096), 1),
    Case("Gather embeddings", fixed(normal(8000, 384)), whole(8000, 8, 256)),
    Case("Gather narrow embeddings", fixed(normal(100_000, 16)), whole(100_000, 1024, 26)),
    Case("Gather last axis", normal(1024, 729), whole(729, 351), axis=1),
    Case("Gather elements", normal(100_000), whole(100_000, 200_000)),
    Case("GatherElements", normal(12, 256, 512), whole(512, 12, 256, 256), axis=2),
    Case("GatherElements rows", NODES, TARGETS),
    Case("GatherND rows", NODES, whole(10_000, 30_000, 1)),
    Case("GatherND elements", normal(512, 512), whole(512, 100_000, 2)),
    Case("GatherND batched", X, whole(128, 8, 64, 1), batch_dims=1),
    Case("ScatterElements", normal(512, 1000), DISTINCT_COLUMNS, normal(512, 200), axis=1),
    Case("ScatterElements add", NODES, TARGETS, EDGES, reduction="add"),
    Case("ScatterElements max", NODES, TARGETS, EDGES, reduction="max"),
    Case("Scatter", normal(512, 1000), DISTINCT_COLUMNS, normal(512, 200), axis=1, version=9),
    Case("ScatterND rows", NODES, DISTINCT_ROWS, normal(4000, 64)),
    Case("ScatterND elements", normal(512, 512), Data(lambda r: DISTINCT_CELLS.make(r)[:60_000]),
         normal(60_000)),
    Case("ScatterND add", NODES, DISTINCT_ROWS, normal(4000, 64), reduction="add"),
    Case("TensorScatter", normal(2, 8, 1024, 64), normal(2, 8, 1, 64), whole(1024, 2)),
    Case("TopK", normal(8, 32_000), [50], outputs=2),
    Case("NonMaxSuppression", BOXES, between(0, 0.3, 1, 10, 8400), [100], [0.5], [0.25],
         center_point_box=1),
    Case("NonZero", flags(512, 512)),
    Case("Compress", NODES, flags(10_000), axis=0),
    Case("Unique", whole(5000, 50_000), outputs=4),
    Case("ImageDecoder", Data(_photo)),
    Case("If", fed(True), X, captured=1, then_branch=parse_graph(_BRANCH.format("Relu")),
         else_branch=parse_graph(_BRANCH.format("Neg"))),
    Case("Loop", 100, True, normal(64, 256), body=parse_graph(_TRIP)),
    Case("Scan", normal(64, 256), normal(100, 64, 256), body=parse_graph(_SCANNED),
         num_scan_inputs=1),
    Case("SequenceMap", SEQUENCE,
         body=parse_graph("each (float[64, 768] x) => (float[64, 768] y) { y = Relu(x) }")),
    Case("SequenceConstruct", X, X),
    Case("SequenceEmpty"),
    Case("SequenceAt", SEQUENCE, 3),
    Case("SequenceInsert", SEQUENCE, normal(64, 768)),
    *[Case(name, SEQUENCE) for name in ("SequenceErase", "SequenceLength")],
    Case("ConcatFromSequence", SEQUENCE, axis=0),
    Case("SplitToSequence", X),
    *[Case(name, X) for name in ("Optional", "OptionalGetElement", "OptionalHasElement")],
]  # fmt: skip
