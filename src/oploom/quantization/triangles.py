"""Cholesky's method in blocks, in place and in float32.

NumPy's own makes two copies in float64, and it has no triangular solver.
"""

import numpy as np

from oploom.tensor import Array

_BLOCK = 128


def cholesky(matrix: Array) -> Array:
    """Overwrite a well-conditioned matrix with the lower triangle L of L @ L.T."""
    for own in _blocks(len(matrix)):
        start, stop = own.start, own.stop
        matrix[start:, own] -= matrix[start:, :start] @ matrix[own, :start].T
        matrix[own, own] = np.linalg.cholesky(matrix[own, own])
        matrix[stop:, own] = matrix[stop:, own] @ np.linalg.inv(matrix[own, own]).T
        matrix[own, stop:] = 0
    return matrix


def solve(factor: Array, rows: Array) -> Array:
    """Overwrite `rows` with the x for which x @ factor @ factor.T gives them."""
    blocks = [(own, np.linalg.inv(factor[own, own])) for own in _blocks(len(factor))]
    for own, inverse in blocks:
        known = rows[:, : own.start] @ factor[own, : own.start].T
        rows[:, own] = (rows[:, own] - known) @ inverse.T
    for own, inverse in reversed(blocks):
        known = rows[:, own.stop :] @ factor[own.stop :, own]
        rows[:, own] = (rows[:, own] - known) @ inverse
    return rows


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]
