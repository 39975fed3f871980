"""The plugin tutorial is followed to the letter, and the hook reference is complete."""

import inspect
import re
from pathlib import Path

from calrt_async import backend
from calrt_async.backend import hookspecs
from tests.kit.installing import install, run_python

DOCS = Path(__file__).parents[2] / "docs"


def tutorial_code(language, until="## The conformance kit"):
    text, _ = (DOCS / "plugins.md").read_text(encoding="utf-8").split(until)
    return "\n\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def follow_tutorial(tmp_path, **how_far):
    project = tmp_path / "calrt-abacus"
    project.mkdir()
    (project / "pyproject.toml").write_text(tutorial_code("toml"))
    (project / "calrt_abacus.py").write_text(tutorial_code("python", **how_far))
    (tmp_path / "test_abacus.py").write_text(tutorial_code("py"))
    return install(project, tmp_path / "site")


def test_the_tutorials_plugin_passes_the_kit_and_fails_it_once_broken(tmp_path):
    installed = follow_tutorial(tmp_path, until="## 8. Complete by callback")
    result = run_python("-m", "pytest", "-v", "test_abacus.py", env=installed, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    for test in ("answers_are_right[matmul]", "stops_a_running_request", "device_is_given_back"):
        assert f"{test} PASSED" in result.stdout
    assert "slots_is_real PASSED" in result.stdout
    assert "answers_are_right[conv] SKIPPED" in result.stdout

    module = tmp_path / "site" / "calrt_abacus.py"
    module.write_text(module.read_text().replace("device.free(address)", "pass"))
    arguments = ["abacus", "--settings", '{"memory_mb": 8}', "-k", "given_back"]
    result = run_python("-m", "calrt_async.kit", *arguments, env=installed, cwd=tmp_path)
    assert result.returncode == 1
    assert "device memory leaked" in result.stdout


def test_the_tutorials_callback_driven_device_passes_the_kit(tmp_path):
    installed = follow_tutorial(tmp_path)
    result = run_python("-m", "pytest", "-v", "test_abacus.py", env=installed, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    for test in ("right[matmul]", "wait_in_submit", "backends_future", "stops_a_running_request"):
        assert f"{test} PASSED" in result.stdout


def test_the_reference_has_every_hook_and_every_name():
    text = (DOCS / "hooks.md").read_text(encoding="utf-8")
    hooks = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("calrt_")}
    for name, hook in hooks.items():
        assert f"`{name}({', '.join(inspect.signature(hook).parameters)})`" in text
    assert [name for name in backend.__all__ if not re.search(rf"`{name}\b", text)] == []
