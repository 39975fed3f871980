"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path


def available_cpus(root: Path = Path("/")) -> int:
    """The CPUs that the process may run on, capped by the quota of its container."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A limit binds all groups below it, and a container often sees its own group as the root.
        own = Path(group.lstrip("/"))
        mounts, files = [root / "sys/fs/cgroup"], ["cpu.max"]
        if controllers:  # version 1, whose folder may list them in any order
            mounts = [x for x in mounts[0].glob("*cpu*") if "cpu" in x.name.split(",")]
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        for mount, ancestor in product(mounts, (own, *own.parents)):
            words = " ".join(_read(mount / ancestor / name) for name in files).split()
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
