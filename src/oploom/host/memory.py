"""Page-aligned memory that costs nothing until it is touched."""

from collections.abc import Iterable
from typing import Any

from oploom.errors import OutOfMemoryError
from oploom.host.cache_file import advise_huge_pages, map_zeros


def reserve(size: int, sparse: bool = False) -> memoryview:
    """Zeroed bytes, private to this process. `sparse` is for memory that may stay mostly unused."""
    try:
        mapping = map_zeros(size)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"There is no room for {size / 1e9:.1f} GB in memory.") from error
    if not sparse:
        advise_huge_pages(mapping)
    return memoryview(mapping)[:size]


def gather(pieces: Iterable[Any], size: int) -> memoryview:
    """Buffers of bytes that add up to `size`, one after another in new memory."""
    memory, offset = reserve(size), 0
    for piece in pieces:
        memory[offset : offset + len(piece)] = piece
        offset += len(piece)
    return memory
