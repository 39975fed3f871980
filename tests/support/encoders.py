"""A small text encoder, into which a test can put further nodes."""

import numpy as np

from tests.support.differential import ints
from tests.support.models import parse_model, run_onnxruntime

WORDS, WIDTH = 50, 8

_RNG = np.random.default_rng(0)
_SHAPES = {
    **dict.fromkeys(("wq", "wk", "wv", "wo", "w"), (WIDTH, WIDTH)),
    "words": (WORDS, WIDTH),
    "places": (2048, WIDTH),
    "gain": (WIDTH,),
    "deep_gain": (1, 1, 1, WIDTH),
    "taps": (WIDTH, WIDTH, 3),
    "many_taps": (WIDTH, WIDTH, 9),
}
_CONSTANTS = {
    **{name: _RNG.normal(0, 0.5, shape).astype(np.float32) for name, shape in _SHAPES.items()},
    **{f"s{number}": ints(number) for number in range(2)},
    **{f"v{number}": ints([number]) for number in range(3)},
    "v12": ints([1, 2]),
    "back": ints([-1]),
    "far": ints([-(2**31)]),
    "flat": ints([-1, WIDTH]),
    "two_heads": ints([0, 0, 2, WIDTH // 2]),
    "one": np.float32(1),
    "low": np.float32(-10000),
}


def encoder(middle="m = Identity(h)", end="y = Identity(z)"):
    """`middle` makes `m` from the attention's result `h`, and `end` makes `y` from `z = m @ w`."""
    model = parse_model(
        f"""g (int64[N,T] ids, int64[N,T] mask) => (float y) {{
        sizes = Shape(ids)  t = Gather(sizes, s1)  counted = Range(s0, t, s1)
        word = Gather(words, ids)  place = Gather(places, counted)  x = Add(word, place)
        kept = Cast<to = 1>(mask)  hidden = Sub(one, kept)  lowered = Mul(hidden, low)
        bias = Unsqueeze(lowered, v12)  weight = Unsqueeze(kept, v2)  shape = Shape(x)
        q0 = MatMul(x, wq)  q1 = Reshape(q0, two_heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, two_heads)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
        u0 = MatMul(x, wv)  u1 = Reshape(u0, two_heads)  u = Transpose<perm = [0, 2, 1, 3]>(u1)
        scores = MatMul(q, k)  masked = Add(scores, bias)  p = Softmax(masked)  a0 = MatMul(p, u)
        a1 = Transpose<perm = [0, 2, 1, 3]>(a0)  a = Reshape(a1, shape)
        o = MatMul(a, wo)  sum = Add(o, x)  h = LayerNormalization(sum, gain)
        {middle}  z = MatMul(m, w)  {end} }}""",
        **_CONSTANTS,
    )
    model.graph.output[0].ClearField("type")
    return model


def sentence(length, rows=1):
    """Its mask has holes, but keeps the first token."""
    rng = np.random.default_rng([length, rows])
    mask = (rng.random((rows, length)) < 0.8) | (np.arange(length) == 0)
    return {"ids": rng.integers(0, WORDS, (rows, length)), "mask": mask.astype(np.int64)}


def assert_as_alone(model, feed, outputs):
    (expected,) = run_onnxruntime(model, feed)
    np.testing.assert_allclose(outputs["y"], expected, rtol=1e-4, atol=1e-4, strict=True)
    assert outputs["y"].flags.owndata
