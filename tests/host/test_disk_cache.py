import mmap
import os
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from oploom.errors import OploomError
from oploom.host import disk_cache
from oploom.host.disk_cache import clear, entries, fetch

PAYLOAD = bytes(range(256)) * 400
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners and limits")


class Producer:
    def __init__(self, payload=PAYLOAD):
        self.payload, self.calls = payload, 0

    def __call__(self):
        self.calls += 1
        yield self.payload[:7]
        yield np.frombuffer(self.payload[7:], np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OPLOOM_CACHE_GB", raising=False)
    return tmp_path / "cache"


def get(key="a", produce=None, size=None):
    return fetch("weights", key, f"label {key}", produce or Producer(), size)


def labels():
    return [entry.label for entry in entries()]


def assert_usable(view):
    assert view == PAYLOAD
    assert view.readonly
    assert np.frombuffer(view, np.uint8).ctypes.data % mmap.PAGESIZE == 0


@contextmanager
def python(code):
    script = "from oploom.host.disk_cache import fetch\n" + textwrap.dedent(code)
    with subprocess.Popen(
        [sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def paused_writer():
    """A process that is half way through writing an entry, and goes on when sent a line."""
    code = """
        def produce():
            yield bytes(5 << 20)
            print("writing")
            input()
            yield b"end"
        print(bytes(fetch("weights", "slow", "slow", produce, (5 << 20) + 3)[-3:]))
    """
    with python(code) as writer:
        assert writer.stdout.readline() == "writing\n"
        yield writer


@pytest.mark.parametrize("size", [None, len(PAYLOAD)])
def test_an_entry_is_made_once(folder, size):
    produce = Producer()
    assert_usable(get("a", produce, size))
    assert_usable(get("a", produce, size))
    assert produce.calls == 1
    (entry,) = entries()
    assert (entry.kind, entry.label) == ("weights", "label a")
    assert entry.size == entry.path.stat().st_size
    assert list(folder.iterdir()) == [entry.path]


def test_keys_and_kinds_are_kept_apart():
    names = [("weights", "a"), ("weights", "../b\0é"), ("kernels", "a")]
    for name in names:
        fetch(*name, "", Producer(repr(name).encode()))
    for name in names:
        assert fetch(*name, "", Producer()) == repr(name).encode()


@pytest.mark.parametrize("cap", ["1", "0"])
def test_empty_and_shaped_pieces(monkeypatch, cap):
    monkeypatch.setenv("OPLOOM_CACHE_GB", cap)
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert get("shaped", lambda: [matrix[:0], matrix]) == matrix.tobytes()
    assert get("empty", lambda: []) == b""


@pytest.mark.parametrize("cap", ["1", "0"])
def test_pieces_are_streamed_and_may_share_a_buffer(monkeypatch, cap):
    monkeypatch.setenv("OPLOOM_CACHE_GB", cap)
    get("imports")
    count, width = 40, 700_001

    def produce():
        piece = np.empty(width, np.uint8)
        for index in range(count):
            piece[:] = index
            yield piece

    tracemalloc.start()
    view = get("large", produce, count * width)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * width
    assert (np.arange(count) == np.frombuffer(view, np.uint8).reshape(count, width).T).all()


def flip(index):
    def damage(data):
        data[index] ^= 1
        return data

    return damage


DAMAGES = {
    "emptied": lambda data: b"",
    "cut to a few bytes": lambda data: data[:5],
    "cut off": lambda data: data[:-100],
    "extended": lambda data: data + b"more",
    **{f"bit {index}": flip(index) for index in (0, 50_000, -45, -42, -30, -18, -10, -1)},
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_entry_is_rebuilt(damage):
    produce = Producer()
    get("a", produce)
    path = entries()[0].path
    path.write_bytes(damage(bytearray(path.read_bytes())))
    assert len(entries()) == 1
    assert_usable(get("a", produce))
    assert_usable(get("a", produce))
    assert produce.calls == 2


def test_an_entry_under_the_wrong_name_is_rebuilt():
    get("a")
    get("b", Producer(b"something else"))
    paths = {entry.label: entry.path for entry in entries()}
    paths["label b"].replace(paths["label a"])
    assert_usable(get("a"))


@pytest.mark.parametrize("cap", ["1", "0"])
@pytest.mark.parametrize("excess", [-1, 1])
def test_a_wrong_size_is_refused(monkeypatch, cap, excess):
    monkeypatch.setenv("OPLOOM_CACHE_GB", cap)
    with pytest.raises(ValueError, match="promised"):
        get(size=len(PAYLOAD) + excess)
    assert entries() == []


def test_an_interrupted_producer_leaves_nothing(folder):
    def produce():
        yield PAYLOAD
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get("a", produce, 2 * len(PAYLOAD))
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("size", [None, len(PAYLOAD)])
def test_an_unwritable_folder_only_costs_time(folder, size):
    folder.write_text("a file in the folder's place")
    assert_usable(get(size=size))
    assert (entries(), clear()) == ([], 0)


@posix_only
def test_a_disk_that_fills_midway_only_costs_time(folder):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        print(fetch("weights", "a", "a", lambda: [b"xy" * 5000], 10000) == b"xy" * 5000)
    """
    with python(code) as process:
        assert process.communicate()[0] == "True\n"
    assert list(folder.iterdir()) == []


def test_a_nearly_full_disk_is_not_filled(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert_usable(get())
    assert list(folder.iterdir()) == []


def test_the_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setenv("OPLOOM_CACHE_GB", str(3.5 * len(PAYLOAD) / 1e9))
    for key in "abc":
        get(key)
    for entry in entries():
        os.utime(entry.path, (0, ord(entry.label[-1])))
    get("a")
    get("d")
    assert sorted(labels()) == ["label a", "label c", "label d"]


def test_an_entry_over_the_cap_evicts_nothing(monkeypatch):
    monkeypatch.setenv("OPLOOM_CACHE_GB", str(len(PAYLOAD) / 2e9))
    get("small", Producer(b"a small entry"))
    assert_usable(get("large"))
    assert labels() == ["label small"]


@pytest.mark.parametrize("setting", ["lots", "-1", "nan", "inf", "10GB"])
def test_a_bad_cap_is_named(monkeypatch, setting):
    monkeypatch.setenv("OPLOOM_CACHE_GB", setting)
    with pytest.raises(OploomError, match=f"OPLOOM_CACHE_GB is '{setting}'"):
        get()


def test_defaults(monkeypatch):
    monkeypatch.delenv("OPLOOM_CACHE")
    assert "oploom" in disk_cache.cache_folder().parts
    assert disk_cache.size_cap() == disk_cache.DEFAULT_CAP_GB * 10**9


def test_clear_spares_the_users_files(folder):
    get("a")
    get("b")
    size = sum(entry.size for entry in entries())
    own_files = {folder / name for name in ("notes.txt", "a.oploom", "b.lock", "weights-c.part")}
    for path in own_files:
        path.write_text("mine")
    assert clear() == size
    assert set(folder.iterdir()) == own_files


@posix_only
def test_clear_does_not_disturb_a_mapped_entry():
    view = get()
    assert clear() > 0
    assert_usable(view)


@pytest.mark.parametrize("later", [get, clear])
def test_files_of_a_killed_writer_are_removed_later(folder, later):
    with paused_writer():
        pass
    assert list(folder.glob("*.part"))
    assert entries() == []
    later()
    assert list(folder.iterdir()) == [entry.path for entry in entries()]


def test_a_live_writer_is_left_alone():
    with paused_writer() as writer:
        get()
        clear()
        assert writer.communicate("\n")[0] == "b'end'\n"
    assert labels() == ["slow"]


def test_a_second_process_waits_for_the_first():
    code = """
        print("fetching")
        print(bytes(fetch("weights", "slow", "slow", lambda: [b"own"], 3)[-3:]))
    """
    with paused_writer() as first, python(code) as second:
        assert second.stdout.readline() == "fetching\n"
        assert first.communicate("\n")[0] == second.stdout.read() == "b'end'\n"


@posix_only
def test_entries_are_private(folder):
    get()
    assert folder.stat().st_mode & 0o077 == 0
    assert entries()[0].path.stat().st_mode & 0o077 == 0


@posix_only
def test_an_entry_of_another_user_is_not_loaded(monkeypatch):
    get("a", Producer(b"not from this user"))
    if os.geteuid() == 0:
        os.chown(entries()[0].path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert_usable(get("a"))


def test_a_hit_imports_nothing_heavy():
    get()
    code = """
        import sys
        fetch("weights", "a", "a", lambda: [])
        print("filelock" in sys.modules, "psutil" in sys.modules)
    """
    with python(code) as process:
        assert process.communicate()[0] == "False False\n"
