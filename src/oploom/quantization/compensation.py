"""Quantizes a model stage by stage, each making up for the errors of those before it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from oploom.formats.quantized import STORED_ENCODINGS
from oploom.quantization.basis import Basis
from oploom.quantization.matrices import floats_of
from oploom.quantization.progress import Progress
from oploom.quantization.samples import token_weights, weighted
from oploom.quantization.walk import Advance, Stage, State, Walk, start
from oploom.tensor import FLOAT32, Array, Encoded, Weight

_CANDIDATES = 8
# The whole correction would fit the calibration text's accidents too.
_CORRECTION = 0.5


def quantize_matrices(
    walk: Walk,
    weights: Mapping[str, Weight],
    bits: Mapping[str, int],
    sequences: Sequence[list[int]],
    progress: Progress,
) -> dict[str, Encoded]:
    """The calibration text goes through the quantized model and the original side by side."""
    states, originals = ([start(each) for each in sequences] for _ in range(2))
    head = walk.stages[-1]
    encoded: dict[str, Encoded] = {}
    for stage in progress(walk.stages, "Quantizing"):
        # A table that is also the head waits for the head's inputs.
        if stage is head or stage.matrices != head.matrices:
            matrices = {name: floats_of(weights[name]) for name in stage.matrices}
            basis = Basis.of(stage, matrices, states)
            if stage is not head:
                matrices = _corrected(matrices, stage, basis, states, originals)
            for name, matrix in matrices.items():
                encoded[name] = basis.quantize(matrix, STORED_ENCODINGS[bits[name]], _CANDIDATES)
        if stage is not head:
            _advance_all(states, walk.compile(stage, {**weights, **encoded}, is_quantized=True))
            _advance_all(originals, walk.compile(stage, weights))
    return encoded


def _advance_all(states: list[State], advance: Advance) -> None:
    for number, state in enumerate(states):
        states[number] = advance(state)


def _corrected(
    matrices: dict[str, Array],
    stage: Stage,
    basis: Basis,
    states: Sequence[State],
    originals: Sequence[State],
) -> dict[str, Array]:
    """Matrices that, from the quantized model's inputs, come nearer to the original's outputs."""
    if stage.source is None:
        return matrices
    factors = token_weights(stage, states)

    def drifts(name: str) -> Iterator[tuple[Array, Array]]:
        both = weighted(name, states, factors), weighted(name, originals, factors)
        return (
            (ours, np.subtract(theirs, ours, out=theirs))
            for ours, theirs in zip(*both, strict=True)
        )

    wide = {name: matrix.astype(FLOAT32) for name, matrix in matrices.items()}
    if stage.residual is None:
        products = reduce(np.add, (drift.T @ x for x, drift in drifts(stage.source)))
        mix = _CORRECTION * basis.regress(products)
        return {name: matrix + matrix @ mix for name, matrix in wide.items()}

    # What is added to the residual can also make up for the residual's own drift.
    [(name, matrix)] = wide.items()
    batches = zip(drifts(stage.source), drifts(stage.residual), strict=True)
    products = reduce(
        np.add, ((drift @ matrix.T + missing).T @ x for (x, drift), (_, missing) in batches)
    )
    return {name: matrix + _CORRECTION * basis.regress(products)}
