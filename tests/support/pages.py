"""Runs the code on a page of the docs, of today or of an earlier release."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from calrt_async import demo

ROOT = Path(__file__).parents[2]

# Runs a page as one program that may use `await` at the top level.
RUNNER = """
import ast, asyncio, sys
result = eval(compile(sys.stdin.read(), "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
if result is not None:
    asyncio.run(result)
"""


def code(page, language="python"):
    """The blocks fenced as `language`. Those fenced as `py` are fragments."""
    text = page.read_text(encoding="utf-8")
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def run_page(page, folder, env=None):
    shutil.copy(demo.MODEL, folder / "model.onnx")
    command = [sys.executable, "-X", "utf8", "-c", RUNNER]
    done = subprocess.run(
        command, input=code(page), cwd=folder, env=env, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_readme(page, folder):
    try:
        for file in ("onnx/model.onnx", "tokenizer.json"):
            hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    except OSError as error:
        pytest.skip(f"cannot fetch MiniLM: {error}")
    assert run_page(page, folder).strip() == "(384,)"
