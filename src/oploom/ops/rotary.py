"""Rotary position embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import FLOAT32, Array, Size, TensorType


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


@dataclass(frozen=True)
class Turn:
    """Which channels of a head turn together: j and j + distance, or 2j and 2j + 1 if that is 1."""

    pairs: int
    distance: int
    parts: int = 1
    """A head has so many equal parts, each with a position of its own."""


@dataclass(frozen=True)
class RotatePosition(Operator):
    """Turn pairs of channels in place, by the rows of sin and cos [P, >= r / 2] that ids pick.

    Pair (a, b) becomes (a * cos - b * sin, a * sin + b * cos). r is `rotary_dim`.
    """

    in_place = True
    batch_first: ClassVar[bool] = False
    """Whether x is [B, S, H, D] with ids [B, S], rather than [S, B, H, D] with ids [2B, S]."""
    rotary_dim: int | None = None

    def turn(self, head_size: int) -> Turn:
        raise NotImplementedError

    def infer_shape(
        self, x: TensorType, ids: TensorType, sin: TensorType, cos: TensorType
    ) -> TensorType:
        self.require_floats(x=x, sin=sin, cos=cos)
        self.require_axes(4, x=x)
        self.require_axes(2, sin=sin, cos=cos)
        self.require_indices(2, ids=ids)
        wanted = x.shape[:2] if self.batch_first else (2 * x.shape[1], x.shape[0])
        self.require(ids.shape == wanted, f"ids of {list(wanted)} for {x}, got {ids}")
        pairs = self.turn(x.shape[3]).pairs
        self.require(
            sin.shape == cos.shape and sin.shape[1] >= pairs,
            f"sin and cos of one shape, at least {pairs} wide, got {sin} and {cos}",
        )
        return x

    def run(self, x: Array, ids: Array, sin: Array, cos: Array) -> Array:
        turn = self.turn(x.shape[3])
        first = np.arange(turn.pairs) * (2 if turn.distance == 1 else 1)
        for part, channels in enumerate(np.split(x, turn.parts, axis=-1)):
            positions = ids if self.batch_first else ids[part::2].T
            s, c = (wide(table[positions, None, : turn.pairs]) for table in (sin, cos))
            a, b = wide(channels[..., first]), wide(channels[..., first + turn.distance])
            channels[..., first], channels[..., first + turn.distance] = (
                a * c - b * s,
                a * s + b * c,
            )
        return x

    def index_limits(self, *inputs: TensorType) -> Mapping[int, Size]:
        return {1: inputs[2].shape[0]}

    def _pairs(self, channels: int) -> int:
        turned = channels if self.rotary_dim is None else self.rotary_dim
        self.require(
            0 < turned <= channels and turned % 2 == 0,
            f"an even rotary_dim from 2 to {channels}, got {turned}",
        )
        return turned // 2


@dataclass(frozen=True)
class LlamaRotatePosition2D(RotatePosition):
    """x [B, S, H, D]: channel j turns with j + r / 2, at position ids[b, s]. r is D by default."""

    batch_first = True

    def turn(self, head_size: int) -> Turn:
        return Turn(self._pairs(head_size), distance=self._pairs(head_size))


@dataclass(frozen=True)
class RotatePosition2D(RotatePosition):
    """x [S, B, H, D]: in half u of a head, j turns with j + D / 4, at position ids[2b + u, s]."""

    def turn(self, head_size: int) -> Turn:
        self.require(head_size % 4 == 0, f"a head size that 4 divides, got {head_size}")
        return Turn(self._pairs(head_size // 2), distance=head_size // 4, parts=2)


@dataclass(frozen=True)
class NearlyRotatePosition2D(RotatePosition):
    """x [S, B, H, D]: channel 2j turns with 2j + 1, at position ids[2b, s]."""

    index_row_step = 2
    rotary_dim: int | None = 64

    def turn(self, head_size: int) -> Turn:
        return Turn(self._pairs(head_size), distance=1)
