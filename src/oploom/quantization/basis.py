"""The coordinates in which matrices with one input are rounded, and the Hessian there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from oploom.errors import CheckpointError
from oploom.ops.rotation import rotate, unrotate
from oploom.quantization.rounding import round_rows
from oploom.quantization.samples import token_weights, weighted
from oploom.quantization.triangles import cholesky, solve
from oploom.quantization.walk import Stage, State
from oploom.tensor import FLOAT32, Array, Encoded, Tensor
from oploom.tensor.encodings import ENCODINGS

# Relative to the Hessian's mean diagonal. Few tokens for each channel make it unreliable.
_LEAST_DAMPING, _DAMPING_BY_SCARCITY = 0.01, 1.5
_WEAKEST_COLUMN = 1e-3
# Rows times candidates. The search's arrays must stay in a core's own cache.
_SEARCHED_AT_ONCE = 6144
_MOST_ROWS = 2048


@dataclass(frozen=True)
class Basis:
    """`factor` is the Cholesky factor of the damped Hessian of rotate(x * channels)."""

    channels: Tensor
    factor: Array

    @classmethod
    def of(cls, stage: Stage, matrices: Mapping[str, Array], states: Sequence[State]) -> Self:
        with np.errstate(invalid="ignore", over="ignore"):
            channels = _column_sizes(list(matrices.values()))
            hessian, tokens = _hessian(stage, states, len(channels))
            level = (hessian.diagonal() * np.square(channels)).mean()
        if not np.isfinite(level):
            raise CheckpointError(
                f"{' or '.join(matrices)}, or the input there, holds NaN or infinity. "
                "The model's weights may be damaged."
            )
        hessian *= channels / (level or 1)
        hessian *= channels[:, None]
        hessian = rotate(hessian)
        hessian = rotate(hessian.T)
        damping = _LEAST_DAMPING + _DAMPING_BY_SCARCITY * len(channels) / tokens
        hessian[np.diag_indices_from(hessian)] += damping
        factor = cholesky(hessian)
        factor *= np.sqrt(level or 1)
        return cls(Tensor(channels), factor)

    def quantize(self, matrix: Array, encoding: str, candidates: int) -> Encoded:
        """`candidates` is how many multipliers to try for each group."""
        step, channels = min(_SEARCHED_AT_ONCE // candidates, _MOST_ROWS), self.channels.numpy()
        pieces = (rotate(matrix[i : i + step] / channels) for i in range(0, len(matrix), step))
        data = [round_rows(rows, self.factor, ENCODINGS[encoding], candidates) for rows in pieces]
        return Encoded(Tensor(np.concatenate(data)), encoding, len(channels), self.channels)

    def regress(self, products: Array) -> Array:
        """The matrix that best predicts y from the inputs x, given y.T @ x."""
        channels = self.channels.numpy()
        rotated = solve(self.factor, rotate(products * channels))
        matrix: Array = unrotate(rotated, len(channels)) * channels
        return matrix


def _column_sizes(matrices: Sequence[Array]) -> Array:
    """Channels that make all columns equally large.

    Compensation leaves a loss of about the weights' mean square times the geometric mean of the
    Hessian's eigenvalues, and these channels minimize that, whatever the inputs.
    """
    pieces = (
        each[i : i + _MOST_ROWS] for each in matrices for i in range(0, len(each), _MOST_ROWS)
    )
    squares = np.sum([np.square(piece, dtype=FLOAT32).sum(0) for piece in pieces], axis=0)
    sizes: Array = np.sqrt(squares / (squares.mean() or 1) + _WEAKEST_COLUMN)
    return sizes


def _hessian(stage: Stage, states: Sequence[State], width: int) -> tuple[Array, float]:
    """With the number of tokens that it rests on."""
    if stage.source is None:  # An embedding's error counts alike in every direction.
        return np.eye(width, dtype=FLOAT32), np.inf
    hessian, tokens = np.zeros((width, width), FLOAT32), 0
    for x in weighted(stage.source, states, token_weights(stage, states)):
        hessian += x.T @ x
        tokens += len(x)
    return hessian, tokens
