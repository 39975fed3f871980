import os
import re
import subprocess
import sys

import pytest

# The user's own function must keep its settings.
SCRIPT = """
import hashlib, numba
from llvmlite.binding import ObjectFileRef
from calrt_async.kernels.native.build import compile_object

def own():
    function = numba.njit(lambda x: x + 1)
    return function(1), hasattr(function, "py_func"), numba.config.OPT, numba.config.BOUNDSCHECK

before = own()
names = ("runner.assist", "movement.pack", "rows.softmax")
kernels = [compile_object(name, (), "kernel") for name in names]
assert own() == before
files = [ObjectFileRef.from_data(kernel) for kernel in kernels]
code = b"".join(x.data() for file in files for x in file.sections() if x.is_text())
assert code
print("hash", hashlib.sha256(code).hexdigest())
"""


def code_hash(**settings):
    environment = os.environ | {f"NUMBA_{name}": value for name, value in settings.items()}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return re.findall(r"hash (\w+)", done.stdout)[0]


@pytest.fixture(scope="module")
def usual():
    return code_hash()


@pytest.mark.parametrize(
    "settings",
    [
        {"DISABLE_JIT": "1", "BOUNDSCHECK": "1", "DEBUG_JIT": "1"},
        {"OPT": "0", "DEBUGINFO": "1", "EXTEND_VARIABLE_LIFETIMES": "1"},
        {"OPT": "max", "LOOP_VECTORIZE": "0", "SLP_VECTORIZE": "1", "ENABLE_AVX": "0"},
    ],
    ids="+".join,
)
def test_settings_meant_for_other_code_change_no_kernel(usual, settings):
    assert code_hash(**settings) == usual
