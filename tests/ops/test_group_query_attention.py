from functools import partial

import attrs
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.ops.group_query_attention import GroupQueryAttention, Inputs
from calrt_async.ops.multi_head_attention import MultiHeadAttention
from calrt_async.ops.rotary import ContribRotaryEmbedding
from tests.support.attention_nodes import assert_all_paths_give, contrib_model, converted
from tests.support.differential import assert_same, normal, whole
from tests.support.engine import run_native, run_traced
from tests.support.models import parse_model, run_compiled, run_onnxruntime

HEADS, GROUPS, DEPTH = 4, 2, 32
build = partial(contrib_model, "GroupQueryAttention", num_heads=HEADS, kv_num_heads=GROUPS)


def step(tokens, past, lengths, total=None, *, packed=False, **others):
    rows = len(lengths)
    q = normal(rows, tokens, HEADS * DEPTH)
    k, v = (normal(rows, tokens, GROUPS * DEPTH, seed=seed) for seed in (1, 2))
    new = (np.concatenate((q, k, v), 2), None, None) if packed else (q, k, v)
    pasts = [None if past is None else normal(rows, GROUPS, past, DEPTH, seed=s) for s in (3, 4)]
    total = np.asarray(max(lengths) if total is None else total, np.int32)
    return Inputs(*new, *pasts, np.int32(lengths) - 1, total)._replace(**others)


def tables(pairs):
    angles = 3 * normal(40, pairs)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def specified(x, outputs):
    """Without what padding and unused room hold."""
    lengths, kept = x.last_keys.ravel() + 1, []
    counts = lengths if x.query_counts is None else x.query_counts
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        kept += [outputs[0][row, :count], *[y[row, :, :length] for y in outputs[1:3]]]
        kept += [y[row, :, :count] for y in outputs[3:]]
    return [*kept, *[np.int64(y.shape) for y in outputs]]


def assert_agrees(x, *, kernels=True, **attributes):
    expected = run_onnxruntime(*build(x, **attributes))
    trim = partial(specified, x)
    assert_all_paths_give(expected, partial(build, **attributes), x, kernels=kernels, trim=trim)


STEPS = {
    "first prompt": (5, 0, [5, 5]),
    "no past": (5, None, [5]),
    "right padding": (5, 0, [2, 5, 1]),
    "later prompt": (3, 6, [9]),
    "tokens": (1, 8, [9, 3]),
    "longer buffer": (1, 12, [7, 4]),
    "prompt into a buffer": (4, 12, [4, 3]),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_kinds_of_step(name, packed):
    assert_agrees(step(*STEPS[name], packed=packed, **tables(16)), do_rotary=1)


@pytest.mark.parametrize("name", ["right padding", "later prompt", "longer buffer"])
@pytest.mark.parametrize(
    ("others", "attributes"),
    [
        (tables(8), {"do_rotary": 1, "rotary_interleaved": 1}),
        (tables(8), {"do_rotary": 1, "scale": 0.3}),
        (tables(8), {"softcap": 0.7}),
        ({}, {"local_window_size": 3}),
        ({}, {"causal": 0}),
        ({}, {"smooth_softmax": 1}),
        ({"sinks": normal(HEADS)}, {"smooth_softmax": 1}),
    ],
)
def test_options(name, others, attributes):
    assert_agrees(step(*STEPS[name], **others), **attributes)


@pytest.mark.parametrize("name", ["right padding", "later prompt", "longer buffer"])
def test_positions_and_bias(name):
    tokens, _, lengths = STEPS[name]
    positions, bias = whole(0, 30, len(lengths), tokens), normal(1, HEADS, tokens, max(lengths))
    x = step(*STEPS[name], positions=positions, bias=bias, **tables(16))
    assert_agrees(x, do_rotary=1, softcap=2.0)


@pytest.mark.parametrize("stage", [1, 2])
def test_scores_as_an_output(stage):
    x = step(3, 6, [9], bias=normal(1, 1, 3, 9))
    assert_agrees(x, kernels=False, outputs=4, qk_output=stage, softcap=2.0, local_window_size=4)


def test_layer_that_shares_the_cache_of_another():
    nothing = normal(1, 0, GROUPS * DEPTH)
    assert_agrees(step(2, 6, [6], key=nothing, value=nothing, **tables(16)), do_rotary=1)


def test_padded_chunks():
    x = step(4, 12, [7, 2, 5], 12, query_counts=np.int32([4, 1, 0]), **tables(16))
    assert_agrees(x, kernels=False, do_rotary=1, local_window_size=3)


@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize(
    ("tokens", "lengths"), [(3, [3, 3]), (9, [9]), (1, [8, 21, 3]), (1, [12, 5]), (6, [30])]
)
def test_sliding_cache(tokens, lengths, capacity):
    x = step(tokens, capacity, lengths, **tables(16))
    make = partial(build, do_rotary=1, local_window_size=4, sliding_window_cache=1)
    held = np.int32(lengths)
    while (held > capacity).any():
        held[held > capacity] -= capacity - 3
    trim = partial(specified, x._replace(last_keys=held - 1, query_counts=lengths))
    assert_all_paths_give(run_onnxruntime(*make(x)), make, x, trim=trim)


@pytest.mark.parametrize("attributes", [{}, {"local_window_size": 4, "sliding_window_cache": 1}])
def test_empty_past_has_any_depth(attributes):
    make, blank = partial(build, **attributes), normal(1, GROUPS, 0, 0)
    expected = run_onnxruntime(*make(step(6, 4 if attributes else 0, [6])))
    assert_all_paths_give(expected, make, step(6, 0, [6], past_key=blank, past_value=blank))


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_cache(bits, kind):
    shape = (1,) if kind == "PER_TENSOR" else (1, GROUPS, 1, DEPTH)
    scales = [(2 + np.abs(normal(*shape, seed=seed))) / 2 ** (bits - 1) for seed in (1, 2)]
    codes = [whole(0, 255, 1, GROUPS, 6, DEPTH * bits // 8, dtype=np.uint8, seed=s) for s in (1, 2)]
    key, value = (x.view(np.int8) if bits == 8 else x for x in codes)
    x = step(3, 6, [9], past_key=key, past_value=value, key_scale=scales[0], value_scale=scales[1])
    model, feed = build(x, kv_cache_bit_width=bits, k_quant_type=kind, v_quant_type=kind)
    assert_same(run_compiled(model, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("packed", [False, True])
def test_norms_of_heads(packed):
    """ONNX Runtime's CPU provider lacks them, so it is given heads that are normalised already."""
    weights, plain = (normal(DEPTH), normal(DEPTH, seed=1)), step(3, 6, [9], **tables(16))

    def normalised(x, weight, epsilon):
        heads = x.reshape(1, 3, -1, DEPTH)
        return (heads / np.sqrt((heads**2).mean(3, keepdims=True) + epsilon) * weight).reshape(
            x.shape
        )

    q, k = normalised(plain.query, weights[0], 0.5), normalised(plain.key, weights[1], 0.1)
    expected = run_onnxruntime(*build(plain._replace(query=q, key=k), do_rotary=1))
    x = step(3, 6, [9], packed=packed, query_norm=weights[0], key_norm=weights[1], **tables(16))
    make = partial(build, do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.1)
    assert_all_paths_give(expected, make, x)


def test_halves_keep_their_cache_and_run_on_kernels():
    x = converted(step(3, 6, [9], packed=True, sinks=normal(HEADS), **tables(16)), np.float16)
    model, feed = build(x, do_rotary=1)
    outputs, kinds = run_traced(model, feed)
    assert {"attention", "rotary"} <= set(kinds)
    assert_same(outputs, run_onnxruntime(model, feed), 3e-3)


def test_against_the_formula():
    x = step(1, 4, [5])
    keys = np.concatenate((x.past_key[0], x.key.reshape(GROUPS, 1, DEPTH)), 1)
    values = np.concatenate((x.past_value[0], x.value.reshape(GROUPS, 1, DEPTH)), 1)
    heads = []
    for head, q in enumerate(x.query.reshape(HEADS, DEPTH).astype(float)):
        powers = np.exp(keys[head // 2] @ q / DEPTH**0.5)
        heads.append(powers @ values[head // 2] / powers.sum())
    assert_all_paths_give([np.reshape(heads, (1, 1, -1)), keys[None], values[None]], build, x)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_lengths_that_an_export_takes_from_its_mask(keepdims):
    model = parse_model(
        f"""g (float[N,S,256] x, float[N,2,P,32] past, int64[N,T] mask) => (float[N,S,128] y) {{
            sums = ReduceSum<keepdims = {keepdims}>(mask, one)
            less = Sub(sums, one)
            last = Cast<to = 6>(less)
            width = Shape<start = 1>(mask)
            total = Cast<to = 6>(width)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                x, , , past, past, last, total)
        }}""",
        one=np.int64([1]),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    mask = np.int64([[1, 1, 1, 1], [0, 1, 1, 0]])
    feed = {"x": normal(2, 1, 256), "past": normal(2, 2, 3, 32), "mask": mask}
    assert_same([run_native(model, feed)], run_onnxruntime(model, feed))
    with pytest.raises(InputError, match="out of range"):
        run_compiled(model, feed | {"mask": mask * [[1], [0]]})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "x",
    [
        step(1, 4, [0], 5),
        step(1, 4, [-7], 5),
        step(1, 4, [6], 5),
        step(1, 2, [5], 5),
        step(1, 4, [5], last_keys=np.int32([2**31 - 1])),
        step(1, 44, [45]),
        step(1, 4, [5], positions=np.int64([[40]])),
        step(1, 4, [5], positions=np.int64([[-1]])),
    ],
)
def test_bad_values(x, dtype):
    model, feed = build(converted(x._replace(**tables(16)), dtype), do_rotary=1)
    with pytest.raises(InputError, match=r"seqlens_k|out of range"):
        run_compiled(model, feed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("others", "attributes", "message"),
    [
        ({}, {"do_rotary": 1}, "cos_cache"),
        ({}, {"kv_num_heads": 3}, "groups"),
        ({}, {"from_a_later_release": 1}, "unknown attribute"),
        ({}, {"causal": 0, "local_window_size": 2}, "local_window_size"),
        ({}, {"outputs": 4}, "qk_output"),
        ({}, {"k_quant_type": "PER_TENSOR"}, "v_quant_type"),
        ({}, {"num_heads": 2**50, "smooth_softmax": 1}, "does not divide"),
        ({"key": normal(1, 2, 64), "value": normal(1, 2, 64)}, {}, "2 new keys"),
        ({"value": normal(1, 0, 64)}, {}, "the value"),
        ({"past_value": None}, {}, "past_value"),
        ({"past_key": normal(1, GROUPS, 4, 8)}, {}, "past"),
        ({"total": np.int32(0)}, {}, "total length"),
        ({"last_keys": np.int32([4, 4])}, {}, "lengths"),
        ({"bias": normal(1, 1, 1, 4)}, {}, "attention_bias"),
        (tables(17), {"do_rotary": 1}, "17 angles"),
    ],
)
def test_malformed_nodes(others, attributes, message, dtype):
    x = converted(step(1, 4, [5])._replace(**others), dtype)
    with pytest.raises((ModelError, InputError), match=message):
        run_compiled(*build(x, **attributes))


def test_input_from_a_later_release():
    with pytest.raises(UnsupportedError, match="beyond the first 17"):
        run_compiled(*build((*step(1, 4, [5]), np.int32(1))))


@pytest.mark.parametrize("cls", [GroupQueryAttention, MultiHeadAttention, ContribRotaryEmbedding])
def test_every_attribute_of_onnxruntime_is_known(cls):
    (schema,) = (
        x for x in get_all_operator_schema() if (x.domain, x.name) == (cls.domain, cls.op_type)
    )
    assert set(attrs.fields_dict(cls)) - {"output_count"} == set(schema.attributes)
