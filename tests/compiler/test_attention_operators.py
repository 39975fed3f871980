"""Each attention operator must leave its cache in the form that a session can keep in place."""

import pytest

from calrt_async.compiler.cached_layers import find_cached_layers
from calrt_async.compiler.draft import Draft, Scope
from calrt_async.compiler.passes import optimise
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.ops.registry import OperatorRegistry
from tests.support.differential import ints
from tests.support.models import parse_model

GROUP_QUERY = "y#, K#, V# = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2"
LAYERS = {
    "grouped": f"{GROUP_QUERY}>(x#, x#, x#, k#, v#, last, total, , , , bias)",
    "sliding": f"""{GROUP_QUERY}, local_window_size = 4, sliding_window_cache = 1>
        (x#, x#, x#, k#, v#, last, total)""",
    "multi-head": """y#, K#, V# = com.microsoft.MultiHeadAttention
        <num_heads = 2, unidirectional = 1>(x#, x#, x#, , padding, bias, k#, v#)""",
    "standard": """y#, K#, V# = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>
        (x#, x#, x#, seen, k#, v#)""",
    "joined outside": """
        heads# = Reshape(x#, in_heads)  new# = Transpose<perm = [0, 2, 1, 3]>(heads#)
        K# = Concat<axis = 2>(k#, new#)  V# = Concat<axis = 2>(v#, new#)
        a# = Transpose<perm = [0, 2, 1, 3]>(K#)  b# = Reshape(a#, flat)
        c# = Transpose<perm = [0, 2, 1, 3]>(V#)  d# = Reshape(c#, flat)
        y# = com.microsoft.MultiHeadAttention<num_heads = 2>(x#, b#, d#, , , bias)""",
}


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize("name", LAYERS)
def test_two_layers_share_their_masks_and_keep_their_caches(name, dtype):
    caches = ("k0", "v0", "k1", "v1")
    pasts, presents = (
        ", ".join(f"{dtype}[N,2,?,D] {case(x)}" for x in caches) for case in (str, str.upper)
    )
    first, second = (LAYERS[name].replace("#", number) for number in "01")
    model = parse_model(
        f"""g ({dtype}[N,S,16] x0, int32[N] last, int32 total, int32[N,T] padding, bool[S,T] seen,
               {dtype}[N,1,S,T] bias, {pasts}) => ({dtype}[N,S,16] y1, {presents}) {{
            {first}  x1 = Relu(y0)  {second}
        }}""",
        opset=24, in_heads=ints([0, 0, 2, 8]), flat=ints([0, 0, 16]),
    )  # fmt: skip
    model.opset_import.add(domain="com.microsoft", version=1)
    operators = OperatorRegistry()
    graph = read_onnx(model, implements=operators.implements).graph
    draft = Draft.of(graph, operators.create, Scope())
    optimise(draft, disable=())

    layers = find_cached_layers(draft, dict(zip(caches, draft.outputs[1:], strict=True)))
    found = [(x.past, x.dtype, x.groups, x.depth) for y in layers for x in (y.keys, y.values)]
    assert found == [(past, graph.inputs[0].dtype, 2, 8) for past in caches]
    assert len({(layer.mask, layer.lengths, layer.total) for layer in layers}) == 1
