"""What oploom keeps on disk between runs: compiled kernels and packed weights.

The cache only ever saves time. Whatever is wrong with the disk, `fetch` gives the right bytes.
"""

import errno
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import xxhash

from oploom.errors import OploomError, OutOfMemoryError
from oploom.host import cache_file

DEFAULT_CAP_GB = 32

# Gives contiguous buffers, such as bytes or arrays; Python 3.11 has no type for those.
Producer = Callable[[], Iterable[Any]]

# The folder may hold the user's own files, so only these names are ever listed or removed.
_OWN_NAME = re.compile(r"(?P<entry>[a-z]+-[0-9a-f]{32}\.oploom)(\.lock|\.\w+\.part)?")


@dataclass(frozen=True, slots=True)
class Entry:
    """One file of the cache; `size` is in bytes."""

    kind: str
    label: str
    size: int
    last_used: datetime
    path: Path


def cache_folder() -> Path:
    """OPLOOM_CACHE, or else the platform's cache folder. It may not exist yet."""
    if chosen := os.environ.get("OPLOOM_CACHE"):
        return Path(chosen).expanduser()

    import platformdirs

    return platformdirs.user_cache_path("oploom", appauthor=False)


def size_cap() -> int:
    """The most bytes that the cache keeps."""
    setting = os.environ.get("OPLOOM_CACHE_GB") or DEFAULT_CAP_GB
    with suppress(ValueError):
        if 0 <= (cap := float(setting) * 1e9) < math.inf:
            return round(cap)
    raise OploomError(
        f"OPLOOM_CACHE_GB is {setting!r}, which is not a size. Set it to a number of gigabytes, "
        "such as 10 or 0.5, or to 0 to keep nothing on disk."
    )


def entries() -> list[Entry]:
    """Everything in the cache, the most recently used first."""
    return [
        Entry(
            kind=path.name.partition("-")[0],
            label="(damaged)" if (label := cache_file.read_label(path)) is None else label,
            size=status.st_size,
            last_used=datetime.fromtimestamp(status.st_mtime, UTC).astimezone(),
            path=path,
        )
        for path, status in _newest_first(cache_folder())
    ]


def clear() -> int:
    """Remove what oploom keeps, and return the bytes freed. Running models are not disturbed."""
    folder = cache_folder()
    return _remove_leftovers(folder) + _evict(folder, down_to=0)


def fetch(
    kind: str, key: str, label: str, produce: Producer, size: int | None = None
) -> memoryview:
    """The bytes that `produce` gives, read-only and page-aligned, made once for each key.

    `kind` is a lower-case word and `label` is for people. `produce` may be called twice, and may
    reuse one buffer for its pieces. Give `size`, their total, if they are large: without it they
    are gathered in memory first.
    """
    cap = size_cap()
    digest = xxhash.xxh3_128_digest(f"{kind}:{key}".encode(errors="surrogatepass"))
    path = cache_folder() / f"{kind}-{digest.hex()}.oploom"
    if (payload := _load(path, digest)) is not None:
        return payload

    if size is None:
        whole = b"".join(bytes(piece) for piece in _as_bytes(produce()))
        return fetch(kind, key, label, lambda: [whole], len(whole))

    if size + cache_file.OVERHEAD_BYTES <= cap:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _remove_leftovers(path.parent)
            with _locked(path, wait=True):
                # Another process may have filled the entry while this one waited.
                if (payload := _load(path, digest)) is None:
                    _make_room(path, size + cache_file.OVERHEAD_BYTES, cap)
                    _store(path, digest, label, _exactly(size, produce))
                    _evict(path.parent, down_to=cap)  # Others may have been writing as well.
                    payload = _load(path, digest)
    return _in_memory(label, size, produce) if payload is None else payload


def _load(path: Path, digest: bytes) -> memoryview | None:
    payload = cache_file.map_payload(path, digest)
    if payload is not None:
        with suppress(OSError):
            os.utime(path)  # Access times are often switched off, so this records the use.
    return payload


def _make_room(path: Path, needed: int, cap: int) -> None:
    import shutil

    _remove(path)
    _evict(path.parent, down_to=cap - needed)
    # Filling the disk to find out would hurt every other program that writes to it.
    if shutil.disk_usage(path.parent).free < needed:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _store(path: Path, digest: bytes, label: str, pieces: Iterable[memoryview]) -> None:
    import tempfile

    # mkstemp makes the file private. No fsync: the checksum catches what a power cut loses.
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".part")
    try:
        with os.fdopen(descriptor, "wb") as file:
            cache_file.write(file, pieces, digest, label)
        Path(name).replace(path)
    finally:
        _remove(Path(name))


def _in_memory(label: str, size: int, produce: Producer) -> memoryview:
    try:
        mapping = cache_file.map_zeros(size)
    except OSError as error:
        raise OutOfMemoryError(
            f"There is no room for {label} ({size / 1e9:.1f} GB) in memory or in the cache at "
            f"{cache_folder()}. Free some memory or disk space, or raise OPLOOM_CACHE_GB."
        ) from error
    cache_file.advise_huge_pages(mapping)
    for piece in _exactly(size, produce):
        mapping.write(piece)
    return memoryview(mapping)[:size].toreadonly()


def _as_bytes(pieces: Iterable[Any]) -> Iterator[memoryview]:
    return (view.cast("B") for piece in pieces if (view := memoryview(piece)).nbytes)


def _exactly(size: int, produce: Producer) -> Iterator[memoryview]:
    """The pieces, checked against their promised size: native code will read that far."""
    total = 0
    for piece in _as_bytes(produce()):
        total += len(piece)
        if total <= size:
            yield piece
    if total != size:
        raise ValueError(f"A cache entry was promised as {size} bytes, but has {total}.")


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Be the writer of an entry. Without `wait`, raise TimeoutError if there is one already."""
    import filelock

    lock_path = path.with_name(f"{path.name}.lock")
    try:
        lock = filelock.FileLock(lock_path, mode=0o600).acquire(timeout=-1 if wait else 0)
    except NotImplementedError as error:
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK)) from error
    with lock:
        try:
            yield
        finally:
            # At worst this lets two writers in, and each has a temporary file of its own.
            _remove(lock_path)


def _remove_leftovers(folder: Path) -> int:
    """Remove the temporary files of writers that were killed, which frees their locks."""
    freed = 0
    for path, entry in _own_files(folder):
        if path != entry:
            with suppress(OSError), _locked(entry, wait=False):
                freed += _remove(path) if path.suffix == ".part" else 0
    return freed


def _evict(folder: Path, down_to: int) -> int:
    """Remove the least recently used entries until the rest fit; return the bytes freed."""
    freed = total = 0
    for path, status in _newest_first(folder):
        total += status.st_size
        if total > down_to or not status.st_size:
            freed += _remove(path)
    return freed


def _newest_first(folder: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path, entry in _own_files(folder):
        if path == entry:
            with suppress(OSError):
                found.append((path, path.stat()))
    return sorted(found, key=lambda item: item[1].st_mtime_ns, reverse=True)


def _own_files(folder: Path) -> list[tuple[Path, Path]]:
    """Each file that oploom made, with the entry that it is or belongs to."""
    try:
        matches = [_OWN_NAME.fullmatch(path.name) for path in folder.iterdir()]
    except OSError:
        return []
    return [(folder / match[0], folder / match["entry"]) for match in matches if match]


def _remove(path: Path) -> int:
    """The bytes freed: none if the file is gone already or cannot be removed."""
    try:
        size = path.stat().st_size
        path.unlink()
    except OSError:
        return 0
    return size
