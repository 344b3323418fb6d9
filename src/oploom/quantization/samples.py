"""The calibration tokens at one stage, as weighted rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from oploom.quantization.walk import Stage, State
from oploom.tensor import FLOAT32, Array

# A few tokens, the attention sinks, have activations so large that they would hide all others.
_MOST_ENERGY = 10
_SEQUENCES_AT_ONCE = 16


def token_weights(stage: Stage, states: Sequence[State]) -> list[Array]:
    """For each sequence, factors that hold every token's energy to some times the median."""
    weights = [np.ones(1, FLOAT32)] * len(states)
    for name in filter(None, (stage.source, stage.residual)):
        energies = [np.square(_rows(state[name])).sum(1, keepdims=True) for state in states]
        most = _MOST_ENERGY * np.median(np.concatenate(energies)) or 1
        pairs = zip(weights, energies, strict=True)
        weights = [np.minimum(so_far, np.maximum(each / most, 1) ** -0.5) for so_far, each in pairs]
    return weights


def weighted(name: str, states: Sequence[State], weights: Sequence[Array]) -> Iterator[Array]:
    """One activation of all tokens, in batches that make efficient products."""
    for start in range(0, len(states), _SEQUENCES_AT_ONCE):
        batch = slice(start, start + _SEQUENCES_AT_ONCE)
        rows = np.concatenate([_rows(state[name]) for state in states[batch]])
        rows *= np.concatenate(weights[batch])
        yield rows


def _rows(activation: Array) -> Array:
    return activation.reshape(-1, activation.shape[-1])
