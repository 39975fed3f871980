"""`calrt tune`, and the ranking that it shares with `calrt compare`."""

import json
import shlex

import numpy as np
import pytest
from onnx import helper

from tests.support.models import graph_model, run_onnxruntime

CULPRIT = "it's [the] *one*, $x"
ON_FPGA = ("--inputs", "x.npz", "-d", "zynqmp")


@pytest.fixture
def outlier(calrt, save_model):
    """One huge channel takes the range of int8 from the others, at the second Conv only."""
    x = np.random.default_rng(0).normal(size=(1, 4, 8, 8)).astype("f4")
    np.savez("x.npz", x=x)
    names = ["first", CULPRIT, "last"]
    nodes = [
        helper.make_node("Conv", [source, f"w{i}"], [target], name)
        for i, (source, target, name) in enumerate(zip("xab", "aby", names, strict=True))
    ]
    model = graph_model(nodes, {"x": x}, ["y"])
    for i, gain in enumerate([1000, 0, 1]):
        w = np.diag([gain, 1, 1, 1]).ravel().tolist()
        model.graph.initializer.append(helper.make_tensor(f"w{i}", 1, (4, 4, 1, 1), w))
    return save_model(model), *run_onnxruntime(model, {"x": x})


def test_the_flags_move_only_the_culprit_and_meet_the_limit(calrt, outlier):
    model, expected = outlier
    found = calrt.json("tune", model, *ON_FPGA, "--max-error", 0.05)
    assert (found["host_nodes"], found["device_share"]) == ([CULPRIT], pytest.approx(2 / 3))
    flags = calrt("tune", model, *ON_FPGA, "--max-error", 0.05).splitlines()[-1]
    calrt("run", model, *ON_FPGA, *shlex.split(flags), "-o", "y.npz")
    error = np.linalg.norm(np.load("y.npz")["y"] - expected) / np.linalg.norm(expected)
    assert error == pytest.approx(found["error"]["relative"], rel=1e-3)
    assert error <= 0.05


def test_a_limit_that_is_met_needs_no_search(calrt, outlier):
    found = calrt.json("tune", outlier[0], *ON_FPGA, "--max-error", 5)
    assert (found["host_nodes"], len(found["trials"]), found["ranking"]) == ([], 1, [])


def test_a_limit_that_leaves_the_device_nothing_fails(calrt, outlier):
    finished = calrt.attempt("tune", outlier[0], *ON_FPGA, "--max-error", 1e-9, "--json")
    assert (finished.status, json.loads(finished.out)["met"]) == (1, False)
    assert "cannot be met" in finished.err


def test_compare_ranks_the_culprit_first(calrt, outlier):
    (found,) = calrt.json("compare", outlier[0], *ON_FPGA)["devices"]
    assert (found["ranking"][0]["nodes"], found["device_share"]) == ([CULPRIT], 1)
    text = calrt("compare", outlier[0], *ON_FPGA)
    assert text.index(CULPRIT) < text.index("built up")


def test_a_device_that_runs_no_node_meets_no_limit(calrt, outlier):
    finished = calrt.attempt("tune", outlier[0], *ON_FPGA, "--max-error", 5, "--host-node", "*")
    assert (finished.status, finished.out) == (1, "")
    assert "every node runs on the host" in finished.err


def test_an_activation_alone_is_no_use_of_the_device(calrt, save_model):
    text = "g (float[1,4,8,8] x) => (float[1,4,8,8] y) { a = Conv(x, w) y = Relu(a) }"
    model = save_model(text, w=np.random.default_rng(0).normal(size=(4, 4, 1, 1)).astype("f4"))
    finished = calrt.attempt("tune", model, "-d", "zynqmp", "--max-error", 1e-3, "--json")
    found = json.loads(finished.out)
    assert any(x["device_nodes"] and x["error"]["relative"] < 1e-3 for x in found["trials"])
    assert (finished.status, found["met"], found["device_share"]) == (1, False, 1)
