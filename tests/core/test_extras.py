import subprocess
import sys

import pytest

COMMAND = "from calrt_async.cli import main; sys.exit(main({!r}.split()))"
# It is still what callers catch for an optional import.
IMPORT = "try: import calrt_async.{}\nexcept ModuleNotFoundError as error: sys.exit(str(error))"


@pytest.mark.parametrize(
    ("missing", "program", "extra"),
    [
        ("huggingface_hub", COMMAND.format("run hf://owner/repo/model.onnx"), "hub"),
        ("uvicorn", COMMAND.format("serve model.onnx"), "serve"),
        ("tokenizers", COMMAND.format("warm ."), "text"),
        ("starlette", IMPORT.format("serve"), "serve"),
        ("ray", IMPORT.format("serve.ray"), "ray"),
        ("pytest", IMPORT.format("kit"), "kit"),
    ],
)
def test_an_absent_extra_is_named(missing, program, extra, tmp_path):
    command = [sys.executable, "-c", f"import sys; sys.modules[{missing!r}] = None\n{program}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"pip install 'calrt-async[{extra}]'" in line
