"""A decoder of two layers in each spelling of attention with a cache, and feeds for its steps."""

import numpy as np
from onnx import helper

from tests.support.models import parse_model
from tests.support.stateful import carried_by_hand, weights

HEADS, GROUPS, DEPTH, WORDS, CONTEXT = 4, 2, 16, 11, 300
WIDTH = HEADS * DEPTH
PARTS = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
PAIRS = {f"past_key_values.{part}": f"present.{part}" for part in PARTS}

# A window of 70 keys and a slope with distance: nothing that a plain causal mask would give.
_MASK = """
    rows = Shape<end=1>("past_key_values.1.key")
    sizes = Shape("past_key_values.0.value") before = Gather(sizes, two)
    fresh_sizes = Shape(x0) fresh = Gather(fresh_sizes, one) total = Add(before, fresh)
    columns = Range(zero, total, one) places = Range(before, total, one)
    lines = Unsqueeze(places, last) distance = Sub(lines, columns)
    is_past = GreaterOrEqual(distance, zero) is_near = Less(distance, window)
    band = And(is_past, is_near) present = Cast<to=9>(attention_mask)
    spread = Unsqueeze(present, middle) is_own = Equal(distance, zero)
    is_there = Or(spread, is_own) visible = And(band, is_there)
    real = Cast<to=1>(distance) slope = Mul(real, tilt) mask = Where(visible, slope, lowest)
    split = Concat<axis=0>(rows, split_rest)
"""
_LENGTHS = """
    sums = ReduceSum<keepdims=0>(attention_mask, last) lasts = Sub(sums, one)
    seqlens = Cast<to=6>(lasts) sizes = Shape(attention_mask) wide = Gather(sizes, one)
    total = Cast<to=6>(wide)
"""
_HEADS = """
    {x}r{n} = Reshape({x}{n}, split) {x}h{n} = Transpose<perm=[0,2,1,3]>({x}r{n})
"""
_REPEAT = """
    "present.{n}.{part}" = Concat<axis=-2>("past_key_values.{n}.{part}", {x}h{n})
    {x}u{n} = Unsqueeze("present.{n}.{part}", third) {x}e{n} = Expand({x}u{n}, twice)
    {x}s{n} = Shape<start=2>("present.{n}.{part}") {x}t{n} = Concat<axis=0>(rows, heads, {x}s{n})
    {x}a{n} = Reshape({x}e{n}, {x}t{n})
"""
_SPELT = """
    turned{n} = Transpose<perm=[0,1,3,2]>(ka{n}) products{n} = MatMul(qh{n}, turned{n})
    scores{n} = Mul(products{n}, scale) masked{n} = Add(scores{n}, mask)
    shares{n} = Softmax(masked{n}) mixed{n} = MatMul(shares{n}, va{n})
    back{n} = Transpose<perm=[0,2,1,3]>(mixed{n}) y{n} = Reshape(back{n}, join)
"""
_CACHE = '"past_key_values.{n}.key", "past_key_values.{n}.value"'
_RESULTS = 'y{n}, "present.{n}.key", "present.{n}.value"'
_STANDARD = f"""
    {_RESULTS} = Attention<q_num_heads={HEADS}, kv_num_heads={GROUPS}>(
        q{{n}}, k{{n}}, v{{n}}, whole_mask, {_CACHE})
"""
_GROUPED = f"""
    {_RESULTS} = com.microsoft.GroupQueryAttention
        <num_heads={HEADS}, kv_num_heads={GROUPS}, do_rotary=1>(
        q{{n}}, k{{n}}, v{{n}}, {_CACHE}, seqlens, total, cos, sin)
"""
SPELLINGS = ("spelt", "standard", "grouped")

_angles = np.outer(np.arange(CONTEXT), 0.5 ** np.arange(DEPTH // 2)).astype(np.float32)
_CONSTANTS = {
    "zero": 0, "one": 1, "two": 2, "window": 70, "last": [-1], "middle": [1, 2], "third": [2],
    "split_rest": [0, -1, DEPTH], "join": [0, 0, WIDTH], "twice": [1, 1, HEADS // GROUPS, 1, 1],
    "heads": [HEADS], "scale": np.float32(DEPTH**-0.5), "tilt": np.float32(-0.01),
    "lowest": np.finfo(np.float32).min, "cos": np.cos(_angles), "sin": np.sin(_angles),
    "words": 8 * weights(WORDS, WIDTH), "head": weights(WIDTH, WORDS) / 4,
    **{f"wq{n}": weights(WIDTH, WIDTH) for n in range(2)},
    **{f"w{x}{n}": weights(WIDTH, GROUPS * DEPTH) for x in "kv" for n in range(2)},
}  # fmt: skip


def cached_decoder(spelling, *, ending="logits = MatMul(x2, head)", inputs="", outputs=""):
    body = "x0 = Gather(words, input_ids)" + (_LENGTHS if spelling == "grouped" else _MASK)
    if spelling == "standard":
        body += "whole_mask = Identity(mask)"
    for n in range(2):
        body += "".join(f" {x}{n} = MatMul(x{n}, w{x}{n})" for x in "qkv")
        if spelling == "spelt":
            body += "".join(_HEADS.format(x=x, n=n) for x in "qkv")
            body += "".join(_REPEAT.format(x=part[0], part=part, n=n) for part in ("key", "value"))
        attention = {"spelt": _SPELT, "standard": _STANDARD, "grouped": _GROUPED}[spelling]
        body += f"{attention.format(n=n)} x{n + 1} = Add(x{n}, y{n})"
    depth = "D" if spelling == "grouped" else DEPTH  # as ONNX Runtime GenAI declares it
    pasts = ", ".join(f'float[B,{GROUPS},P,{depth}] "{name}"' for name in PAIRS)
    presents = ", ".join(f'float[B,{GROUPS},T,{depth}] "{name}"' for name in PAIRS.values())
    model = parse_model(
        f"""g (int64[B,S] input_ids, int64[B,T] attention_mask, {pasts} {inputs})
        => (float[B,S,{WORDS}] logits, {presents} {outputs}) {{ {body} {ending} }}""",
        opset=23,
        **_CONSTANTS,
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def token_feeds(counts, *, seed=0, rows=1, start=0):
    """A step for each count of new tokens."""
    rng, totals = np.random.default_rng(seed), start + np.cumsum(counts)
    return [
        {
            "input_ids": rng.integers(0, WORDS, (rows, count)),
            "attention_mask": np.ones((rows, total), np.int64),
        }
        for count, total in zip(counts, totals, strict=True)
    ]


def outputs_by_hand(model, feeds, more_state=None, more_pairs=None):
    rows = len(feeds[0]["input_ids"])
    empty = dict.fromkeys(PAIRS, np.zeros((rows, GROUPS, 0, DEPTH), np.float32))
    return carried_by_hand(model, feeds, empty | (more_state or {}), PAIRS | (more_pairs or {}))
