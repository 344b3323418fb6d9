"""Safetensors files as read-only tensors over mapped memory."""

import json
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.layout import WEIGHT_INDEX, WEIGHTS, read_index
from oploom.formats.mapped import Memory, damaged, map_file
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
    memory, fingerprint = map_file(path)
    try:
        # The library checks the header against the file's size, but its own tensors are copies.
        with safe_open(path, framework="numpy"):
            return _tensors_in(memory, path), fingerprint
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error


def _tensors_in(memory: Memory, path: Path) -> dict[str, Tensor]:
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
