"""Other CPUs: kernels are compiled for each kind, and tested on those that this one can play."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

import calrt_async
from calrt_async.errors import InputError
from calrt_async.kernels.target import LEVELS, level, target
from tests.support import every_kernel


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["generic", "avx2"])
def test_kernels_match_numpy(name):
    if name == "avx2" and target().lanes <= 8:
        pytest.skip("this CPU is no wider than AVX2")
    families = (
        "attention",
        "narrow",
        "products",
        "quantization",
        "sweeps",
    )
    files = [str(Path(__file__).with_name(f"test_{family}.py")) for family in families]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *files],
        env=os.environ | {"CALRT_CPU_LEVEL": name},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.mark.parametrize("cpu", [*every_kernel.CPUS, *every_kernel.EXTENSIONS])
def test_every_kernel_compiles(cpu):
    command = [sys.executable, "-m", every_kernel.__name__, cpu]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-3000:]


def test_no_factory_is_missed():
    package = Path(calrt_async.__file__).parent
    modules = "|".join(path.stem for path in package.glob("kernels/native/*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    assert set(re.findall(rf'"((?:{modules})\.\w+)"', source)) == set(every_kernel.variants())


SANDY_BRIDGE = "sse2 sse3 ssse3 sse4.1 sse4.2 cx16 popcnt sahf aes xsave avx"
HASWELL = f"{SANDY_BRIDGE} avx2 bmi bmi2 f16c fma lzcnt movbe"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.fixture
def target_of(monkeypatch):
    """Plays a host with these features, and no settings."""
    for name in ("CALRT_CPU_LEVEL", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"):
        monkeypatch.delenv(name, raising=False)

    def play(features):
        found = binding.FeatureMap({"avx512f": False} | dict.fromkeys(features.split(), True))
        monkeypatch.setattr(binding, "get_host_cpu_features", lambda: found)
        return target.__wrapped__()

    return play


@pytest.mark.parametrize(
    ("features", "name", "lanes"),
    [
        ("sse2", "generic", 4),
        ("neon fp-armv8 sve", "neon", 4),
        (SANDY_BRIDGE.removesuffix("avx"), "sse4", 4),
        (SANDY_BRIDGE, "avx", 4),
        (HASWELL, "avx2", 8),
        (f"{HASWELL} avx512f avx512cd", "avx2", 8),
        (f"{HASWELL} avxvnni", "avx-vnni", 8),
        (SKYLAKE, "avx512", 16),
        (f"{SKYLAKE} avxvnni avx512vnni", "avx512-vnni", 16),
        (f"{SKYLAKE} avx512vnni avx512bf16", "avx512-bf16", 16),
    ],
)
def test_cpus_of_one_level_share_a_target(target_of, features, name, lanes):
    plain = target_of(features)
    assert (level(), plain.lanes) == (name, lanes)
    assert target_of(f"{features} sha gfni sse4a amx-tile") == plain


@pytest.mark.parametrize("name", LEVELS)
def test_a_level_uses_nothing_that_the_host_lacks(target_of, name):
    needed = LEVELS[name][1].replace("+", "").split(",")
    for lacking in needed:
        host = set(needed) - {lacking}
        assert set(re.findall(r"\+([^,]+)", target_of(" ".join(host)).features)) <= host


def test_a_lower_level_can_be_chosen_and_no_other(target_of, monkeypatch):
    haswell = target_of(HASWELL)
    monkeypatch.setenv("CALRT_CPU_LEVEL", "AVX2")
    assert target_of(SKYLAKE) == haswell
    for wrong in ("avx512", "neon", "fast"):
        monkeypatch.setenv("CALRT_CPU_LEVEL", wrong)
        with pytest.raises(InputError, match=r"levels are generic, sse4, avx, avx2$"):
            target_of(HASWELL)


@pytest.mark.parametrize("name", ["generic", "Generic"])
def test_portable_kernels_use_no_features(target_of, monkeypatch, name):
    monkeypatch.setenv("NUMBA_CPU_NAME", name)
    assert (target_of(HASWELL).cpu, target_of(HASWELL).features) == ("generic", "")


def test_numbas_features_are_taken_as_given(target_of, monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2")
    assert target_of(SKYLAKE).features == "+avx2"


@pytest.mark.parametrize(("found", "name"), [(["ASIMDHP"], "neon"), (["ASIMDDP"], "neon-dot")])
def test_an_arm_has_the_features_that_numpy_finds(target_of, monkeypatch, found, name):
    monkeypatch.setattr(binding, "get_process_triple", lambda: every_kernel.ARM)
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": found}})
    assert target_of("crc").features == LEVELS[name][1]


@pytest.mark.usefixtures("target_of")
def test_features_that_llvm_cannot_read_count_as_none(monkeypatch):
    def fail():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(binding, "get_host_cpu_features", fail)
    assert target.__wrapped__().features == ""
