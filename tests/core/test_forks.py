"""A child that is forked in the middle of a load can load models of its own."""

import os
import subprocess
import sys

import pytest

from tests.support.models import parse_model

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# A loading thread is held inside the named function until a fork has begun.
SCRIPT = """
import os, signal, sys, threading
import numpy as np
from calrt_async import Runtime

path, file, function = sys.argv[1:]
reached, forking = threading.Event(), threading.Event()

def hold(frame, event, argument):
    code = frame.f_code
    if code.co_name == function and code.co_filename.endswith(file) and not reached.is_set():
        reached.set()
        forking.wait()

def works():
    with Runtime(threads=1) as runtime:
        return runtime.load_sync(path).infer_sync(np.float32([-1, 2]))["y"].tolist() == [0, 2]

threading.settrace(hold)
answers = []
thread = threading.Thread(target=lambda: answers.append(works()))
thread.start()
assert reached.wait(60)
threading.settrace(None)
os.register_at_fork(before=forking.set)
if not (child := os.fork()):
    signal.alarm(60)
    for _ in range(8):  # use up the lost threads' ids, with which a new one would own their locks
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    os._exit(0 if works() else 1)
assert os.waitpid(child, 0)[1] == 0
thread.join()
assert answers == [True]
"""


@pytest.mark.parametrize(
    ("file", "function"),
    [
        ("onnx/helper.py", "<module>"),
        ("numba/core/dispatcher.py", "<module>"),
        ("numba/core/lowering.py", "lower"),
        ("llvmlite/binding/executionengine.py", "finalize_object"),
        ("core/atomic_files.py", "atomic_writer"),  # holding the cache's file lock
    ],
)
def test_a_child_forked_during_a_load_can_load(tmp_path, file, function):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "m.onnx", file, function],
        env=os.environ | {"CALRT_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Exception ignored" not in done.stderr
