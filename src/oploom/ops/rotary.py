"""Rotary position embeddings."""

from dataclasses import dataclass

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import FLOAT32, Array, TensorType


@dataclass(frozen=True)
class RotaryAngles(Operator):
    """`scale` times the cosine and the sine of position * frequency, as [tokens, 2, pairs]."""

    scale: float = 1.0

    def infer_shape(self, positions: TensorType, frequencies: TensorType) -> TensorType:
        self.require_indices(1, positions=positions)
        self.require_floats(frequencies=frequencies)
        self.require(len(frequencies.shape) == 1, f"1-D frequencies, got {frequencies}")
        return TensorType((positions.shape[0], 2, self.require_width(frequencies)), FLOAT32)

    def run(self, positions: Array, frequencies: Array) -> Array:
        # The product is rounded to float32, as it was when the models were trained.
        angles = np.outer(wide(positions), wide(frequencies))
        table: Array = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return table * self.scale


@dataclass(frozen=True)
class Rope(Operator):
    """Turn channel j of each head of x [tokens, heads, size] with channel j + pairs.

    `angles` comes from RotaryAngles. Channels from 2 * pairs on stay as they are.
    """

    def infer_shape(self, x: TensorType, angles: TensorType) -> TensorType:
        self.require_floats(x=x, angles=angles)
        self.require(len(x.shape) == 3, f"x as [tokens, heads, size], got {x}")
        self.require(
            angles.shape[:-1] == (x.shape[0], 2) and 0 < 2 * angles.shape[2] <= x.shape[2],
            f"angles as [{x.shape[0]}, 2, at most {x.shape[2] // 2}], got {angles}",
        )
        return x

    def run(self, x: Array, angles: Array) -> Array:
        pairs = angles.shape[2]
        cos, sin = wide(angles[:, :1]), wide(angles[:, 1:])
        a, b, rest = np.split(wide(x), [pairs, 2 * pairs], axis=-1)
        turned = np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1)
        return turned.astype(x.dtype, copy=False)

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        return (0, 1)
