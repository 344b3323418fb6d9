"""How many threads and how much memory this process may use.

`root` is where /proc and /sys are found. psutil is slow to import, so it waits until needed.
"""

import os
import sys
from pathlib import Path

from oploom.host import cgroups


def default_threads(root: Path = Path("/")) -> int:
    """One thread for each physical core that this process may keep busy."""
    # A quota rounds down: one throttled worker stalls all the others at the next barrier.
    return max(1, int(min([_physical_cores(root), *cgroups.cpu_quotas(root)])))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can be allocated without swapping or reaching a container's limit."""
    import psutil

    return min([psutil.virtual_memory().available, *cgroups.memory_headrooms(root)])


def address_space_left() -> int:
    """What `ulimit -v` still allows. Memory that is reserved but untouched counts against it."""
    if sys.platform != "win32":
        import resource

        import psutil

        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit != resource.RLIM_INFINITY:
            return max(0, limit - psutil.Process().memory_info().vms)
    return sys.maxsize


def _physical_cores(root: Path) -> int:
    # Hyperthreads share a core's vector units, which one kernel thread already fills.
    if hasattr(os, "sched_getaffinity"):
        return len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)})

    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    process = psutil.Process()
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


def _core_of(cpu: int, root: Path) -> str:
    """A name that the hyperthreads of one core have in common."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
