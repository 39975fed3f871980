"""A short, seeded stretch of each campaign. docs/limits.md has the commands for long ones."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("target", "cases"),
    [
        *[("onnx_reader", 1200), ("calbin", 400), ("xgdb", 400), ("engine", 250)],
        *[("operators", 300), ("generator_folder", 40), ("encoder_folder", 80)],
        *[("tokenizer", 600), ("chat_template", 150)],
        *[("report", 30), ("input_set", 300), ("flags", 200)],
    ],
)
def test_only_typed_errors_come_out(target, cases):
    command = [sys.executable, "-m", "tests.fuzz.campaign", target, "--cases", str(cases)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # Damage that is always refused, or never, would be testing nothing.
    accepted, refused = map(int, re.search(r"(\d+) accepted, (\d+) refused", done.stdout).groups())
    assert min(accepted, refused) > cases // 20
