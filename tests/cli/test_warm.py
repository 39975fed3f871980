import json
import os
import stat
import subprocess
import sys

import pytest

from calrt_async.kernels.target import level
from tests.support.decoders import write_folder
from tests.support.embedders import write_encoder_folder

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
TEXT_SERVICE = """
import asyncio, sys, calrt_async
async def main():
    async with calrt_async.Runtime() as runtime:
        generator = await runtime.load_generator("chat", file="b.onnx")
        embedder = await runtime.load_embedder("vectors", file="b.onnx", pooling="cls")
        prompts = [[5] * length for length in (1, 2, 7, 30)]
        await generator.generate(prompts[-1], max_tokens=3)
        await asyncio.gather(*(generator.generate(each, max_tokens=8) for each in prompts))
        await embedder.embed(["a", "b", "the sea", "salt"] * 4)
asyncio.run(main())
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


@pytest.mark.usefixtures("calrt")
def test_text_models_compile_nothing_after_their_folders_are_warmed(tmp_path):
    for file in ("a.onnx", "b.onnx"):
        write_folder(tmp_path / "chat", file=file)
    write_encoder_folder(tmp_path / "vectors", modules=[], file="b.onnx")  # It names no pooling.
    done = python("-m", "calrt_async.cli", "warm", "chat", "vectors", "--file", "b.onnx", "--json")
    assert done.returncode == 0, done.stderr
    assert [each["model"] for each in json.loads(done.stdout)["models"]] == ["chat", "vectors"]
    later = python("-c", TEXT_SERVICE)
    assert later.stdout == "False\n", later.stderr


def test_refuses_an_option_that_applies_to_no_source(calrt, save_model):
    assert "--file is for a text" in calrt.refusal("warm", save_model(NEGATE), "--file", "a.onnx")
    assert "--name is for a model's file" in calrt.refusal("warm", ".", "--name", "a")


def test_refuses_a_level_that_this_cpu_lacks(calrt, save_model, monkeypatch):
    monkeypatch.setenv("CALRT_CPU_LEVEL", "fastest")
    assert "this CPU's levels are generic" in calrt.refusal("warm", save_model(NEGATE))
