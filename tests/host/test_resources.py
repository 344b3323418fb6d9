import os
from types import SimpleNamespace

import psutil
import pytest

from oploom.host.resources import available_memory, default_threads

GB = 10**9
V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes /proc and /sys files for a host with 16 CPUs and 64 GB available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))

    def build(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return build


def v2(own, files):
    return {
        "proc/self/cgroup": f"0::{own}",
        "proc/self/mountinfo": f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{V2_MOUNT}",
        **{f"sys/fs/cgroup/{name}": content for name, content in files.items()},
    }


def v1(own, files, subtree="/"):
    return {
        "proc/self/cgroup": f"5:cpuset:/other\n4:cpu,cpuacct:{own}\n3:memory:{own}",
        "proc/self/mountinfo": "\n".join(
            f"31 25 0:27 {subtree} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
            for name in ("cpuset", "cpu,cpuacct", "memory")
        ),
        **{f"sys/fs/cgroup/{name}": content for name, content in files.items()},
    }


def v1_quota(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


THREAD_CASES = {
    "no cgroups": ({}, 16),
    "v2 quota": (v2("/", {"cpu.max": "200000 100000"}), 2),
    "v2 no quota": (v2("/", {"cpu.max": "max 100000"}), 16),
    "quota above the cores": (v2("/", {"cpu.max": "6400000 100000"}), 16),
    "fractional quota": (v2("/", {"cpu.max": "250000 100000"}), 2),
    "less than one CPU": (v2("/", {"cpu.max": "10000 100000"}), 1),
    "v2 own group": (v2("/a/b", {"a/cpu.max": "8000 1000", "a/b/cpu.max": "3000 1000"}), 3),
    "v2 ancestor": (v2("/a/b", {"a/cpu.max": "4000 1000", "a/b/cpu.max": "max 1000"}), 4),
    "v2 sibling": (v2("/a/b", {"a/c/cpu.max": "1000 1000"}), 16),
    "v1 quota": (v1("/", v1_quota(".", 200000)), 2),
    "v1 no quota": (v1("/", v1_quota(".", -1)), 16),
    "v1 ancestor": (v1("/a/b", v1_quota("a", 300000) | v1_quota("a/b", -1)), 3),
    "v1 mounted subtree": (v1("/docker/x/job", v1_quota("job", 200000), "/docker/x"), 2),
    "v1 outside the subtree": (v1("/", v1_quota(".", 200000), "/docker/x"), 2),
}


@pytest.mark.parametrize(("files", "threads"), THREAD_CASES.values(), ids=THREAD_CASES)
def test_threads_follow_the_tightest_quota(machine, files, threads):
    assert default_threads(machine(files)) == threads


def test_affinity_counts_when_it_is_tighter_than_the_quota(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 5, 9})
    assert default_threads(machine(v2("/", {"cpu.max": "800000 100000"}))) == 3


@pytest.mark.parametrize(("allowed", "threads"), [(range(16), 8), (range(4), 4), ((0, 8), 1)])
def test_hyperthreads_of_one_core_count_once(machine, monkeypatch, allowed, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    siblings = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
        for cpu in range(16)
    }
    assert default_threads(machine(siblings)) == threads


@pytest.mark.parametrize(
    ("process", "threads"),
    [(SimpleNamespace(), 6), (SimpleNamespace(cpu_affinity=lambda: [0, 2]), 2)],
    ids=["macOS", "Windows"],
)
def test_other_systems_use_physical_cores(machine, monkeypatch, process, threads):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12 if logical else 6)
    monkeypatch.setattr(psutil, "Process", lambda: process)
    assert default_threads(machine({})) == threads


def v2_memory(group, limit, usage, stat=""):
    return {
        f"{group}/memory.max": limit,
        f"{group}/memory.current": usage,
        f"{group}/memory.stat": stat,
    }


def v1_memory(limit, usage, stat=""):
    return {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": usage,
        "memory/memory.stat": stat,
    }


V2_STAT = f"file {3 * GB}\nshmem {GB}\nactive_file {GB}\ninactive_file {GB}"
V1_STAT = f"inactive_file 0\ntotal_active_file {GB}\ntotal_inactive_file {GB}"
MEMORY_CASES = {
    "no cgroups": ({}, 64),
    "v2 no limit": (v2("/", v2_memory(".", "max", GB)), 64),
    "v2 page cache but not tmpfs": (v2("/", v2_memory(".", 8 * GB, 5 * GB, V2_STAT)), 5),
    "v2 ancestor": (v2("/a/b", v2_memory("a", 9 * GB, 7 * GB) | v2_memory("a/b", 8 * GB, GB)), 2),
    "v2 over the limit": (v2("/", v2_memory(".", GB, 2 * GB)), 0),
    "v1 no limit": (v1("/", v1_memory(2**63 - 4096, GB)), 64),
    "v1 page cache": (v1("/", v1_memory(8 * GB, 5 * GB, V1_STAT)), 5),
}


@pytest.mark.parametrize(("files", "gigabytes"), MEMORY_CASES.values(), ids=MEMORY_CASES)
def test_memory_follows_the_tightest_limit(machine, files, gigabytes):
    assert available_memory(machine(files)) == gigabytes * GB


def test_this_machine():
    assert 1 <= default_threads() <= os.cpu_count()
    assert 0 < available_memory() <= psutil.virtual_memory().total
