"""The file of one cache entry: payload, label, trailer, checksum.

The payload comes first so that a mapping of it is page-aligned.
"""

import mmap
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

_MAGIC = b"oploom\x00\x01"
_TRAILER = struct.Struct("<Q16sH8s")  # Payload length, key digest, label length, magic.
_CHECKSUM_BYTES = 8
_LABEL_BYTES = 1024
# Whole, aligned huge pages for each write let the page cache keep the file in huge folios.
_BLOCK_BYTES = 4 << 20

OVERHEAD_BYTES = _LABEL_BYTES + _TRAILER.size + _CHECKSUM_BYTES  # At most.


def write(file: BinaryIO, pieces: Iterable[memoryview], digest: bytes, label: str) -> None:
    """Stream an entry into an empty file."""
    checksum = xxhash.xxh3_64()
    length = 0
    for block in _blocks(pieces):
        checksum.update(block)
        length += file.write(block)
    text = label.encode(errors="replace")[:_LABEL_BYTES]
    ending = text + _TRAILER.pack(length, digest, len(text), _MAGIC)
    checksum.update(ending)
    file.write(ending + checksum.digest())


def map_payload(path: Path, digest: bytes) -> memoryview | None:
    """The payload, read-only; None if it is missing, damaged, another key's or another user's."""
    try:
        with path.open("rb") as file:
            if not _is_trusted(file):
                return None
            length, stored_digest, _ = _read_ending(file)
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    advise_huge_pages(mapping)  # Before the checksum faults the pages in.
    whole = memoryview(mapping)
    body, checksum = whole[:-_CHECKSUM_BYTES], whole[-_CHECKSUM_BYTES:]
    if stored_digest != digest or xxhash.xxh3_64_digest(body) != checksum:
        return None
    return whole[:length]


def read_label(path: Path) -> str | None:
    """The label, without reading the payload; None if the trailer cannot be read."""
    try:
        with path.open("rb") as file:
            return _read_ending(file)[2]
    except (OSError, ValueError):
        return None


def map_zeros(size: int) -> mmap.mmap:
    """New memory, which a forked child does not share."""
    # Windows has no fork, and would commit copy-on-write memory twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    return mmap.mmap(-1, max(size, 1), access=access)


def advise_huge_pages(mapping: mmap.mmap) -> None:
    """Decode streams every weight for each token, and small pages would thrash the TLB."""
    if sys.platform != "win32" and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)


def _is_trusted(file: BinaryIO) -> bool:
    # Entries hold machine code, and the folder may be one that others can write to.
    return not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid in (0, os.geteuid())


def _read_ending(file: BinaryIO) -> tuple[int, bytes, str]:
    trailer_start = file.seek(-_TRAILER.size - _CHECKSUM_BYTES, os.SEEK_END)
    length, digest, label_length, magic = _TRAILER.unpack(file.read(_TRAILER.size))
    if magic != _MAGIC or length + label_length != trailer_start:
        raise ValueError("not a complete cache entry")
    file.seek(length)
    return length, digest, file.read(label_length).decode(errors="replace")


def _blocks(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    """The same bytes in blocks of equal size, but for the last. Each overwrites the one before."""
    # Unlike a bytearray, a mapping costs a small entry only the pages that it touches.
    block = memoryview(mmap.mmap(-1, _BLOCK_BYTES))
    filled = 0
    for piece in pieces:
        while piece:
            taken = min(len(piece), _BLOCK_BYTES - filled)
            block[filled : filled + taken] = piece[:taken]
            filled, piece = filled + taken, piece[taken:]
            if filled == _BLOCK_BYTES:
                yield block
                filled = 0
    yield block[:filled]
