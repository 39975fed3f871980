import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.models import node_model

# Locks every later mapping as its pages are touched, so that madvise refuses to drop them.
SCRIPT = """
import ctypes, os, resource, sys
import numpy as np
import calrt_async as calrt
limited = os.geteuid() and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY
if limited or ctypes.CDLL(None).mlockall(2 | 4):
    sys.exit(77)
assert (calrt.infer_sync(sys.argv[1], np.float32([1]))["y"] == 3).all()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's flags for mlockall")
def test_a_process_that_locks_its_memory_can_load(tmp_path):
    weights = {"w": np.full(2 << 20, 2, np.float32)}
    model = node_model("Add", {"x": np.float32([1])}, constants=weights)
    model.graph.node[0].output[0] = model.graph.output[0].name = "y"
    onnx.save(model, tmp_path / "m.onnx")
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "m.onnx"], capture_output=True)
    if done.returncode == 77:
        pytest.skip("this user may not lock memory")
    assert done.returncode == 0, done.stderr.decode()
