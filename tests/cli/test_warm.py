import json
import os
import stat
import subprocess
import sys

import pytest

from calrt_async.kernels.target import level

ADD = "g (float[N, M] x, float[N, K] y) => (float[N, M] z) { z = Add(x, y) }"
NEGATE = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
SERVICE = """
import sys, numpy as np, calrt_async
from llvmlite import binding
features = binding.get_host_cpu_features()
features.update(sha=not features.get("sha"))
binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: "another"
x = np.ones((3, 5), np.float32)
assert (calrt_async.infer_sync("model.onnx", {"x": x, "y": x[:, :1]})["z"] == 2).all()
print("numba" in sys.modules)
"""


def python(*arguments, cache="cache", **settings):
    environment = os.environ | {"CALRT_CACHE_DIR": cache, **settings}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, umask=0o022
    )


@pytest.mark.usefixtures("calrt")
@pytest.mark.parametrize("settings", [{}, {"CALRT_CPU_LEVEL": "generic"}], ids=["own", "lower"])
def test_another_cpu_of_the_level_compiles_nothing(save_model, tmp_path, settings):
    save_model(ADD)
    done = python("-m", "calrt_async.cli", "warm", "model.onnx", "--json", **settings)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["level"] == settings.get("CALRT_CPU_LEVEL", level())
    files = list((tmp_path / report["folder"]).glob("*.o"))
    assert len(files) == report["kernels"]
    if os.name == "posix":
        assert all(x.stat().st_mode & stat.S_IROTH for x in (*files, files[0].parent))
    assert python("-c", SERVICE, **settings).stdout == "False\n"


@pytest.mark.usefixtures("calrt")
def test_a_cache_that_cannot_be_written_is_an_error(save_model):
    save_model(NEGATE)
    done = python("-m", "calrt_async.cli", "warm", "model.onnx", cache="model.onnx/cache")
    assert (done.returncode, done.stdout) == (1, "")
    assert "set CALRT_CACHE_DIR" in done.stderr


def test_takes_every_model_on_every_device(calrt, save_model):
    calrt("compile", save_model(NEGATE, "a.onnx"), save_model(ADD, "b.onnx"), "-o", "both.calbin")
    report = calrt.json("warm", "both.calbin", save_model(NEGATE, "c.onnx"), "-d", "xg,emu")
    assert [tuple(x.values()) for x in report["models"]] == [
        (name, device) for device in ("xg:0", "emu:0") for name in "abc"
    ]


def test_refuses_a_level_that_this_cpu_lacks(calrt, save_model, monkeypatch):
    monkeypatch.setenv("CALRT_CPU_LEVEL", "fastest")
    assert "this CPU's levels are generic" in calrt.refusal("warm", save_model(NEGATE))
