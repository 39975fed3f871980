"""Small, valid nodes whose attributes and shapes steer kernels that check no bounds.

Each seed is a model, and a value for each of its inputs.
"""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.differential import normal, positional_model, whole


def _contrib(op_type, *inputs, **options):
    return positional_model(op_type, inputs, domain="com.microsoft", **options)


def _classic(op_type, *inputs, version=3, **options):
    model, feed = positional_model(op_type, inputs, domain="ai.onnx.ml", **options)
    model.opset_import[-1].version = version
    return model, feed


def _codes(*shape):
    return whole(0, 255, *shape, dtype=np.uint8)


def _attention():
    x, kv, past, table = normal(2, 3, 32), normal(2, 3, 16), normal(2, 1, 4, 16), normal(8, 8)
    heads, places = normal(2, 2, 4, 16), whole(0, 7, 2, 3)
    lengths, mask = np.int32([6, 6]), whole(0, 1, 2, 7, dtype=np.int32)
    grouped = (x, kv, kv, past, past, lengths, np.int32(7))
    weights = (normal(32, 96), normal(96))
    return [
        _contrib("GroupQueryAttention", *grouped, outputs=3, num_heads=2, kv_num_heads=1),
        _contrib("GroupQueryAttention", *grouped, table, table, places, normal(1, 2, 3, 7),
                 normal(2), outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1,
                 local_window_size=3, softcap=2.0),
        _contrib("MultiHeadAttention", x, x, x, normal(96), mask, normal(1, 2, 3, 7), heads, heads,
                 outputs=3, num_heads=2, unidirectional=1),
        _contrib("Attention", x, *weights, mask, normal(2, 2, 2, 4, 16), outputs=2, num_heads=2),
        _contrib("Attention", x, *weights, np.int32([3, 2]), num_heads=2,
                 qkv_hidden_sizes=[32] * 3),
        positional_model("Attention", (x, kv, kv, normal(3, 7), past, past), outputs=3, opset=23,
                         q_num_heads=2, kv_num_heads=1, is_causal=1),
        _contrib("RotaryEmbedding", x, places, table, table, num_heads=2, rotary_embedding_dim=16),
        _contrib("SkipLayerNormalization", x, x, normal(32), normal(32)),
    ]  # fmt: skip


def _blocks():
    x, sizes = normal(3, 64), {"K": 64, "N": 5, "block_size": 32}
    return [
        _contrib("MatMulNBits", x, _codes(5, 2, 16), normal(5, 2), _codes(5, 1), None, normal(5),
                 bits=4, accuracy_level=4, **sizes),
        _contrib("MatMulNBits", x, _codes(5, 2, 32), normal(10), bits=8, **sizes),
        _contrib("MatMulBnb4", x, _codes(160), normal(10), quant_type=1, **sizes),
        _contrib("GatherBlockQuantized", _codes(5, 32), whole(0, 4, 3), normal(5, 2), block_size=32,
                 bits=4, gather_axis=0, quantize_axis=1),
    ]  # fmt: skip


def _forest(prefix):
    return {
        "nodes_treeids": [0] * 5,
        "nodes_nodeids": [0, 1, 2, 3, 4],
        "nodes_featureids": [0, 2, 0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_LT", "LEAF", "LEAF", "LEAF"],
        "nodes_values": [0.0, 0.5, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 3, 0, 0, 0],
        "nodes_falsenodeids": [2, 4, 0, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0],
        "base_values": [0.1, 0.2, 0.3],
        f"{prefix}_treeids": [0] * 3,
        f"{prefix}_nodeids": [2, 3, 4],
        f"{prefix}_ids": [0, 1, 2],
        f"{prefix}_weights": [1.0, 2.0, 3.0],
    }


def _classic_models():
    x, numbers = normal(9, 3), normal(6).tolist()
    words = np.array([["a b", "c", "a"], ["c", "a", "b"]], object)
    tensor = numpy_helper.from_array
    return [
        _classic("TreeEnsembleRegressor", x, n_targets=3, **_forest("target")),
        _classic("TreeEnsembleClassifier", x, outputs=2, classlabels_int64s=[0, 1, 2],
                 **_forest("class")),
        _classic("TreeEnsemble", x, version=5, n_targets=2, tree_roots=[0], nodes_featureids=[0, 2],
                 nodes_modes=tensor(np.uint8([0, 6])), nodes_splits=tensor(normal(2)),
                 membership_values=tensor(np.float32([1, 2, np.nan])), nodes_truenodeids=[1, 1],
                 nodes_falsenodeids=[0, 2], nodes_trueleafs=[0, 1], nodes_falseleafs=[1, 1],
                 leaf_targetids=[0, 1, 0], leaf_weights=tensor(normal(3))),
        _classic("LinearClassifier", x, outputs=2, classlabels_ints=[0, 1], coefficients=numbers,
                 intercepts=[0.0, 1.0]),
        _classic("SVMClassifier", x, outputs=2, classlabels_ints=[0, 1], vectors_per_class=[1, 1],
                 kernel_type="RBF", kernel_params=[0.1, 0.0, 3.0], support_vectors=numbers,
                 coefficients=[1.0, -1.0], rho=[0.1], prob_a=[1.0], prob_b=[0.5]),
        _classic("LabelEncoder", whole(0, 3, 5), keys_int64s=[1, 2], values_floats=[1.0, 2.0]),
        _contrib("Tokenizer", words, mark=1, mincharnum=1, pad_value="#", separators=[" "]),
        positional_model("TfIdfVectorizer", [words], mode="TFIDF", min_gram_length=1,
                         max_gram_length=2, max_skip_count=1, ngram_counts=[0, 2],
                         ngram_indexes=[0, 1, 2], pool_strings=[*"acab"], weights=[1.0, 2.0, 3.0]),
    ]  # fmt: skip


def _withdrawn():
    image = normal(1, 2, 4, 4)
    return [
        positional_model("Crop", [image], opset=9, border=[1, 1, 1, 1], scale=[2, 2]),
        positional_model("ImageScaler", [image], opset=9, bias=[1.0, 2.0], scale=0.5),
    ]


_FLOWS = [
    """(float[4, 3] x, float[3, 3] w, int64 n, bool go, float[3] s) => (float z, float rows) {
        z, rows = Loop(n, go, s) <body = b (int64 i, bool c, float[3] a)
            => (bool d, float[3] e, float[3] f) {
            d = Identity(c) row = Gather(x, i) m = MatMul(a, w) e = Add(m, row) f = Tanh(e) }> }""",
    """(float[4, 3] x, float[3, 3] w, float[3] s) => (float z, float rows) {
        z, rows = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [0], scan_output_axes = [1],
            body = b (float[3] a, float[3] row) => (float[3] e, float[3] f) {
            m = MatMul(a, w) e = Add(m, row) f = Tanh(e) }> }""",
    """(float[4, 3] x, float[3, 3] w, float[3] s, float t) => (float z) {
        sum = ReduceSum <keepdims = 0> (x) c = Less(sum, t)
        z = If(c) <then_branch = a () => (float[4, 3] p) { p = MatMul(x, w) },
            else_branch = b () => (float[4, 3] q) { q = Add(x, s) }> }""",
]


def _flows():
    values = {"x": normal(4, 3), "w": normal(3, 3), "s": normal(3), "t": normal()}
    values |= {"n": np.array(4), "go": np.array(True)}
    for text in _FLOWS:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
        for output in model.graph.output:
            output.ClearField("type")
        yield model, {info.name: np.asarray(values[info.name]) for info in model.graph.input}


def operator_seeds():
    return [*_attention(), *_blocks(), *_classic_models(), *_withdrawn(), *_flows()]
