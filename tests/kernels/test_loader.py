import os
import subprocess
import sys

import pytest

# Packs a matrix with a kernel, then says whether numba was needed for it.
SCRIPT = """
import sys
import numpy as np
from calrt_async.kernels.packing import pack_floats
from calrt_async.kernels.target import target
out = np.empty((3, target().lanes), np.float32)
pack_floats(out.ravel(), np.float32([[1, 2, 3], [4, 5, 6]]))
assert out[:, :2].tolist() == [[1, 4], [2, 5], [3, 6]]
print("compiled" if "numba" in sys.modules else "loaded")
"""


def run(cache, count=1, *, before="", **settings):
    environment = os.environ | {"CALRT_CACHE_DIR": str(cache), **settings}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", before + SCRIPT],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(count)
    ]
    return sorted(process.communicate()[0].strip() for process in processes)


def test_one_process_compiles_and_a_damaged_file_is_made_again(tmp_path):
    assert run(tmp_path, 3) == ["compiled", "loaded", "loaded"]
    (stored,) = tmp_path.rglob("*.o")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert run(tmp_path) == ["compiled"]
    assert run(tmp_path) == ["loaded"]


def test_works_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file" / "cache") == ["compiled"]


def test_a_sound_file_in_the_wrong_place_is_made_again(tmp_path):
    run(tmp_path / "portable", NUMBA_CPU_NAME="generic")
    (for_another_cpu,) = (tmp_path / "portable").rglob("*.o")
    other = "from calrt_async.kernels.loader import kernel; kernel('rows.softmax')"
    run(tmp_path / "own", before=other)
    stored, another_kernel = sorted((tmp_path / "own").rglob("*.o"))
    for wrong in (another_kernel, for_another_cpu):
        stored.write_bytes(wrong.read_bytes())
        assert run(tmp_path / "own") == ["compiled"]

    content = another_kernel.read_bytes()
    stored.unlink()
    stored.symlink_to(another_kernel)
    assert run(tmp_path / "own") == ["compiled"]
    assert another_kernel.read_bytes() == content


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_failed_write_leaves_nothing(tmp_path):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run(tmp_path, before=full_disk, PYTHONDONTWRITEBYTECODE="1") == ["compiled"]
    assert [x for x in tmp_path.rglob("*") if x.is_file() and x.suffix != ".lock"] == []
