"""The limits that Linux control groups, version 1 or 2, put on this process.

`root` is where /proc and /sys are found. Without them, as on macOS or Windows, there is no limit.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# The files of the limit and the usage, and the prefix of the figures that count descendants too.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quotas(root: Path) -> Iterator[float]:
    """Every quota that binds this process, in CPUs."""
    for group in _groups("cpu", root):
        match _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        ):
            # No quota is spelled "max" or "-1".
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def memory_headrooms(root: Path) -> Iterator[int]:
    """The bytes left under every memory limit that binds this process."""
    for group in _groups("memory", root):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _words(group / limit_file) + _words(group / usage_file):
                case [limit, usage] if limit.isdigit():
                    held = max(0, int(usage) - _reclaimable(group, prefix))
                    yield max(0, int(limit) - held)


def _reclaimable(group: Path, prefix: str) -> int:
    # Not the "file" or "cache" figure: those count tmpfs, which the kernel cannot drop.
    words = _words(group / "memory.stat")
    figures = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(figures.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's own group and of each ancestor that it can see."""
    own_groups = {
        name: PurePosixPath(path)
        for _, names, path in (line.split(":", 2) for line in _lines(root / "proc/self/cgroup"))
        for name in names.split(",")
    }
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        if filesystem.startswith("cgroup2 "):
            own = own_groups.get("")
        elif filesystem.startswith("cgroup ") and controller in filesystem.split()[-1].split(","):
            own = own_groups.get(controller)
        else:
            continue
        # A container often sees only a subtree of the hierarchy at the mount point.
        subtree, mount_point = mount.split()[3:5]
        nested = own.relative_to(subtree) if own and own.is_relative_to(subtree) else Path()
        for group in (nested, *nested.parents):
            yield root / mount_point.lstrip("/") / group


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
