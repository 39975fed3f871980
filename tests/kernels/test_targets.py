"""Other CPUs: kernels are compiled for each kind, and tested on those that this one can play."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

import calrt_async
from calrt_async.kernels.target import target
from tests.support import every_kernel

TARGETS = {
    "generic": {"NUMBA_CPU_NAME": "generic"},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", TARGETS)
def test_kernels_match_numpy(name):
    if name == "avx2" and target().lanes <= 8:
        pytest.skip("this CPU is no wider than AVX2")
    files = [str(Path(__file__).with_name(file)) for file in ("test_products.py", "test_sweeps.py")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *files],
        env=os.environ | TARGETS[name],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.mark.parametrize("cpu", every_kernel.CPUS)
def test_every_kernel_compiles(cpu):
    command = [sys.executable, "-m", every_kernel.__name__, cpu]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-3000:]


def test_no_factory_is_missed():
    package = Path(calrt_async.__file__).parent
    modules = "|".join(path.stem for path in package.glob("kernels/native/*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    assert set(re.findall(rf'"((?:{modules})\.\w+)"', source)) == set(every_kernel.variants())


@pytest.fixture
def unnamed_cpu(monkeypatch):
    for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"):
        monkeypatch.delenv(name, raising=False)
    features = binding.FeatureMap(avx2=True, f16c=True)
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: features)
    return target.__wrapped__


def test_a_cpu_that_llvm_cannot_name_keeps_its_features(unnamed_cpu):
    assert (unnamed_cpu().lanes, unnamed_cpu().converts_halves) == (8, True)


@pytest.mark.parametrize("name", ["generic", "Generic"])
def test_portable_kernels_use_no_features(unnamed_cpu, monkeypatch, name):
    monkeypatch.setenv("NUMBA_CPU_NAME", name)
    assert (unnamed_cpu().cpu, unnamed_cpu().features) == ("generic", "")


def test_features_that_llvm_cannot_read_count_as_none(unnamed_cpu, monkeypatch):
    def fail():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(binding, "get_host_cpu_features", fail)
    assert unnamed_cpu().features == ""
