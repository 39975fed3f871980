"""Attention as exporters spell it: found, read in place, and moved onto a session's pages."""

import attrs
import numpy as np
import pytest

from calrt_async.compiler.attention_ops import Append, Attend
from calrt_async.compiler.cached_layers import find_cached_layers
from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.passes import optimise
from calrt_async.core.dtypes import INT64
from calrt_async.core.tensors import TensorInfo
from calrt_async.engine.program import Program
from calrt_async.errors import InputError
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.kernels.pages import MaskRecord, Part, RowRecord
from calrt_async.ops.layout import Concat
from calrt_async.ops.registry import OperatorRegistry
from tests.support.attention import LOWEST, Pages
from tests.support.closeness import KERNEL, Tolerance, assert_close
from tests.support.engine import assert_plan_is_as_if_walked, compile_model, random, run_guarded
from tests.support.models import parse_model, run_onnxruntime

F = np.float32
PAIRS = {"past_k": "k", "past_v": "v"}

REPEAT = """
    X_size = Shape(X)  X_rows = Slice(X_size, i0, i1)  X_keys = Slice(X_size, i2, i3)
    X_five = Concat <axis = 0> (X_rows, i2, i3, X_keys, i8)
    X_four = Concat <axis = 0> (X_rows, i6, X_keys, i8)
    X_apart = Unsqueeze(X, i2)  X_wide = Expand(X_apart, X_five)  X_all = Reshape(X_wide, X_four)"""
STAGES = {
    "join": "k = Concat <axis = -2> (past_k, new_k)  v = Concat <axis = 2> (past_v, new_v)",
    "repeat": REPEAT.replace("X", "k") + REPEAT.replace("X", "v"),
    "turn": "kt = Transpose <perm = [0,1,3,2]> (k_all)",
    "scores": "s = MatMul(q, kt)  scores = Mul(s, half)",
    "mask": "masked = Add(scores, mask)",
    "weights": "p = Softmax(masked)",
    "result": "y = MatMul(p, v_all)",
}
CUT = "size = Shape(k_all)  n = Gather(size, minus2)  end = Unsqueeze(n, i0)"
SPELLINGS = {
    "eager": {},
    "dynamo": {
        "turn": """size = Shape(k_all)  n = Slice(size, i2, i3)  stack = Slice(size, i0, i2)
            flat = Concat <axis = 0> (last, n, i8)  back = Concat <axis = 0> (stack, i8, n)
            a = Reshape(k_all, flat)  b = Transpose <perm = [0,2,1]> (a)  kt = Reshape(b, back)""",
        "scores": "qs = Mul(q, half)  ks = Mul(kt, half)  scores = MatMul(qs, ks)",
        "weights": "w = Softmax(masked)  nan = IsNaN(w)  p = Where(nan, zero, w)",
    },
    "script": {
        "join": "one = Concat <axis = 2> (past_k)  " + STAGES["join"].replace("past_k", "one"),
        "scores": """d = Shape <start = -1> (q)  df = Cast <to = 1> (d)  root = Sqrt(df)
            s = MatMul(q, kt)  scores = Div(s, root)""",
        "mask": f"{CUT}  cut = Slice(mask, i0, end, i3, i1)  masked = Add(scores, cut)",
        "result": """o = MatMul(p, v_all)  whole = Shape(v_all)  e = Gather(whole, i3)
            lead = Shape <end = 3> (q)  to = Concat <axis = 0> (lead, e)  y = Reshape(o, to)""",
    },
    "boolean mask": {
        "mask": f"""{CUT}  shown = Greater(mask, floor)  cut = Slice(shown, i0, end, last)
            bias = Where(cut, zero, lowest)  masked = Add(bias, scores)""",
    },
    "filled": {"mask": "hidden = Less(mask, floor)  masked = Where(hidden, lowest, scores)"},
    "bias and mask": {
        "mask": """shown = Greater(mask, floor)  padding = Where(shown, zero, lowest)
            biased = Add(scores, slopes)  masked = Add(padding, biased)""",
    },
    "capped": {
        "scores": "s = MatMul(q, kt)  a = Div(s, cap)  b = Tanh(a)  scores = Mul(b, cap)",
    },
    "halves": {
        "weights": """wide = Cast <to = 1> (masked)  w = Softmax(wide)  p = Cast <to = 10> (w)""",
    },
}


def layer_model(spelling, **changes):
    dtype, kind = (np.float16, "float16") if spelling == "halves" else (F, "float")
    body = "\n".join((STAGES | SPELLINGS[spelling] | changes).values())
    text = f"""g (float[B,6,Q,8] q, float[B,2,P,8] past_k, float[B,2,P,8] past_v,
        float[B,2,Q,8] new_k, float[B,2,Q,8] new_v, float[B,1,Q,T] mask)
        => (float[B,6,Q,8] y, float[B,2,K,8] k, float[B,2,K,8] v) {{ {body} }}"""
    numbers = {"half": 0.5, "zero": 0, "cap": 1.5, "floor": -1e4}
    return parse_model(
        text.replace("float[", f"{kind}["),
        **{f"i{n}": [n] for n in (0, 1, 2, 3, 6, 8)},
        **{name: dtype(x) for name, x in numbers.items()},
        last=[-1],
        minus2=-2,
        lowest=LOWEST,
        slopes=random(6, 1, 1),
    )


def layer_feed(spelling, rows, queries, held):
    dtype = np.float16 if spelling == "halves" else F
    width = held + queries + 2 * ("Slice" in SPELLINGS[spelling].get("mask", ""))
    hidden = np.triu(np.full((rows, 1, queries, width), np.finfo(dtype).min, dtype), held + 1)
    feed = {"q": random(rows, 6, queries, 8, dtype=dtype), "mask": hidden}
    for seed, name in enumerate(["past_k", "past_v", "new_k", "new_v"]):
        feed[name] = random(rows, 2, held if "past" in name else queries, 8, dtype=dtype, seed=seed)
    return feed


def tolerance(spelling):
    return Tolerance(of_largest=4e-3) if spelling == "halves" else KERNEL


def optimised(model):
    operators = OperatorRegistry()
    graph = read_onnx(model, implements=operators.implements).graph
    draft = Draft.of(graph, operators.create, Scope())
    optimise(draft, ())
    return draft


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_cache_is_copied_once(spelling):
    model = layer_model(spelling)
    program = compile_model(model)
    for sizes in [(2, 5, 0), (1, 1, 200), (2, 20, 70), (3, 1, 9), (3, 7, 130)]:
        feed = layer_feed(spelling, *sizes)
        got, kinds = run_guarded(program, feed)
        assert_close(got, run_onnxruntime(model, feed), tolerance(spelling))
        assert_plan_is_as_if_walked(program, [feed[x.name] for x in program.inputs])
        # Two parts of each Concat, and at most the result.
        assert "attention" in kinds and kinds.count("copy") <= 5 and "matmul" not in kinds


@pytest.mark.parametrize(
    "changes",
    [
        {
            "repeat": STAGES["repeat"]
            .replace("(k, i2)", "(k, i1)")
            .replace("k_rows, i2, i3", "k_rows, i3, i2")
        },
        {"turn": SPELLINGS["dynamo"]["turn"].replace("last, n, i8", "last, i8, n")},
        {"repeat": REPEAT.replace("X", "k") + "  v_all = Concat <axis = 1> (v, v, v)"},
        {"mask": f"{CUT}  cut = Slice(mask, i0, end, i2)  masked = Add(scores, cut)"},
    ],
    ids=["tiled heads", "no transposition", "only keys repeated", "queries cut"],
)
def test_lookalikes_keep_their_meaning(changes):
    model, feed = layer_model("eager", **changes), layer_feed("eager", 2, 3, 4)
    got, kinds = run_guarded(compile_model(model), feed)
    assert_close(got, run_onnxruntime(model, feed))
    assert "attention" in kinds


TERMS = {
    "bias": "Add({}, bias)",
    "other bias": "Add(other, {})",
    "padding": "Add({}, padding)",
    "kept": "Where(shown, {}, lowest)",
    "filled": "Where(hidden, nothing, {})",
    "dimmed": "Where(shown, {}, mild)",
}


def two_layers(terms):
    """The bias has its heads innermost, as a table of relative positions gives it."""
    lines = []
    for x, y in ("q", "z"), ("z", "y"):
        lines.append(f"{y}0 = MatMul({x}, k)")
        lines += [f"{y}{i + 1} = " + TERMS[term].format(f"{y}{i}") for i, term in enumerate(terms)]
        lines.append(f"{y}p = Softmax({y}{len(terms)})  {y} = MatMul({y}p, v)")
    text = f"""g (float[2,3,Q,8] q, float[2,3,8,K] k, float[2,3,K,8] v, float[Q,K,3] table,
        float[Q,K] other, bool[Q,K] shown, bool[K] hidden, float[2,1,1,K] ones)
        => (float[2,3,Q,8] y) {{
        bias = Transpose <perm = [2,0,1]> (table)
        gaps = Sub(one, ones)  padding = Mul(gaps, lowest)
        {" ".join(lines)} }}"""
    return parse_model(text, lowest=LOWEST, nothing=F(-np.inf), mild=F(-3), one=F(1))


def two_layers_feed(queries, keys):
    feed = {"q": random(2, 3, queries, 8), "k": random(2, 3, 8, keys), "v": random(2, 3, keys, 8)}
    feed |= {"table": random(queries, keys, 3), "other": random(queries, keys)}
    feed |= {"shown": random(queries, keys, seed=1) > 0, "hidden": np.arange(keys) % 3 == 1}
    feed["shown"][:, 0] = True
    return feed | {"ones": (np.arange(keys) < [[[[keys]]], [[[keys // 2]]]]).astype(F)}


@pytest.mark.parametrize(
    ("terms", "is_found"),
    [
        (["bias"], True),
        (["bias", "padding"], True),
        (["kept", "padding"], True),
        (["bias", "filled", "padding"], True),
        (["bias", "other bias"], False),
        (["kept", "bias"], False),
        (["dimmed"], False),
    ],
)
def test_biases_and_masks_become_one_for_all_layers(terms, is_found):
    model = two_layers(terms)
    program = compile_model(model)
    for sizes in [(3, 5), (20, 70)]:
        feed = two_layers_feed(*sizes)
        got, kinds = run_guarded(program, feed)
        assert_close(got, run_onnxruntime(model, feed))
        assert kinds.count("attention") == 2 * is_found
        assert not is_found or kinds[kinds.index("attention") + 1] == "attention"


@pytest.mark.parametrize("queries", [2, 20])
def test_a_score_that_is_replaced_counts_for_nothing(queries):
    model, feed = two_layers(["kept"]), two_layers_feed(queries, 40)
    feed["k"][..., 7], feed["shown"][:, 7], feed["shown"][1] = np.nan, False, False
    got, kinds = run_guarded(compile_model(model), feed)
    assert "attention" in kinds and np.isfinite(got).all()
    assert_close(got, run_onnxruntime(model, feed))


def test_heads_of_a_size_that_is_worked_out_are_still_a_view():
    text = """g (float[B,S,32] x, float[B,T] like) => (float[B,T,2,8] y) {
        half, rest = Split <axis = 2, num_outputs = 2> (x)
        lead = Shape(like)  size = Concat <axis = 0> (lead, heads)
        apart = Reshape(half, size)  y = Neg(apart) }"""
    feed = {"x": random(2, 5, 32), "like": random(2, 5)}
    (y,), kinds = run_guarded(compile_model(parse_model(text, heads=[-1, 8])), feed)
    assert_close(y, -feed["x"][..., :16].reshape(2, 5, 2, 8))
    assert kinds == ["elementwise"]


def paged_program(draft, layer):
    """It takes q, the new keys, the new values, and the two tables."""
    keys = Part(0, layer.keys.dtype, layer.keys.groups, layer.keys.depth, True)
    parts = keys, keys._replace(offset=keys.nbytes, holds_keys=False)
    draft.calls[draft.calls.index(layer.call)] = layer.paged(*parts, "rows", "masks")
    tables = [TensorInfo("rows", INT64, ("B", 3)), TensorInfo("masks", INT64, ("B", 4))]
    draft.scope.types.update((x.name, x) for x in tables)
    kept = [x for x in draft.graph.inputs if x.name in ("q", "new_k", "new_v")]
    draft.graph = attrs.evolve(
        draft.graph, inputs=(*kept, *tables), outputs=draft.graph.outputs[:1]
    )
    del draft.outputs[1:]
    draft.prune()
    assert not {"past_k", "past_v", "mask"} & set(draft.reads())
    return Program(draft), parts


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_pages_give_what_tensors_do(spelling):
    model = layer_model(spelling)
    draft = optimised(model)
    (layer,) = find_cached_layers(draft, PAIRS)
    assert layer.keys[:3] == ("past_k", "new_k", "k") and layer.values[4:] == (2, 8)
    assert draft.scope.dtype(layer.mask) == F and not (layer.lengths or layer.total)
    program, parts = paged_program(draft, layer)

    caches, held = [Pages(parts, 200), Pages(parts, 200)], [3, 100]
    feeds = [layer_feed(spelling, 1, 2, n) for n in held]
    masks, rows = [feed["mask"].astype(F) for feed in feeds], []
    for cache, feed, n in zip(caches, feeds, held, strict=True):
        for part, name in zip(parts, PAIRS, strict=True):
            cache.write(part, feed[name][0])
        rows.append(RowRecord(cache.addresses.ctypes.data, n, n + 2))
    step = {name: np.concatenate([x[name] for x in feeds]) for name in ("q", "new_k", "new_v")}
    step["masks"] = np.array([MaskRecord(x.ctypes.data, 1, 0, x.strides[2]) for x in masks])
    (y,), _ = run_guarded(program, step | {"rows": np.array(rows)})
    expected = np.concatenate([run_onnxruntime(model, feed)[0] for feed in feeds])
    assert_close(y, expected, tolerance(spelling))


@pytest.mark.parametrize(
    ("changes", "pairs"),
    [
        ({}, {"past_k": "k"}),
        ({}, {"past_k": "v", "past_v": "k"}),
        ({"join": STAGES["join"].replace("past_k, new_k", "new_k, past_k")}, PAIRS),
        ({"weights": "p = Softmax <axis = 2> (masked)"}, PAIRS),
        (
            {"scores": SPELLINGS["script"]["scores"].replace("= -1> (q)", "= 2, end = 3> (k)")},
            PAIRS,
        ),
    ],
    ids=["no values", "crossed", "new first", "other axis", "scaled by the length"],
)
def test_other_layers_are_not_cached(changes, pairs):
    assert find_cached_layers(optimised(layer_model("eager", **changes)), pairs) == []


def attend_draft(join, op, *others):
    """Keys and values are joined by `join`, which is an operator and its further inputs."""
    draft = optimised(layer_model("eager"))
    node = draft.calls[0].node
    draft.calls = [Call(join[0], [f"past_{x}", f"new_{x}", *join[1:]], [x], node) for x in "kv"]
    draft.calls.append(Call(op, ["q", "k", "v", *others], draft.outputs[:1], node))
    return draft


def test_a_fused_layer_names_its_lengths():
    draft = attend_draft((Append(), "lengths", "total"), Attend(causal=True), "", "lengths", "q")
    (layer,) = find_cached_layers(draft, PAIRS)
    assert (layer.mask, layer.lengths, layer.total) == ("", "lengths", "total")


@pytest.mark.parametrize(
    ("join", "others"),
    [
        ((Append(), "lengths", "total"), ("", "other lengths")),
        ((Append(), "lengths", "total"), ()),
        ((Concat(axis=2),), ("", "lengths")),
        ((Concat(axis=2),), ("", "", "k")),
    ],
)
def test_a_layer_that_counts_keys_otherwise_is_not_cached(join, others):
    assert find_cached_layers(attend_draft(join, Attend(causal=True), *others), PAIRS) == []


def test_causal_queries_must_be_the_new_keys():
    draft = attend_draft((Concat(axis=2),), Attend(causal=True))
    program, _ = paged_program(draft, *find_cached_layers(draft, PAIRS))
    feed = layer_feed("eager", 1, 2, 0) | {"q": random(1, 6, 3, 8)}
    with pytest.raises(InputError, match="first new key"):
        run_guarded(program, feed | {"rows": np.zeros((1, 3), int), "masks": np.zeros((1, 4), int)})
