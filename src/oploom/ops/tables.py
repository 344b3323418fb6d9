"""The tables that the position operators read."""

import numpy as np

from oploom.tensor import FLOAT32, Array


def rotary_tables(positions: int, rotary_dim: int, base: float = 10000.0) -> tuple[Array, Array]:
    """The sine and the cosine of p * base ** (-2j / rotary_dim), as [positions, rotary_dim / 2]."""
    frequencies = float(base) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    angles = np.outer(np.arange(positions), frequencies)
    return np.sin(angles).astype(FLOAT32), np.cos(angles).astype(FLOAT32)


def alibi_slopes(heads: int) -> Array:
    """The series of the largest power of two of heads, then every other one of the next series."""

    def series(count: int) -> Array:
        return np.exp2(-8 * np.arange(1, count + 1) / count)

    whole = 1 << max(heads.bit_length() - 1, 0)
    return np.concatenate([series(whole), series(2 * whole)[::2]])[:heads].astype(FLOAT32)


def logn_table(positions: int, training_length: int) -> Array:
    """max(1, ln(p + 1) / ln(training_length))."""
    ratios: Array = np.log(np.arange(1, positions + 1)) / np.log(training_length)
    return ratios.clip(min=1).astype(FLOAT32)
