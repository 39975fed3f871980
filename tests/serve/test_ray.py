"""Ray Serve on a local instance. Ray reads its settings at import, so it runs in a child."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import psutil
import pytest

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("ray") is None, reason="needs the `ray` extra"
)


def offline_environment(home):
    # Even with usage reporting off, Ray asks cloud metadata servers which cloud it is on, unless
    # this file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return os.environ | {
        "HOME": str(home),
        "XDG_CACHE_HOME": platformdirs.user_cache_dir(),  # keeps the compiled kernels
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use only the loopback address
        "RAY_TMPDIR": str(home),
        "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a replica
        # On a busy machine the proxy starts so slowly that Ray would give it up.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    }


@pytest.mark.timeout(600)
def test_two_replicas_answer_rightly_survive_a_kill_and_reload():
    # Ray's socket paths would be too long under pytest's own temporary folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        with psutil.Popen(
            [sys.executable, "-m", "tests.serve.ray_scenario", folder],
            cwd=Path(__file__).parents[2],
            env=offline_environment(home),
            stdin=subprocess.DEVNULL,
        ) as scenario:
            try:
                assert scenario.wait(540) == 0
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for process in [*scenario.children(recursive=True), scenario]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
