import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

from calrt_async.compiler import weights
from calrt_async.compiler.draft import Packed, Scope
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
    constants = {"w": np.full(2 << 20, 2, np.float32)}
    model = node_model("Add", {"x": np.float32([1])}, constants=constants)
    model.graph.node[0].output[0] = model.graph.output[0].name = "y"
    onnx.save(model, tmp_path / "m.onnx")
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "m.onnx"], capture_output=True)
    if done.returncode == 77:
        pytest.skip("this user may not lock memory")
    assert done.returncode == 0, done.stderr.decode()


def packed_by_two_threads(monkeypatch, fill):
    """A scope of two packed constants, each of which waits until the other is being written."""
    monkeypatch.setattr(weights, "available_cpus", lambda: 2)
    monkeypatch.setattr(weights, "_BYTES_FOR_A_THREAD", 1)
    both = threading.Barrier(2, timeout=60)

    def packed(source):
        return Packed(source.dtype, source.size, [source], lambda y: (both.wait(), fill(y, source)))

    return Scope(packed={name: packed(np.arange(n) + n) for name, n in {"a": 3, "b": 9}.items()})


def test_threads_fill_one_block(monkeypatch):
    block, _ = weights.gather_weights(packed_by_two_threads(monkeypatch, np.copyto), "ab")
    assert block.view(np.int64).tolist() == [3, 4, 5, *[0] * 5, *range(9, 18), *[0] * 7]


def test_a_failure_in_another_thread_fails_the_load(monkeypatch):
    caller = threading.current_thread()

    def fill(out, source):
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        weights.gather_weights(packed_by_two_threads(monkeypatch, fill), "ab")
