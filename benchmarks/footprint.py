"""The peak memory of a process, by sampling its mappings.

The kernel's own high-water mark will not do: it counts the mapped pages of the source checkpoint,
which are read once and can be dropped at any time.
"""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.005


@dataclass
class Footprint:
    """Resident bytes. `own` is anonymous memory and the mapped files of oploom's cache."""

    own: int = 0
    with_libraries: int = 0


def watch_footprint(process: subprocess.Popen[bytes], cache: Path, checkpoint: Path) -> Footprint:
    """The peaks from now until the process ends."""
    sources = {str(path.resolve()) for path in checkpoint.iterdir()}
    peak = Footprint()
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            now = _sample(process.pid, cache, sources)
            peak.own = max(peak.own, now.own)
            peak.with_libraries = max(peak.with_libraries, now.with_libraries)
        time.sleep(SAMPLE_SECONDS)
    return peak


def _sample(pid: int, cache: Path, sources: set[str]) -> Footprint:
    now = Footprint()
    for mapping in psutil.Process(pid).memory_maps():
        path = Path(mapping.path)
        # Shared anonymous memory has a made-up path, and is not counted as anonymous.
        is_foreign_file = path.is_file() and not path.is_relative_to(cache)
        now.own += mapping.anonymous if is_foreign_file else mapping.rss
        now.with_libraries += mapping.anonymous if mapping.path in sources else mapping.rss
    return now
