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


def inner_matrix(padded: int) -> Array:
    """It mixes the elements of each unit."""
    matrix: Array = reduce(np.kron, [hartley(4), *[hartley(2)] * 4]) / math.sqrt(ROTATION_UNIT)
    return matrix.astype(FLOAT32)


def outer_matrix(padded: int) -> Array:
    """It mixes the units."""
    mixing = reduce(np.kron, map(hartley, [1, *reversed(radices(padded))]))
    unmixed = np.eye(padded // ROTATION_UNIT // len(mixing))
    return np.kron(unmixed, mixing / math.sqrt(len(mixing))).astype(FLOAT32)


def _mix(rows: Array) -> Array:
    """It is its own inverse."""
    padded = rows.shape[1]
    units = rows.reshape(-1, ROTATION_UNIT) @ inner_matrix(padded)
    mixed: Array = outer_matrix(padded) @ units.reshape(-1, padded // ROTATION_UNIT, ROTATION_UNIT)
    return mixed.reshape(rows.shape)
