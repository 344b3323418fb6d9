"""Map a file of weights into memory, whatever its format."""

import mmap
import os
from pathlib import Path

import xxhash

from oploom.errors import CheckpointError

Memory = mmap.mmap | bytes

_LFS_POINTER = b"version https://git-lfs"


def map_file(path: Path) -> tuple[Memory, str]:
    """Its bytes, and a fingerprint that changes whenever they may have."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing, so the checkpoint is incomplete.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from error
    if memory[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
        )
    identity = (str(path.resolve()), size, status.st_mtime_ns, status.st_ctime_ns)
    return memory, xxhash.xxh3_128_hexdigest(ascii(identity).encode())


def damaged(path: Path, reason: object) -> CheckpointError:
    # In the hub's cache the path is a link, and deleting only that would bring the file back.
    target = path.resolve() if path.is_symlink() else "it"
    return CheckpointError(
        f"{path} is incomplete or damaged ({reason}). Delete {target} and download it again."
    )
