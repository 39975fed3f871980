"""`calrt bench` beyond its three scenarios, and `calrt report` on several files."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.decoders import write_folder

QUICK = ("--duration", "0.01", "--rate", "1000")
NEGATE = "g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }"
VERSION_1 = Path(__file__).parents[1] / "bench" / "report_v1.json"


@pytest.fixture
def two_convolutions(save_model):
    text = "g (float[1,4,H,W] x) => (float[1,12,H,W] y) { a = Conv(x, v) y = Conv(a, w) }"
    rng = np.random.default_rng(0)
    v, w = (rng.normal(size=(n, 4, 1, 1)).astype("f4") for n in (4, 12))
    return save_model(text, v=v, w=w)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-regression", "5"], "needs a --baseline"),
        (["--max-error", "nan"], "0 or more"),
        (["--baseline", "absent.json"], "absent.json"),
        (["--baseline", VERSION_1, "-o", VERSION_1], "already uses"),
        (["--sweep-concurrency", "1,0"], "whole numbers"),
        (["--sweep-batch", "2"], "no input has an open first axis"),
        (["--vary", "lanes=1,2"], "BACKEND.KEY"),
        (["--vary", "pcie_sim.lanes=1,3"], "lanes"),
        (["--vary", "pcie_sim.lanes=1,2", "-d", "xg"], "no device of that backend"),
        (["--host-node", "absent"], "no node matches"),
        (["--new-tokens", "4"], "generator"),
        (["--input-set", "x.npy"], "give every input"),
    ],
)
def test_a_mistake_is_found_before_measuring(calrt, echo, flags, words):
    np.save("x.npy", np.ones(2, np.float32))
    assert words in calrt.refusal("bench", echo("float[2]"), "-i", "x.npy", *flags)


def test_settings_side_by_side_with_a_sweep_and_a_search(calrt, save_model):
    vary = ("-d", "pcie_sim", "--vary", "pcie_sim.count=1,2", "--vary", "pcie_sim.slots=1")
    sweep = ("--sweep-batch", "1,4096", "--sweep-concurrency", "2", "--rate-for-p99", "1e6")
    report = calrt.json("bench", save_model(NEGATE), *QUICK, *vary, *sweep, "--html", "a.html")
    one, two = report["results"]
    assert (one["device"], one["variant"]) == ("pcie_sim:0", "count=1 slots=1")
    assert (two["device"], two["variant"]) == ("pcie_sim", "count=2 slots=1")
    for cards, result in enumerate((one, two), 1):
        busy, (small, large) = result["scenarios"][1], result["sweep"]
        assert busy["modelled_throughput"] == pytest.approx(cards / busy["modelled"])
        assert (small["batch"], large["batch"], large["concurrency"]) == (1, 4096, 2)
        assert large["modelled"] > small["modelled"]
        # The search starts half-way to the best closed loop, whichever that was on this host.
        capacity = max(each["throughput"] for each in result["scenarios"][:2])
        trials = result["highest_rate"]["trials"]
        offered = [each["offered_rate"] for each in trials]
        assert pytest.approx(capacity / 2) in offered
        assert max(offered) < capacity
        answered = [each["offered_rate"] for each in trials if not each["unfinished"]]
        assert result["highest_rate"]["rate"] == max(answered, default=None)
        assert result["loading"]["device_bytes"] > 0
    assert Path("a.html").read_text().count("<polyline") == 6


def test_error_is_the_worst_of_a_set_and_the_gate_names_it(calrt, two_convolutions):
    rng = np.random.default_rng(1)
    requests = {name: rng.normal(size=(1, 4, 5, 5)).astype("f4") for name in ("a", "b", "c")}
    np.savez("set.npz", **requests)
    Path("set").mkdir()
    Path("set/._a.npy").write_bytes(b"\0\5\x16\7")
    errors = {}
    for name, x in requests.items():
        np.save(f"set/{name}.npy", x)
        (alone,) = calrt.json("compare", two_convolutions, "-i", f"set/{name}.npy", "-d", "zynqmp")[
            "devices"
        ]
        errors[name] = alone["outputs"]["y"]["relative"]
    worst = max(errors, key=errors.get)

    bench = ("bench", two_convolutions, *QUICK, "-d", "zynqmp", "--input-set")
    (result,) = calrt.json(*bench, "set", "--max-error", "0.5")["results"]
    assert result["error"]["relative"] == pytest.approx(errors[worst])
    finished = calrt.attempt(*bench, "set.npz", "--max-error", errors[worst] * 0.99)
    assert finished.status == 1
    assert f"on set.npz[{worst}] is over" in finished.err.splitlines()[-1]


def test_an_input_is_either_shared_or_in_the_set(calrt, save_model):
    model = save_model("g (float[1] a, float[1] b) => (float[1] y) { y = Add(a, b) }")
    Path("both.json").write_text('{"a": [1], "b": [2]}')
    refusal = calrt.refusal("bench", model, "--input-set", "both.json", "-i", "b=both.json")
    assert "['b'], which --inputs or --input gives already" in refusal


def test_a_change_in_modelled_time_comes_with_the_share_of_work(calrt, two_convolutions):
    bench = ("bench", two_convolutions, *QUICK, "--shape", "1,4,3,3", "-d", "zynqmp")
    calrt(*bench, "-o", "a.json")
    gated = calrt.attempt(*bench, "--host-node", "a", "--baseline", "a.json", "-o", "b.json")
    for text in (gated.out, calrt("report", "a.json", "b.json")):
        (line,) = (x for x in text.splitlines() if "modelled time" in x)
        assert "75.0% on device, was 100.0%" in line


def test_the_share_of_work_is_counted_at_the_real_shapes(calrt, two_convolutions):
    flags = ("--shape", "1,4,3,3", "-d", "zynqmp", "--host-node", "a", "-o", "a.json")
    assert calrt("bench", two_convolutions, *QUICK, *flags).count("75.0%") == 2
    assert json.loads(Path("a.json").read_text())["results"][0]["device_share"] == 0.75


def test_a_baseline_gates_and_report_shows_the_difference(calrt, save_model):
    bench = ("bench", save_model(NEGATE), *QUICK, "-d", "usb_sim", "--shape", "N=4096")
    calrt(*bench, "-o", "<b>.json")
    calrt(*bench, "--baseline", "<b>.json", "--max-regression", "1e6")
    slow = calrt.attempt(*bench, "--baseline", "<b>.json", "--set", 'usb_sim.mode="2.0"', "-o", "c")
    assert slow.status == 1 and "modelled time: +" in slow.err.splitlines()[-1]
    assert "other values" in calrt.attempt(*bench, "--baseline", "<b>.json", "--seed", "1").err

    found = calrt.json("report", "<b>.json", "c", "--html", "both.html")["differences"]
    (modelled,) = (x for x in found if x["figure"] == "modelled")
    assert (modelled["verdict"], modelled["slowdown"]) == (
        "slower",
        modelled["after"] / modelled["before"],
    )
    assert "<b>.json" not in Path("both.html").read_text()
    assert "another model" in calrt("report", VERSION_1, "c")


def test_nan_on_every_device_does_not_pass_for_agreement(calrt, echo):
    np.save("x.npy", np.float32([1, np.nan]))
    bench = ("bench", echo("float[2]"), *QUICK, "-i", "x.npy", "-d", "emu")
    calrt(*bench)
    finished = calrt.attempt(*bench, "--max-error", "1")
    assert finished.status == 1 and "NaN" in finished.err


def test_a_generator_has_a_first_token_time_and_a_token_rate(calrt, tmp_path):
    write_folder(tmp_path / "tiny")
    flags = ("-d", "xg", "--duration", "0.01", "--prompt-tokens", "6", "--new-tokens", "4")
    shown = calrt("bench", "tiny", *flags, "-c", "2", "-o", "a.json", "--html", "a.html")
    assert "first token" in shown and "tokens/s" in shown
    single, _ = json.loads(Path("a.json").read_text())["results"][0]["scenarios"]
    assert 0 < single["first_token"] < single["latency"]["max"]
    assert single["token_rate"] > 3 / single["latency"]["max"]
    assert "not for a generator" in calrt.refusal("bench", "tiny", "--max-error", "1")


def test_no_rate_is_tried_for_a_limit_that_one_request_misses(calrt, save_model):
    finished = calrt.attempt(
        "bench", save_model(NEGATE), *QUICK, "-d", "xg", "--rate-for-p99", 1e-6
    )
    assert finished.status == 0 and "trial 1" not in finished.err
