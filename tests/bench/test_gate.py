"""The gate and the comparisons, on made-up turns from a host whose speed drifts."""

from pathlib import Path

import attrs
import numpy as np
import pytest

from calrt_async.bench import rates
from calrt_async.bench.deviation import Deviation
from calrt_async.bench.differences import ties
from calrt_async.bench.gate import Gate
from calrt_async.bench.report import Turn, read_report
from calrt_async.bench.turns import schedule

OLD = read_report(Path(__file__).with_name("report_v1.json"))
XG, BROKEN, REFUSED = OLD.results


def measured(seed, *, device=1.0, host=1.0, load=1.0, noise=0.07, count=20, **fields):
    """`device` and `host` are factors on time. A `load` of 0 leaves the host idle."""
    rng = np.random.default_rng(seed)
    runs = []
    for run in XG.scenarios[:2]:
        hosts = host * rng.lognormal(0, 0.15, count)
        times = device * hosts ** (load * rng.uniform(0.65, 0.95)) * rng.lognormal(0, noise, count)
        turns = [
            Turn(requests=9, figures={"p50": t / 1e3, "throughput": 250 / t}, yardstick=h)
            for t, h in zip(times, hosts, strict=True)
        ]
        runs.append(attrs.evolve(run, turns=tuple(turns), host_load=load))
    result = attrs.evolve(XG, scenarios=(*runs, XG.scenarios[2]), **fields)
    return attrs.evolve(OLD, results=(result,))


def failures(report, **gate):
    return " ".join(check.text for check in Gate(**gate).check(report) if not check.passed)


@pytest.mark.parametrize("load", [1.0, 0.0])
@pytest.mark.parametrize("host", [0.7, 1.0, 1.4])
def test_a_slower_device_fails_and_a_slower_host_does_not(host, load):
    for seed in range(0, 40, 2):
        baseline = measured(seed, load=load)
        assert not failures(measured(seed + 1, host=host, load=load), baseline=baseline)
        slowed = measured(seed + 1, device=1.3, host=host, load=load)
        assert "5% is allowed" in failures(slowed, baseline=baseline)
        assert not failures(slowed, baseline=baseline, allowance=0.5)


def test_noise_excuses_a_small_excess_but_not_any():
    assert not failures(measured(1, device=1.07, noise=0.2), baseline=measured(0))
    assert "too noisy" in failures(measured(1, device=3, noise=1, count=3), baseline=measured(0))


def test_version_1_serves_as_a_baseline():
    assert not failures(measured(0), baseline=OLD, named=True)
    assert "5% is allowed" in failures(measured(0, device=1.5), baseline=OLD, named=True)
    assert "was not measured" in failures(measured(0), baseline=OLD)


def test_modelled_time_is_held_to_the_allowance_exactly():
    def modelled(seconds):
        run = attrs.evolve(XG.scenarios[0], modelled=seconds)
        return attrs.evolve(OLD, results=(attrs.evolve(XG, scenarios=(run,)),))

    assert not failures(modelled(1.05), baseline=modelled(1.0))
    assert "modelled time: +6%" in failures(modelled(1.06), baseline=modelled(1.0))


def test_work_that_left_the_device_is_a_regression():
    def sharing(share):
        return measured(0, device_share=share)

    assert "fell from 100.0% to 0.0%" in failures(sharing(0.0), baseline=sharing(1.0))
    assert not failures(sharing(0.95), baseline=sharing(1.0))
    assert not failures(sharing(1.0), baseline=sharing(0.5))
    assert not failures(sharing(0.5), baseline=sharing(None))


def test_an_error_comes_with_the_share_of_work_behind_it():
    report = measured(0, variant="a=1", error=Deviation(relative=0.0), device_share=0.0)
    (check,) = Gate(max_error=0.1).check(report)
    assert check.text.endswith("with 0.0% of the work on the device")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "other.onnx"}, "another model"),
        ({"model_digest": "b"}, "another model"),
        ({"inputs": ()}, "other inputs"),
        ({"inputs_digest": "b"}, "other values"),
        ({"results": (REFUSED,)}, "no device in common"),
        ({"results": (attrs.evolve(XG, variant="a=1"),)}, "no device in common"),
    ],
)
def test_a_baseline_that_checks_nothing_fails(changes, words):
    report = attrs.evolve(measured(0), model_digest="a", inputs_digest="a")
    assert words in failures(report, baseline=attrs.evolve(measured(0), **changes))


@pytest.mark.parametrize(
    ("fields", "gate", "words"),
    [
        ({"error": Deviation(relative=0.2)}, {"max_error": 0.1}, "0.2 is over 0.1"),
        ({"error": Deviation(mismatch="other strings")}, {"max_error": 9}, "other strings"),
        ({"has_nan": True}, {"max_error": 9}, "NaN"),
        ({}, {"max_p99": 0.003}, "4.00 ms, over 3 ms"),
        ({}, {"max_p99": 9, "at_rate": True}, "7 requests were given up"),
    ],
)
def test_a_missed_limit_says_why(fields, gate, words):
    assert words in failures(measured(0, **fields), **gate)


def test_only_a_device_that_was_expected_has_to_run():
    report = attrs.evolve(OLD, results=(XG, REFUSED))
    assert not failures(report, named=True)
    assert not failures(report, max_p99=0.004)
    assert "does not fit" in failures(report, max_p99=0.004, named=True)
    assert "was lost" in failures(OLD, max_p99=9)
    assert "no device" in failures(attrs.evolve(OLD, results=(REFUSED,)), max_p99=9)


def test_devices_that_are_alike_cannot_be_told_apart():
    speeds = {"a": 1, "slow": 2, "b": 1, "c": 1}
    runs = [
        (name, measured(seed, device=speed).results[0].scenarios[0])
        for seed, (name, speed) in enumerate(speeds.items())
    ]
    assert [sorted(group) for group in ties(runs, "p50")] == [["a", "b", "c"]]


def test_the_search_closes_in_on_the_rate_of_a_known_queue():
    # In M/M/1 at 100 a second, p99 is ln(100) / (100 - rate).
    trials = []
    for _ in range(rates.TRIALS):
        rate = rates.next_rate(trials, 0.2, 100)
        latency = attrs.evolve(XG.scenarios[0].latency, p99=np.log(100) / (100 - rate))
        trials.append(attrs.evolve(XG.scenarios[0], offered_rate=rate, latency=latency))
    assert 0 <= 100 - np.log(100) / 0.2 - rates.conclude(trials, 0.2).rate < 100 / 64


def test_few_turns_are_spread_among_many():
    rounds = list(schedule({"fast": 6, "slow": 3}))
    assert [len(keys) for keys in rounds] == [1, 2] * 3
