"""Safetensors files as read-only tensors over mapped memory."""

import json
import mmap
import os
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.layout import WEIGHT_INDEX, WEIGHTS, read_index
from oploom.tensor import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, UINT8, DType, Tensor

_DTYPES: dict[str, DType] = {
    "BF16": BFLOAT16,
    "F16": FLOAT16,
    "F32": FLOAT32,
    "F64": np.dtype(np.float64),
    "I8": np.dtype(np.int8),
    "I16": np.dtype(np.int16),
    "I32": INT32,
    "I64": INT64,
    "U8": UINT8,
    "BOOL": np.dtype(np.bool_),
}
_LENGTH_BYTES = 8
_LFS_POINTER = b"version https://git-lfs"


def map_weights(folder: Path) -> tuple[dict[str, Tensor], str]:
    """A folder's tensors, and a fingerprint that changes whenever their values may have."""
    if (folder / WEIGHTS).exists() or not (folder / WEIGHT_INDEX).exists():
        return _map_file(folder / WEIGHTS)

    weights: dict[str, Tensor] = {}
    fingerprint = xxhash.xxh3_128()
    for shard, promised in read_index(folder).items():
        path = folder / shard
        tensors, shard_fingerprint = _map_file(path)
        if repeated := tensors.keys() & weights.keys():
            raise CheckpointError(f"{path} repeats {min(repeated)}, which another shard holds.")
        if absent := promised - tensors.keys():
            raise CheckpointError(f"{path} lacks {min(absent)}, which {WEIGHT_INDEX} puts there.")
        if extra := tensors.keys() - promised:
            raise CheckpointError(
                f"{path} holds {min(extra)}, which {WEIGHT_INDEX} does not put there."
            )
        weights |= tensors
        fingerprint.update(shard_fingerprint.encode())
    return weights, fingerprint.hexdigest()


def _map_file(path: Path) -> tuple[dict[str, Tensor], str]:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
                )
            status = os.fstat(file.fileno())
            # The library checks the header against the file's size, but its own tensors are copies.
            with safe_open(path, framework="numpy"):
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing, so the checkpoint is incomplete.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        # In the hub's cache the path is a link, and deleting only that would bring the file back.
        target = path.resolve() if path.is_symlink() else "it"
        raise CheckpointError(
            f"{path} is incomplete or damaged ({error}). Delete {target} and download it again."
        ) from error
    identity = (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _tensors_in(memory, path), xxhash.xxh3_128_hexdigest(ascii(identity).encode())


def _tensors_in(memory: mmap.mmap, path: Path) -> dict[str, Tensor]:
    header_end = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES], "little")
    header = json.loads(memory[_LENGTH_BYTES:header_end])
    header.pop("__metadata__", None)
    data = np.frombuffer(memory, UINT8)[header_end:]
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedModelError(
                f"{path} stores {name} as {entry['dtype']}, which is not supported. "
                "Use a bfloat16, float16 or float32 copy of the model."
            )
        start, end = entry["data_offsets"]
        tensors[name] = Tensor.share(data[start:end], entry["shape"], _DTYPES[entry["dtype"]])
    return tensors
