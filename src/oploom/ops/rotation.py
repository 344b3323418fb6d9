"""A fixed orthogonal mix of a row's elements, applied to weights and activations alike.

It leaves their dot products unchanged, but spreads outliers over the whole row, so that one scale
serves many elements. It is random signs, then a Kronecker product of small Hartley matrices: of
size 2 or 4 these are Hadamard's. Stored models depend on it, so it must never change.
"""

import hashlib
import math
from functools import reduce

import numpy as np

from oploom.tensor import FLOAT32, Array
from oploom.tensor.encodings import ROTATION_UNIT

# Larger prime factors of a width stay unmixed: they cost more than they gain.
_RADICES = (4, 2, 3, 5, 7)


def signs(padded: int) -> Array:
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"signs").digest(padded // 8), np.uint8))
    return np.array([1, -1], FLOAT32)[bits]


def radices(padded: int) -> list[int]:
    """The sizes of the matrices that mix units, from the one that mixes neighbours on."""
    left, found = padded // ROTATION_UNIT, []
    for radix in _RADICES:
        while left % radix == 0:
            found.append(radix)
            left //= radix
    return found


def hartley(size: int) -> Array:
    angles = math.tau / size * np.outer(range(size), range(size))
    return np.cos(angles) + np.sin(angles)


def rotate(rows: Array) -> Array:
    """Each row, padded with zeros and mixed, in float32. Lengths stay as they are."""
    padded = np.pad(rows.astype(FLOAT32), [(0, 0), (0, -rows.shape[1] % ROTATION_UNIT)])
    return _mix(padded * signs(padded.shape[1]))


def unrotate(rows: Array, width: int) -> Array:
    restored: Array = (_mix(rows) * signs(rows.shape[1]))[:, :width]
    return restored


def _mix(rows: Array) -> Array:
    """It is its own inverse."""
    inner = reduce(np.kron, [hartley(4), *[hartley(2)] * 4])
    outer: Array = np.ones((1, 1))
    for radix in radices(rows.shape[1]):
        outer = np.kron(hartley(radix), outer)
    outer /= math.sqrt(len(inner) * len(outer))
    units = rows.reshape(-1, ROTATION_UNIT) @ inner.astype(FLOAT32)
    mixed: Array = outer.astype(FLOAT32) @ units.reshape(-1, len(outer), ROTATION_UNIT)
    return mixed.reshape(rows.shape)
