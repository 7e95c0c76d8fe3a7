"""What this machine gives a program, and how to start another process of the same Python."""

import math
import os
import sys
from contextlib import suppress

# Workers free and allocate a block's worth of memory over and over. Fresh pages from the system cost a third of a
# cheap map's time, and these keep the old ones.
_ALLOCATOR_VARIABLES = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # for a large row group, which cannot be given old pages
    "MALLOC_ARENA_MAX": "2",  # Otherwise each thread that downloads begins with fresh pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # of cgroups 2 and 1


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of its host's.
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        return min(cpus, math.ceil(quota / period))
    return cpus


def usable_memory() -> int:
    import psutil

    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError), open(path) as limit:
            return min(psutil.virtual_memory().available, int(limit.read()))
    return psutil.virtual_memory().available


def worker_variables() -> dict[str, str]:
    """Workers need oncemap and the libraries from wherever this process found them."""
    import_path = os.pathsep.join(entry for entry in sys.path[1:] if entry)
    return {**_ALLOCATOR_VARIABLES, **os.environ, "PYTHONPATH": import_path}
