"""Seeded matrices in each encoding, with every code and multiplier in use."""

import gguf
import numpy as np

from oploom.tensor import Encoded, Tensor
from oploom.tensor.encodings import BLOCK_SIZES, ENCODINGS, row_bytes

ROTATED = [name for name, encoding in ENCODINGS.items() if encoding.is_rotated]


def random_matrix(name, rows, width, seed=0):
    """Its weights are of the order of 0.1, or below."""
    rng = np.random.default_rng(seed)
    (block, size), encoding = BLOCK_SIZES[name], ENCODINGS.get(name)
    count = rows * -(-width // block)
    if encoding is None:
        blocks = _modest_blocks(name, count, rng)
    else:
        blocks = rng.integers(0, 256, (count, size), np.uint8)
        largest = max(encoding.table, default=1 << encoding.codes.bits - 1)
        largest <<= encoding.multipliers.bits - 1 if encoding.multipliers else 0
        for offset in {encoding.scale, encoding.minimum} - {None}:
            scales = rng.uniform(-0.3, 0.3, (count, 1)) / largest
            blocks[:, offset : offset + 2] = scales.astype(encoding.scale_dtype).view(np.uint8)
    data = Tensor.copy(blocks.reshape(rows, -1)[:, : row_bytes(name, width)])
    channels = np.random.default_rng(width).uniform(0.5, 2, width).astype(np.float32)
    return Encoded(data, name, width, Tensor.copy(channels) if name in ROTATED else None)


def _modest_blocks(name, count, rng):
    """Wherever the type keeps its scales, some random blocks have sensible ones."""
    blocks = rng.integers(0, 256, (20000, BLOCK_SIZES[name][1]), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).max(axis=1)
    return rng.choice(blocks[(peaks > 0.01) & (peaks < 0.5)], count)
