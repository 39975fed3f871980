import numpy as np
import pytest

from calrt_async import Runtime
from calrt_async.compiler.row_independence import RowIndependence
from calrt_async.errors import UnsupportedError
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.operators import built_in
from calrt_async.ops.registry import OperatorRegistry
from tests.support.differential import assert_same, ints
from tests.support.models import parse_model, run_onnxruntime
from tests.support.narrow import CONTRIB, quantized
from tests.support.random_graphs import RandomGraph

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 5, 4)).astype(np.float32)
CONSTANTS = {
    **{f"s{number}": ints(number) for number in range(3)},
    **{f"v{number}": ints([number]) for number in range(5)},
    "rest": ints([-1]),
    "w": RNG.normal(size=(4, 4)).astype(np.float32),
    "lstm_w": RNG.normal(size=(1, 4, 4)).astype(np.float32),
    "lstm_r": RNG.normal(size=(1, 4, 1)).astype(np.float32),
}
SIZES = """shape = Shape(x)  n = Gather(shape, s0)  t = Gather(shape, s1)
    ns = Unsqueeze(n, v0)  ts = Unsqueeze(t, v0)  numbers = Range(s0, n, s1)"""


def model_of(body, x="float[N,T,4] x"):
    model = parse_model(f"g ({x}) => (float y) {{ {SIZES} {body} }}", **CONSTANTS)
    model.graph.output[0].ClearField("type")
    return model


def analyse(model, *custom):
    operators = OperatorRegistry(custom)
    return RowIndependence(read_onnx(model, implements=operators.implements).graph, operators)


def assert_rows_are_independent(model, x):
    alone = [run_onnxruntime(model, {"x": row[None]}) for row in x]
    joined = [np.concatenate(parts) for parts in zip(*alone, strict=True)]
    assert_same(run_onnxruntime(model, {"x": x}), joined, 1e-3)


INDEPENDENT = {
    "tokens merged with the batch": """
        to = Concat<axis = 0>(rest, v4)  a = Reshape(x, to)
        b = Gemm(a, w)  y = Reshape(b, shape)""",
    "heads merged with the batch": """
        split = Concat<axis = 0>(ns, ts, v2, v2)  a = Reshape(x, split)
        b = Transpose<perm = [0, 2, 1, 3]>(a)  heads = Mul(ns, v2)
        merged = Concat<axis = 0>(heads, ts, v2)  q = Reshape(b, merged)
        k = Transpose<perm = [0, 2, 1]>(q)  scores = MatMul(q, k)  p = Softmax(scores)
        c = MatMul(p, q)  flat = Concat<axis = 0>(ns, rest)  y = Reshape(c, flat)""",
    "quantized attention": """
        step = Constant<value_float = 0.05>()  zero = Constant<value = uint8 {128}>()
        q = QuantizeLinear(x, step, zero)  k = Transpose<perm = [0, 2, 1]>(q)
        y = QLinearMatMul(q, step, zero, k, step, zero, step, zero)""",
    "time first": """
        a = Transpose<perm = [1, 0, 2]>(x)  all, last = LSTM<hidden_size = 1>(a, lstm_w, lstm_r)
        y = Squeeze(last, v0)""",
    "a class token expanded as torch does": """
        wanted = Concat<axis = 0>(ns, rest, rest)  keep = Equal(wanted, rest)
        to = Where(keep, v1, wanted)  token = Expand(w, to)  y = Concat<axis = 1>(token, x)""",
    "a table tiled for each row, as DeBERTa does": """
        times = Concat<axis = 0>(ns, v1)  tiled = Tile(w, times)
        to = Concat<axis = 0>(ns, v4, v4)  each = Reshape(tiled, to)  y = MatMul(x, each)""",
    "each row looks itself up": "i = Unsqueeze(numbers, v1)  y = GatherND(x, i)",
    "each row looks itself up in a flat tensor": """
        to = Concat<axis = 0>(rest, v4)  flat = Reshape(x, to)
        first = Mul(numbers, t)  i = Add(first, s1)  y = Gather(flat, i)""",
    "the length as data": "length = CastLike(t, x)  y = Div(x, length)",
    "a branch on the length": """long = Greater(t, s2)
        y = If(long) <then_branch = a () => (float[N,T,4] p) { p = Neg(x) },
                      else_branch = b () => (float[N,T,4] q) { q = Abs(x) }>""",
}


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
def test_the_patterns_of_real_exports_are_accepted(body):
    assert analyse(model_of(body)).holds_for([X])
    assert_rows_are_independent(model_of(body), X)


@pytest.mark.parametrize(
    ("culprit", "body"),
    [
        ("DynamicQuantizeLinear", "y, scale, zero = DynamicQuantizeLinear(x)"),
        ("Softmax", "y = Softmax<axis = 0>(x)"),
        ("Softmax", "a = Transpose(x)  b = Softmax(a)  y = Transpose(b)"),
        ("ReduceMax", "peak = ReduceMax(x)  y = Div(x, peak)"),
        ("CumSum", "y = CumSum(x, s0)"),
        ("Div", "size = Cast<to = 1>(n)  y = Div(x, size)"),
        ("Div", "count = Size(x)  size = Cast<to = 1>(count)  y = Div(x, size)"),
        ("Add", "a = ArgMax<axis = 1, keepdims = 0>(x)  b = Transpose(a)  c = Add(b, numbers)"
         "d = Neg(c)  y = Transpose(d)"),
        ("Identity", "y = Identity(numbers)"),
        ("Gather", "y = Gather(x, v0)"),
        ("Gather", "i = Sub(numbers, s1)  y = Gather(x, i)"),
        ("GatherND", "a = Neg(numbers)  i = Unsqueeze(a, v1)  y = GatherND(x, i)"),
        ("Slice", "y = Slice(x, v0, v4, v0)"),
        ("Slice", "y = Slice(x, v0, ns, v1)"),
        ("Reshape", "to = Concat<axis = 0>(v1, rest)  y = Reshape(x, to)"),
        ("Reshape", "a = Transpose(x)  y = Reshape(a, shape)"),
        ("Squeeze", "y = Squeeze(x)"),
        ("Concat", "y = Concat<axis = 0>(x, x)"),
        ("MatMul", "a = Flatten(x)  b = Transpose(a)  y = MatMul(a, b)"),
        ("Less", "few = Less(n, s2)  a = Neg(x)  y = Where(few, x, a)"),
        ("MaxPool", "a, y = MaxPool<kernel_shape = [2]>(x)"),
        ("NonZero", "a = NonZero(x)  y = Transpose(a)"),
        ("RandomNormal", "noise = RandomNormal<shape = [4]>()  y = Add(x, noise)"),
    ],
)  # fmt: skip
def test_batching_that_changes_answers_is_refused_naming_the_node(culprit, body):
    with pytest.raises(UnsupportedError, match=f"cannot be batched .*{culprit} node"):
        analyse(model_of(body))


def test_quantized_weights_leave_rows_independent():
    w = quantized(16, 5, block=16).constants
    body = """
        a = com.microsoft.GatherBlockQuantized<block_size = 16>(table, x, scales)
        y = com.microsoft.MatMulNBits<K = 16, N = 5, block_size = 16>(a, codes, scales)"""
    model = parse_model(
        f"g (int64[N,T] x) => (float[N,T,5] y) {{ {body} }}", table=w["codes"][:, 0], **w
    )
    model.opset_import.add(domain=CONTRIB, version=1)
    assert analyse(model).holds_for([ints([[1, 2]])])
    assert_rows_are_independent(model, ints([[1, 2], [4, 0]]))


def test_a_fixed_batch_axis_and_an_overridden_operator_are_refused():
    with pytest.raises(UnsupportedError, match="input 'x': its axis 0 is fixed at 1"):
        analyse(model_of("y = Relu(x)", x="float[1,T,4] x"))
    with pytest.raises(UnsupportedError, match=r"Relu node .* not built in"):
        analyse(model_of("y = Relu(x)"), type("Mine", (built_in("Relu"),), {}))


def test_each_row_shape_is_proved_for_itself():
    # Token 2 of a flattened batch lies in the next row when rows have only two tokens.
    body = INDEPENDENT["each row looks itself up in a flat tensor"].replace(
        "first, s1", "first, s2"
    )
    independence = analyse(model_of(body))
    assert independence.holds_for([X])
    assert not independence.holds_for([X[:, :2]])


def test_every_random_graph_that_is_accepted_has_independent_rows():
    accepted = 0
    for seed in range(150):
        graph = RandomGraph(seed, (1, 2, 3, 4)[: 2 + seed % 3], length=4)
        model = graph.model()
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
        try:
            holds = analyse(model).holds_for([graph.input])
        except UnsupportedError:
            continue
        assert holds
        accepted += 1
        x = RNG.normal(size=(3, *graph.input.shape[1:])).astype(np.float32)
        assert_rows_are_independent(model, x)
    assert 30 < accepted < 120


def classic_model(body):
    model = model_of(body.replace("ml.", "ai.onnx.ml."), "float[N,4] x")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


LINEAR = """label, scores = ml.LinearClassifier<classlabels_ints = [3, 5],
    coefficients = [1.0, 2.0, 3.0, 4.0, -1.0, 0.0, 2.0, 9.0], intercepts = [0.0, 1.0]>"""


@pytest.mark.parametrize(
    "body",
    [
        f"""a = ml.Scaler<offset = [1.0], scale = [2.0]>(x)  b = ml.Normalizer<norm = "L2">(a)
        {LINEAR}(b)  y = ml.OneHotEncoder<cats_int64s = [3, 5]>(label)""",
        "a = ml.ArrayFeatureExtractor(x, v2)  y = ml.FeatureVectorizer<inputdimensions=[1,4]>(a,x)",
        """best = ArgMax<axis = 1>(x)  labels = Reshape(w, rest)
        found = ml.ArrayFeatureExtractor(labels, best)  y = Reshape(found, rest)""",
    ],
)
def test_classic_pipelines_are_accepted(body):
    assert analyse(classic_model(body)).holds_for([X[0]])
    assert_rows_are_independent(classic_model(body), X[0])


@pytest.mark.parametrize("step", ["Normalizer(a)", "ArrayFeatureExtractor(a, v0)"])
def test_a_classic_step_that_takes_the_rows_as_features_is_refused(step):
    with pytest.raises(UnsupportedError, match="across the batch axis"):
        analyse(classic_model(f"a = Transpose(x)  b = ml.{step}  y = Transpose(b)"))


def test_each_member_of_a_batch_gets_its_own_dictionaries():
    model = classic_model(f"{LINEAR}(x)  y = ml.ZipMap<classlabels_int64s = [3, 5]>(scores)")
    requests = [X[0, :1], X[0, 1:4], X[0, 4:]]
    with Runtime(threads=1) as runtime:
        batched = runtime.load_sync(model, max_batch=5, max_wait=60)
        answers = [future.result() for future in [batched.submit(x) for x in requests]]
        assert batched.stats().batches == 1
    for x, answer in zip(requests, answers, strict=True):
        (expected,) = run_onnxruntime(model, {"x": x})
        assert answer["y"] == [pytest.approx(row, abs=1e-4) for row in expected]
