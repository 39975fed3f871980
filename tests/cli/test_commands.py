import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from calrt_async import demo
from calrt_async.bench.report import read_report
from calrt_async.cli import COMMANDS, terminal
from tests.support.models import graph_model, parse_model, run_onnxruntime

BUILT_IN = {"xg:0", "emu:0", "pcie_sim:0", "usb_sim:0", "zynqmp:0"}
QUICK = ("--duration", "0.01", "--rate", "1000")
NEGATE = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


def imported_by(*arguments):
    code = "import sys; from calrt_async.cli import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, *arguments]
    return set(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split())


def test_help_and_devices_import_nothing_heavy():
    assert not imported_by("--help") & {"numpy", "rich", "pluggy", "asyncio"}
    assert not imported_by("devices") & {"onnx", "numba"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(calrt, command):
    assert f"\n  {command} " in calrt()
    assert f"Usage: calrt {command}" in calrt(command, "--help")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["benc"], "Did you mean 'bench'"),
        (["run"], "Missing argument"),
        (["run", "absent.onnx"], "absent.onnx"),
        (["inspect", "."], "is a folder, not a model's file; add the path"),
        (["run", "model.onnx", "-d", "gpu"], "the devices are: xg:0"),
        (["run", "model.onnx", "--threads", "0"], "--threads"),
        (["run", "hf://only-owner"], "hf://OWNER/REPO"),
        (["bench", "model.onnx", "--duration", "nan"], "above 0"),
        (["bench", "model.onnx", "-o", "a", "--html", "a"], "already uses"),
        (["compare", "model.onnx", "-d", "xg"], "nothing to compare"),
        (["compile", "model.onnx", "model.onnx", "-o", "a"], "two models are named"),
        (["compile", "model.onnx", "-o", "model.onnx"], "already uses"),
        (["report", "model.onnx"], "not valid JSON"),
        (["devices", "--set", "count=2"], "BACKEND.KEY=VALUE"),
        (["devices", "--set", "pcie_sim.cards=2"], "count"),
    ],
)
def test_a_mistake_ends_in_one_line(calrt, save_model, arguments, words):
    save_model(NEGATE)
    assert words in calrt.refusal(*arguments)


def test_demo_agrees_with_onnxruntime_on_every_device(calrt):
    images, labels = demo.held_out()
    (logits,) = run_onnxruntime(onnx.load(demo.MODEL), {"x": images})
    correct = int(np.sum(logits.argmax(axis=1) == labels))
    assert correct / len(labels) > 0.98

    results = {result["device"]: result for result in calrt.json("demo")["results"]}
    assert {device: results[device]["failure"] for device in BUILT_IN} == dict.fromkeys(BUILT_IN)
    assert abs(results["zynqmp:0"]["correct"] - correct) <= 3
    assert {results[device]["correct"] for device in BUILT_IN - {"zynqmp:0"}} == {correct}
    assert results["xg:0"]["modelled"] is None
    assert results["usb_sim:0"]["modelled"] > 0
    assert f"{correct}/{len(labels)}" in calrt("demo", "-d", "XG")


def test_devices_takes_settings_and_reports_a_broken_plugin(calrt, tmp_path, monkeypatch):
    metadata = tmp_path / "broken-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[calrt_async]\nbroken = broken_plugin\n")
    (tmp_path / "broken_plugin.py").write_text("raise OSError('[red]no driver')")
    monkeypatch.syspath_prepend(tmp_path)

    listing = calrt.json("devices", "--set", "PCIE_SIM.count=2")
    assert {device["name"] for device in listing["devices"]} >= BUILT_IN | {"pcie_sim:1"}
    assert listing["default"] == "xg:0"
    assert [problem["plugin"] for problem in listing["problems"]] == ["broken"]
    assert "[red]no driver" in calrt("devices")


def test_inspect_counts_what_the_file_holds(calrt):
    graph = onnx.load(demo.MODEL).graph
    (model,) = calrt.json("inspect", demo.MODEL)["models"]
    assert model["inputs"][0]["shape"] == ["N", 1, 8, 8]
    assert (model["node_count"], model["operators"]["Conv"]) == (len(graph.node), 2)
    assert model["parameter_bytes"] == sum(len(x.raw_data) for x in graph.initializer)

    (batched,) = calrt.json("inspect", demo.MODEL, "--shape", "N=64")["models"]
    assert batched["placement"]["arena_bytes"] > model["placement"]["arena_bytes"] > 0


def test_inspect_names_what_runs_in_numpy(calrt, save_model):
    text = """g (float[N,2,2] x, complex64[N] z) => (float[N] y, int64[1,M] at, complex64[N] w) {
        y = Det(x)
        at = NonZero(y)
        w = Where(chosen, z, z)
    }"""
    model = save_model(text, chosen=True)
    (found,) = calrt.json("inspect", model)["models"]
    assert found["numpy_operators"] == {"Det": 1, "NonZero": 1, "Where": 1}
    assert calrt("inspect", model).count("Det 1") == 2
    assert calrt.json("inspect", demo.MODEL)["models"][0]["numpy_operators"] == {}


def test_inspect_looks_for_numpy_in_every_branch_and_loop(calrt, save_model):
    text = """g (float[N] x, bool go, int64 trips) => (float[M] y) {
        a = If (go) <then_branch = t () => (float[N] r) { r = Neg(x) },
                     else_branch = e () => (float[N] s) { s = Tan(x) }>
        y = Loop (trips, , a) <body = l (int64 i, bool on, float[K] v) => (bool more, float[L] w) {
            more = Identity(on)  u = Sinh(v)  w = Concat <axis = 0> (u, v) }>
    }"""
    (found,) = calrt.json("inspect", save_model(text))["models"]
    assert found["numpy_operators"] == {"Tan": 1, "Sinh": 1}


def test_inspect_explains_fallback(calrt, save_model):
    text = "g (float[1,2,4,4] x) => (float[1,2,4,4] y) { c = Conv(x, w) y = Erf(c) }"
    model = save_model(text, w=np.ones((2, 2, 1, 1), np.float32))
    (found,) = calrt.json("inspect", model, "-d", "zynqmp")["models"]
    conv, erf = found["placement"]["nodes"]
    assert (conv["device"], conv["macs"], erf["device"]) == ("zynqmp:0", 64, "host")
    assert erf["reason"] in calrt("inspect", model, "-d", "zynqmp")
    assert "Erf" in calrt.attempt("run", model, "-d", "zynqmp", "--strict").err


@pytest.fixture
def unsupported(save_model):
    model = parse_model("g (float[2] x) => (float[2] y) { y = acme.Teleport(x) }")
    model.opset_import.append(helper.make_opsetid("acme", 1))
    return save_model(model)


def test_inspect_still_describes_a_model_that_cannot_run(calrt, unsupported):
    (model,) = calrt.json("inspect", unsupported)["models"]
    assert model["operators"] == {"acme.Teleport": 1}
    assert "Teleport" in model["placement"]["failure"]


def test_bench_fails_if_no_device_can_run_the_model(calrt, unsupported):
    finished = calrt.attempt("bench", unsupported, "-d", "xg,emu", *QUICK)
    assert finished.status == 1
    assert finished.out.count("cannot run:") == 2


def test_a_compiled_calbin_runs_its_models_by_name(calrt, save_model):
    scale = "g (int64[2] x, int64 k) => (int64[2] y) { y = Mul(x, k) }"
    sources = (save_model(NEGATE, "epoch=3.onnx").name, f"scale={save_model(scale)}")
    made = calrt.json("compile", *sources, "--csr", "scale=k", "-o", "both.calbin")
    assert [(x["name"], x["csrs"]) for x in made["models"]] == [("epoch=3", []), ("scale", ["k"])]
    assert len(calrt.json("inspect", "both.calbin")["models"]) == 2

    Path("in.json").write_text('{"x": [1, 2], "k": 3}')
    ran = calrt.json("run", "both.calbin", "--name", "scale", "--inputs", "in.json")
    assert ran["outputs"][0]["first"] == [3, 6]
    assert "--name" in calrt.refusal("run", "both.calbin")


def test_bench_covers_every_device_and_its_files_open_again(calrt):
    shown = calrt("bench", demo.MODEL, *QUICK, "-o", "bench.json", "--html", "bench.html")
    results = {result.device: result for result in read_report(Path("bench.json")).results}
    assert all(len(results[device].scenarios) == 3 for device in BUILT_IN)
    assert results["pcie_sim:0"].error.relative < 1e-5 < results["zynqmp:0"].error.relative < 0.1

    assert calrt("report", "bench.json", "--html", "again.html") == shown
    assert Path("again.html").read_bytes() == Path("bench.html").read_bytes()


def test_bench_takes_a_backend_of_several_devices_as_a_pool(calrt, save_model):
    arguments = ("-d", "pcie_sim", "--set", "pcie_sim.count=2", "--threads", "1", "-c", "3")
    report = calrt.json("bench", save_model(NEGATE), *arguments, *QUICK)
    (result,) = report["results"]
    assert (result["device"], result["scenarios"][1]["concurrency"]) == ("pcie_sim", 3)
    assert (report["settings"], report["environment"]["threads"]) == ({"pcie_sim": {"count": 2}}, 1)


def test_profile_counts_flops_and_writes_a_trace(calrt, save_model):
    text = "g (float[8,16] x) => (float[8,32] y) { y = MatMul(x, w) }"
    model = save_model(text, w=np.ones((16, 32), np.float32))
    profile = calrt.json("profile", model, "--runs", "3", "--trace", "trace.json")
    heaviest = max(profile["steps"], key=lambda step: step["flops"])
    assert (heaviest["flops"], heaviest["calls"]) == (2 * 8 * 16 * 32, 1)
    assert heaviest["seconds"] > 0
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert heaviest["name"] in [event["name"] for event in events if event.get("cat") == "step"]
    assert "GFLOP/s" in calrt("profile", model, "--runs", "1")


def test_compare_finds_the_layer_that_the_fpga_quantizes(calrt, save_model):
    text = """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
        a = Sin(x)  k = Neg(w)  size = Shape(a)  b = Conv(a, k)  c = Sin(b)  y = Reshape(c, size)
    }"""
    model = save_model(text, w=np.random.default_rng(0).normal(size=(4, 4, 1, 1)).astype("f4"))
    found = calrt.json("compare", model, "-d", "xg", "-d", "zynqmp", "-d", "emu")
    fpga, emu = found["devices"]
    assert [layer["tensor"] for layer in fpga["layers"]] == ["a", "b", "c", "y"]
    assert (fpga["first_over_threshold"], emu["first_over_threshold"]) == ("b", None)
    assert 1e-4 < fpga["outputs"]["y"]["relative"] < 0.1

    (some,) = calrt.json("compare", model, "-d", "zynqmp", "--layer", "conv")["devices"]
    assert [layer["tensor"] for layer in some["layers"]] == ["b", "y"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "--nodes"],
        ["run"],
        ["run", "--shape", "7"],
        ["bench", "-d", "xg", *QUICK],
        ["profile", "--runs", "1"],
        ["compare", "-d", "emu"],
    ],
    ids=" ".join,
)
def test_names_stay_text_in_the_terminal(calrt, save_model, arguments):
    name = "<script>[red]:smile:[/]\x1b[2J\n\u202e"
    node = helper.make_node("Neg", [name], [f"{name}y"], name=name)
    model = save_model(graph_model([node], {name: np.ones(2, np.float32)}, [f"{name}y"]))
    finished = calrt.attempt(*arguments, model)
    assert r"<script>[red]:smile:[/]\x1b[2J\n\u202e" in (finished.out or finished.err)
    assert not {"\x1b", "\u202e"} & set(finished.out + finished.err)


def test_a_report_fits_a_terminal_of_80_columns(calrt, monkeypatch):
    report = json.loads((Path(__file__).parents[1] / "bench" / "report_v1.json").read_text())
    report["results"][0]["device"] = "onnxruntime:0"
    Path("report.json").write_text(json.dumps(report))
    for variable, value in {"TTY_COMPATIBLE": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(variable, value)
    rows = [line.split() for line in calrt("report", "report.json").splitlines()]
    assert ["onnxruntime:0", "250", "1.00", "2.00", "4.00"] in [row[:5] for row in rows]


def test_the_first_compile_is_announced_once(capsys):
    with terminal.progress("Loading"):
        for _ in range(3):
            logging.getLogger("calrt_async.kernels").info("compiling")
    out, err = capsys.readouterr()
    assert (out, err.count("Compiling kernels")) == ("", 1)


def test_a_hub_model_is_fetched_with_its_external_data(calrt, tmp_path, monkeypatch):
    hub, cache = tmp_path / "hub", tmp_path / "cache"
    for folder in (hub, cache):
        (folder / "onnx").mkdir(parents=True)
    model = parse_model("g () => (int64[2] y) { y = Neg(w) }", w=np.int64([4, 5]))
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model, hub / "onnx" / "m.onnx", **external)

    def download(repository, file, revision):
        assert (repository, revision) == ("owner/repo", "v2")
        (cache / file).write_bytes((hub / file).read_bytes())
        return cache / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    ran = calrt.json("run", "hf://owner/repo@v2/onnx/m.onnx")
    assert ran["outputs"][0]["first"] == [-4, -5]
    assert "cannot fetch 'no.onnx'" in calrt.refusal("run", "hf://owner/repo@v2/no.onnx")
