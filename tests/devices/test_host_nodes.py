"""`host_nodes`, on backends that refuse nodes and on those that take any."""

import numpy as np
import onnx
import pytest
from onnx import helper

import calrt_async as calrt
from calrt_async.backend import hookimpl
from tests.devices.test_fallback import Picky
from tests.support.models import graph_model, parse_model, run_onnxruntime
from tests.support.toy_backend import ToyBackend

X = np.float32([[-1, 2, 0.5]])
NAMES = ["/body/a", "/head/*", "/head/b", "Seq[0]/c,d", "Seq0/e", ""]
CHAIN = graph_model(
    [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"], name) for i, name in enumerate(NAMES)],
    {"v0": X},
    ["v6"],
)


class Fusing(Picky):
    """Takes an Add only behind a Neg."""

    @hookimpl
    def calrt_refuse_nodes(self, graph):
        negated = {node.outputs[0] for node in graph.nodes if node.op_type == "Neg"}
        alone = (node for node in graph.nodes if node.inputs[0] not in negated)
        return {node: "no Neg before it" for node in alone if node.op_type == "Add"}


@pytest.fixture(scope="module")
def runtime():
    plugins = [ToyBackend("toy", gain=2), Fusing()]
    with calrt.Runtime(plugins=plugins, options={"pcie_sim": {"count": 2}}) as runtime:
        yield runtime


def on_host(model):
    return [node.name for node in model.placement if node.device == "host"]


@pytest.mark.parametrize(
    ("host_nodes", "expected"),
    [
        ("/body/a", ["/body/a"]),
        (["/head/*"], ["/head/*"]),
        (["/h*", "/head/b"], ["/head/*", "/head/b"]),
        (["Seq[0]/c,d"], ["Seq[0]/c,d"]),
        (["Seq[0]/*"], ["Seq[0]/c,d"]),
        (["Seq[0-9]/*"], ["Seq0/e"]),
        ({"v6"}, ["v6"]),
        ("*", [*NAMES[:-1], "v6"]),
        (None, []),
    ],
)
def test_the_most_literal_reading_wins(runtime, host_nodes, expected):
    assert on_host(runtime.load_sync(CHAIN, device="toy", host_nodes=host_nodes)) == expected


@pytest.mark.parametrize(
    ("host_nodes", "message"),
    [
        (["/head/b", "/Body/A"], "'/Body/A' .did you mean '/body/a'"),
        (["v3"], "did you mean '/head/b'"),
        (["/body/a,/head/b"], "each name by itself"),
        (["zzz*", "qqq"], "zzz.*qqq"),
        ([3], "names or patterns"),
        (True, "names or patterns"),
    ],
)
def test_what_matches_nothing_is_an_error(runtime, host_nodes, message):
    with pytest.raises(calrt.InputError, match=message):
        runtime.load_sync(CHAIN, host_nodes=host_nodes)


def test_named_nodes_do_not_reach_the_device(runtime):
    for host_nodes, gain in [("*", 1), ("v6", 2), ("/head/b", 4)]:
        model = runtime.load_sync(CHAIN, device="toy", host_nodes=host_nodes, strict=True)
        np.testing.assert_array_equal(model.infer_sync(X)["v6"], gain * X)


@pytest.mark.parametrize("device", ["xg", "emu", "pcie_sim", "usb_sim", "zynqmp"])
def test_every_backend_splits_with_batches_sessions_and_exposed_values(runtime, device):
    source = parse_model(
        """g (float[N,3] x, float[N,3] s) => (float[N,3] y, float[N,3] t) {
            a = Add(x, s)
            t = Relu(a)
            y = Add(t, t)
        }"""
    )
    model = runtime.load_sync(source, device=device, host_nodes=["t"], expose=["a"], max_batch=4)
    assert on_host(model) == ["t"]
    futures = [model.submit({"x": X * k, "s": X}) for k in range(3)]
    for k, future in enumerate(futures):
        np.testing.assert_array_equal(future.result()["a"], X * (k + 1))
    with model.session({"s": "t"}) as session:
        for k in (1, 2):
            np.testing.assert_array_equal(session.infer_sync({"x": X})["y"], 2 * k * X.clip(0))


def test_a_calbin_keeps_its_names(runtime, tmp_path):
    from calrt_async.cli import main

    onnx.save(CHAIN, tmp_path / "chain.onnx")
    assert main(["compile", str(tmp_path / "chain.onnx"), "-o", str(tmp_path / "a.calbin")]) == 0
    model = runtime.load_sync(tmp_path / "a.calbin", device="toy", host_nodes=["/body/*", "v6"])
    assert on_host(model) == ["/body/a", "v6"]


def test_a_cut_can_move_more_nodes_which_strict_forbids(runtime):
    source = parse_model("g (float[1,3] x) => (y) { a = Neg(x)\n b = Add(a, a)\n y = Neg(b) }")
    assert on_host(runtime.load_sync(source, device="picky")) == []
    assert on_host(runtime.load_sync(source, device="picky", host_nodes="a")) == ["a", "b"]
    with pytest.raises(calrt.UnsupportedError, match="no Neg before it"):
        runtime.load_sync(source, device="picky", host_nodes="a", strict=True)


@pytest.mark.parametrize(
    ("name", "expected"), [("c", ["a"]), ("d", ["b"]), ("f", ["f"]), ("u", ["e"]), ("k", [])]
)
def test_merged_renamed_nested_and_folded_nodes(runtime, name, expected):
    source = parse_model(
        """g (float[1,3] x, bool flag) => (float[1,3] y) {
            k = Neg(w)
            a = Neg(x)
            b = Abs(a)
            c = Neg(x)
            d = Abs(c)
            e = If(flag) <
                then_branch = t () => (float[1,3] u) { u = Mul(b, k) },
                else_branch = o () => (float[1,3] v) { v = Abs(x) }
            >
            f = Add(d, e)
            y = Identity(f)
        }""",
        w=X,
    )
    model, feed = runtime.load_sync(source, host_nodes=name), {"x": X, "flag": np.array(True)}
    assert on_host(model) == expected
    np.testing.assert_array_equal(model.infer_sync(feed)["y"], *run_onnxruntime(source, feed))
