"""What concerns a whole process: the redirection, the thread budget, forks and the exit."""

import os
import subprocess
import sys

import pytest

from tests.support.both_engines import COUNTER

START = """
import importlib.util, os, sys, threading
import numpy as np
import calrt_async, calrt_async.ort as ort

model = sys.stdin.buffer.read()
def count(session, n):
    return session.run(None, {"n": np.array(n)})[0].item()
"""


def run(program):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", START + program]
    done = subprocess.run(command, input=COUNTER, capture_output=True, timeout=200)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode().split()


def test_a_redirected_library_finds_the_same_classes_by_every_path():
    assert run("""
sys.modules["onnxruntime"] = ort
import onnxruntime.capi.onnxruntime_pybind11_state
from onnxruntime.capi._pybind_state import NoSuchFile, SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

assert importlib.util.find_spec("onnxruntime")
assert (InferenceSession, SessionOptions) == (ort.InferenceSession, ort.SessionOptions)
assert onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile is NoSuchFile
try:
    InferenceSession("absent.onnx")
except NoSuchFile:
    print("caught")
""") == ["caught"]


def test_sessions_share_one_budget_and_the_exit_stops_their_runs():
    assert run("""
ort.set_global_thread_pool_sizes(3, 1)
options = ort.SessionOptions()
options.intra_op_num_threads = 8
sessions = [ort.InferenceSession(model, options) for _ in range(3)]
print(sum(thread.name.startswith("calrt-worker") for thread in threading.enumerate()))
ort.set_global_thread_pool_sizes(3, 3)
try:
    ort.set_global_thread_pool_sizes(1, 1)
except calrt_async.InputError:
    print("late")
for session in sessions:
    session.run_async(None, {"n": np.array(2**62)}, lambda *_: None, None)
""") == ["3", "late"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_uses_its_parents_session():
    assert run("""
session = ort.InferenceSession(model)
count(session, 1)
if not os.fork():
    done = threading.Event()
    session.run_async(None, {"n": np.array(2)}, lambda *_: done.set(), None)
    print(done.wait(100), count(session, 100_000), flush=True)
    os._exit(0)
print(os.wait()[1], count(session, 5))
""") == ["True", "100000.0", "0", "5.0"]
