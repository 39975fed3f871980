"""The programs that release 1.0.0 showed run unchanged. The files under `v1.0.0/` never change.

They are the code blocks of its pages, its examples, and `emu`, which it offered as a template. A
frozen program that is still the same as today's is left to the test of today's.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from calrt_async import cli
from tests.kit.installing import install, run_python
from tests.support.engine import random
from tests.support.models import parse_model
from tests.support.pages import ROOT, check_readme, code, run_page

RELEASED = Path(__file__).with_name("v1.0.0")  # the suffix `.txt` keeps ruff and pytest out
PAGES = sorted((RELEASED / "docs").iterdir())
# `serve` would take a fixed port, and tests/serve runs it. The hub is not always there.
COMMANDS = [
    line
    for line in code(RELEASED / "docs/cli.md.txt", "sh").splitlines()
    if line and "calrt serve" not in line and "hf://" not in line
]
EXAMPLES_BY_TEST = {
    "test_custom_operators.py": ["custom_operators.py"],
    "test_device_examples.py": [
        "classify_photos.py",
        "stream_speech.py",
        "test_app_under_faults.py",
    ],
    "test_onnxruntime_plugin.py": ["calrt-onnxruntime"],
    "test_semantic_search.py": ["semantic_search.py"],
}


def today(frozen):
    return ROOT / frozen.relative_to(RELEASED).with_suffix("")


def skip_if_unchanged(page, *languages):
    now = today(page)
    if now.exists() and all(code(page, each) == code(now, each) for each in languages):
        pytest.skip("the same as today's, which has its own test")


def thaw(folder, target):
    for frozen in (RELEASED / folder).rglob("*.txt"):
        file = target / frozen.relative_to(RELEASED / folder).with_suffix("")
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(frozen, file)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, tmp_path):
    skip_if_unchanged(page, "python")
    run_page(page, tmp_path)


@pytest.mark.download
def test_readme(tmp_path):
    skip_if_unchanged(RELEASED / "README.md.txt", "python")
    check_readme(RELEASED / "README.md.txt", tmp_path)


def test_the_tutorials_plugin_passes_the_kit(tmp_path):
    page, project = RELEASED / "docs/plugins.md.txt", tmp_path / "calrt-abacus"
    skip_if_unchanged(page, "toml", "python", "py")
    project.mkdir()
    (project / "pyproject.toml").write_text(code(page, "toml"))
    (project / "calrt_abacus.py").write_text(code(page))
    (tmp_path / "test_abacus.py").write_text(code(page, "py"))
    env = install(project, tmp_path / "site")
    result = run_python("-m", "pytest", "-v", "test_abacus.py", env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "answers_are_right[matmul] PASSED" in result.stdout


@pytest.mark.parametrize("test", EXAMPLES_BY_TEST)
def test_examples(test, tmp_path):
    """Today's test of an example, moved to where it finds the frozen one instead."""
    files = [
        frozen
        for frozen in (RELEASED / "examples").rglob("*.txt")
        if today(frozen).relative_to(ROOT).parts[1] in EXAMPLES_BY_TEST[test]
    ]
    assert files
    if all(today(f).exists() and today(f).read_bytes() == f.read_bytes() for f in files):
        pytest.skip("the same as today's, which has its own test")
    thaw("examples", tmp_path / "examples")
    moved = tmp_path / "checks" / "examples"
    moved.mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "examples" / test, moved)
    options = ["-q", "-c", "pyproject.toml", "-p", "no:cacheprovider"]
    result = run_python("-m", "pytest", *options, moved, env=None, cwd=ROOT)
    assert result.returncode == 0, result.stdout


def test_the_emu_template_passes_the_kit_and_captures(tmp_path):
    thaw("plugins/emu", tmp_path / "site")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    found = run_python("-c", "import calrt_emu; print(calrt_emu.__file__)", env=env, cwd=tmp_path)
    assert found.stdout.startswith(str(tmp_path)), found.stderr
    result = run_python("-m", "calrt_async.kit", "emu", env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "y (1, 10)" in run_page(RELEASED / "docs/simulators.md.txt", tmp_path, env)


def write_files_for(command):
    """Small stand-ins for the models and inputs that a command names."""
    images = parse_model(
        "g (float[N,3,H,W] x) => (float[N,2,H,W] y) { c = Conv(x, w)  y = Relu(c) }",
        w=random(2, 3, 1, 1),
    )
    images.graph.node[1].name = "/encoder/Relu"
    text = parse_model(
        """g (int64[N,sequence_length] ids, int64[N,sequence_length] mask)
            => (int64[N,sequence_length] y) { y = Mul(ids, mask) }"""
    )
    speech = parse_model(
        "g (float[4] x, int64 sr) => (float[4] y) { f = Cast <to = 1> (sr)  y = Div(x, f) }"
    )
    fixed = onnx.ModelProto.FromString(images.SerializeToString())
    for axis in fixed.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = 8
    if "ids=" in command or "sequence_length" in command:
        onnx.save(text, "model.onnx")
    else:
        onnx.save(images if "--shape" in command else fixed, "model.onnx")
    onnx.save(images, "detector.onnx")
    onnx.save(speech, "silero_vad.onnx")
    for name in ("batch.npz", "sample.npz"):
        np.savez(name, x=random(1, 3, 8, 8))
    np.save("ids.npy", np.int64([[5, 7]]))
    Path("mask.json").write_text("[[1, 0]]")


@pytest.mark.parametrize("command", COMMANDS)
def test_command(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_files_for(command)
    _, *arguments = shlex.split(command, comments=True)
    briefly = ["--duration", "0.05"] if arguments[0] == "bench" else []
    status, printed = cli.main(arguments + briefly), capsys.readouterr()
    assert status == 0 and printed.out, printed.err
    for flag in {"-o", "--html", "--trace"} & set(arguments):
        assert (tmp_path / arguments[arguments.index(flag) + 1]).stat().st_size
