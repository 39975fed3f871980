import json
import os
import subprocess
import sys

import pytest

from calrt_async.kernels import parallel

# Asks for two small kernels as if they were worth a helper, and reports which it compiled itself.
SCRIPT = """
import json, subprocess, sys, psutil
from calrt_async.kernels import cache, parallel
parallel._HELPER_COST, parallel.available_cpus = 1, lambda: 2
own, helpers, compile_here, start = [], [], cache.Entry._compile, subprocess.Popen
cache.Entry._compile = lambda entry: own.append(entry.name) or compile_here(entry)
subprocess.Popen = lambda *a, **k: helpers.append(start(*a, **k)) or helpers[-1]
{before}
wanted = [("rows.softmax",), ("rows.normalize", True)]
codes = parallel.compile_all(wanted)
assert all(cache.Entry(name).symbol.encode() in codes[name] for name in wanted)
assert not psutil.Process().children()
print(json.dumps([len(helpers), sorted(own)]))
"""
BOTH = ["rows.normalize", "rows.softmax"]


def run(cache, before=""):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(before=before)],
        env=os.environ | {"CALRT_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_a_helper_compiles_what_its_parent_has_not_reached(tmp_path):
    dawdle = """
get = cache.Entry.get_within
cache.Entry.get_within = lambda *arguments: (helpers[0].wait(), get(*arguments))[1]
"""
    assert run(tmp_path, dawdle) == [1, []]


def test_a_helper_that_fails_leaves_the_work_to_its_parent(tmp_path):
    assert run(tmp_path, "parallel.__name__ = 'not_a_module'") == [1, BOTH]


def test_no_helper_starts_where_it_could_store_nothing(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file" / "cache") == [0, BOTH]


@pytest.mark.parametrize(
    ("name", "value"), [("executable", "/usr/bin/uwsgi"), ("executable", None), ("frozen", True)]
)
def test_an_application_is_not_started_as_a_helper(monkeypatch, name, value):
    assert parallel._can_start_python()
    monkeypatch.setattr(sys, name, value, raising=False)
    assert not parallel._can_start_python()
