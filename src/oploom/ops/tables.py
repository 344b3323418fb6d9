"""The tables that the position operators read."""

from numbers import Integral, Real

import numpy as np

from oploom.errors import TensorError
from oploom.tensor import FLOAT32, Array


def rotary_tables(positions: int, rotary_dim: int, base: float = 10000.0) -> tuple[Array, Array]:
    """The sine and the cosine of p * base ** (-2j / rotary_dim), as [positions, rotary_dim / 2]."""
    _require_count("positions", positions, 0)
    _require_count("rotary_dim", rotary_dim, 2)
    if rotary_dim % 2 or not isinstance(base, Real) or not float(base) > 0:
        raise TensorError(
            f"Rotary tables need an even rotary_dim and a positive base, got {rotary_dim} "
            f"and {base!r}."
        )
    frequencies = float(base) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    angles = np.outer(np.arange(positions), frequencies)
    return np.sin(angles).astype(FLOAT32), np.cos(angles).astype(FLOAT32)


def alibi_slopes(heads: int) -> Array:
    """The series of the largest power of two of heads, then every other one of the next series."""
    _require_count("heads", heads, 1)

    def series(count: int) -> Array:
        return np.exp2(-8 * np.arange(1, count + 1) / count)

    whole = 1 << int(heads).bit_length() - 1
    return np.concatenate([series(whole), series(2 * whole)[::2]])[:heads].astype(FLOAT32)


def logn_table(positions: int, training_length: int) -> Array:
    """max(1, ln(p + 1) / ln(training_length))."""
    _require_count("positions", positions, 0)
    _require_count("training_length", training_length, 2)
    ratios: Array = np.log(np.arange(1, positions + 1)) / np.log(training_length)
    return ratios.clip(min=1).astype(FLOAT32)


def _require_count(name: str, count: object, least: int) -> None:
    if not isinstance(count, Integral) or int(count) < least:
        raise TensorError(f"{name} must be an integer of {least} or more, not {count!r}.")
