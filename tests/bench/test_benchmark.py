import itertools

import numpy as np
import onnx
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from calrt_async.bench.benchmark import Benchmark, Method
from calrt_async.bench.contender import Entry
from calrt_async.bench.tables import device_table
from calrt_async.bench.workload import Workload
from tests.support.models import parse_model
from tests.support.toy_backend import ToyBackend

pytestmark = pytest.mark.asyncio


@pytest.fixture
def bench(tmp_path):
    path = tmp_path / "negate.onnx"
    onnx.save(parse_model("g (float[3] x) => (float[3] y) { y = Neg(x) }"), path)

    async def run(*backends, reference=None):
        async with calrt.Runtime(plugins=backends, entry_points=False) as runtime:
            workload = Workload(path, {"x": np.float32([1, 2, 2])})
            benchmark = Benchmark(runtime, workload, Method(duration=0.01, rate=2000))
            report = await benchmark.run(
                [Entry(runtime, f"{x.name}:0") for x in backends], reference=reference
            )
            assert [backend.loaded for backend in backends] == [0] * len(backends)
            return report

    return run


async def test_error_is_taken_against_the_reference_and_modelled_time_stays_apart(bench):
    report = await bench(ToyBackend("true"), ToyBackend("off", gain=1.25, modelled=100.0))
    true, off = report.results
    assert report.reference == "true:0"
    assert (true.error.relative, off.error.relative) == (0, pytest.approx(0.25))
    assert [run.name for run in off.scenarios] == ["single", "concurrent", "poisson"]
    assert [run.modelled for run in true.scenarios] == [None] * 3
    assert all(run.modelled == 100 > run.latency.max for run in off.scenarios)


async def test_a_device_that_cannot_run_gets_a_row_and_the_rest_carry_on(bench):
    report = await bench(
        ToyBackend("picky", refusal="no Neg here"),
        ToyBackend("fragile", fail_after=3),
        ToyBackend("good"),
    )
    picky, fragile, _ = (row[-1] for row in device_table(report).rows)
    assert picky.startswith("cannot run") and "no Neg here" in picky
    assert fragile.startswith("failed") and "the toy broke" in fragile
    assert report.reference == "fragile:0"
    assert len(report.results[2].scenarios) == 3


async def test_a_named_reference_is_never_swapped_for_another(bench):
    with pytest.raises(calrt.UnsupportedError, match="no Neg here"):
        await bench(ToyBackend("a"), ToyBackend("b", refusal="no Neg here"), reference="b:0")


async def test_devices_take_turns(bench):
    order = []

    class Logged(ToyBackend):
        @hookimpl
        def calrt_infer(self, configured, request):
            order.append(self.name)
            return super().calrt_infer(configured, request)

    report = await bench(Logged("a"), Logged("b"))
    assert len(list(itertools.groupby(order))) > 12
    for result in report.results:
        single = result.scenario("single")
        assert len(single.turns) >= 3 and all(turn.yardstick > 0 for turn in single.turns)
        assert single.intervals["p50"].low <= single.latency.p50 <= single.intervals["p50"].high
        assert result.loading.seconds > 0
