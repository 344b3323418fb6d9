"""The tensors of a GGUF file, as read-only views of its mapped memory."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.gguf.header import Header, TensorEntry
from oploom.formats.mapped import damaged
from oploom.tensor import BFLOAT16, FLOAT16, FLOAT32, UINT8, Encoded, Tensor, TensorType
from oploom.tensor.encodings import BLOCK_SIZES, row_bytes

TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
_FLOATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}


def map_tensors(parts: Iterable[Header]) -> dict[str, Tensor | Encoded]:
    tensors: dict[str, Tensor | Encoded] = {}
    for part in parts:
        for name, tensor in _tensors_in(part):
            if name in tensors:
                raise CheckpointError(f"{part.path} repeats the tensor {name}.")
            tensors[name] = tensor
    return tensors


def _tensors_in(part: Header) -> Iterator[tuple[str, Tensor | Encoded]]:
    data = np.frombuffer(part.memory, UINT8)
    previous, end = "", 0
    for entry in sorted(part.tensors, key=lambda entry: entry.start):
        if entry.start < end:
            raise damaged(part.path, f"{entry.name} overlaps {previous}")
        kind = TYPE_NAMES.get(entry.type_id, f"the unknown type {entry.type_id}")
        stored = _stored_type(part, entry, kind)
        previous, end = entry.name, entry.start + stored.nbytes
        if end > len(data):
            raise damaged(part.path, f"{entry.name} ends at byte {end:,} of {len(data):,}")
        tensor = Tensor.share(data[entry.start : end], stored.shape, stored.dtype)
        yield entry.name, tensor if kind in _FLOATS else Encoded(tensor, kind, entry.shape[-1])


def _stored_type(part: Header, entry: TensorEntry, kind: str) -> TensorType:
    if kind not in _FLOATS and kind not in BLOCK_SIZES:
        raise UnsupportedModelError(
            f"{part.path} stores {entry.name} as {kind}, which is not supported. "
            "Use another quantization of the model, such as Q4_K_M or Q8_0."
        )
    shape = entry.shape
    if shape and 0 < math.prod(shape) < 1 << 48:
        if kind in _FLOATS:
            return TensorType(shape, _FLOATS[kind])
        if len(shape) == 2 and shape[1] % BLOCK_SIZES[kind][0] == 0:
            return TensorType((shape[0], row_bytes(kind, shape[1])), UINT8)
    raise damaged(part.path, f"{entry.name} cannot be {kind} of shape {list(shape)}")
