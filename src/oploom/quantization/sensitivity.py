"""Measures how much the predictions suffer when one matrix alone is quantized."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from oploom.formats.quantized import STORED_ENCODINGS
from oploom.quantization.allocation import FEWEST_BITS
from oploom.quantization.basis import Basis
from oploom.quantization.matrices import floats_of
from oploom.quantization.progress import Progress
from oploom.quantization.walk import Stage, State, Walk, start
from oploom.tensor import Array, Tensor, Weight

_SEQUENCES = 12
_PROBE_TOKENS = 128
_CANDIDATES = 1
# One matrix's error would otherwise drown in the rounding of bfloat16 activations.
_AMPLIFICATION = 4

Names = tuple[str, ...]


def measure_losses(
    walk: Walk, weights: Mapping[str, Weight], sequences: Sequence[list[int]], progress: Progress
) -> dict[Names, float]:
    """The KL divergence that each set of matrices causes with the fewest bits.

    At each set, a probe leaves the original model with that set's error, and goes on without more.
    """
    original = start(_spliced(sequences[-1], sequences[len(sequences) // 2]))
    samples = [start(each) for each in sequences[:_SEQUENCES]]
    probes: list[tuple[Names, State]] = []
    # Inside a layer a state is several times larger, so the many probes rest only between layers.
    layers = [list(stages) for _, stages in groupby(walk.stages[:-1], lambda stage: stage.layer)]
    losses: defaultdict[Names, float] = defaultdict(float)
    for stages in progress([*layers, walk.stages[-1:]], "Measuring sensitivity"):
        advances = [walk.compile(stage, weights) for stage in stages]
        behind = [(names, state, 0) for names, state in probes]
        for done, (stage, advance) in enumerate(zip(stages, advances, strict=True), 1):
            for names, spoiled in _spoiled(stage, weights, samples):
                behind.append((names, walk.compile(stage, {**weights, **spoiled})(original), done))
            original = advance(original)
            samples = [] if stage is walk.stages[-1] else [advance(each) for each in samples]
        probes = []
        while behind:
            names, state, done = behind.pop()
            for advance in advances[done:]:
                state = advance(state)
            if samples:
                probes.append((names, state))
            else:
                losses[names] += _divergence(original, state) / _AMPLIFICATION**2
    return losses


def _spliced(first: list[int], second: list[int]) -> list[int]:
    """The start of one sequence, then the end of another."""
    half = min(_PROBE_TOKENS, len(first)) // 2
    return first[:half] + second[-half:]


def _spoiled(
    stage: Stage, weights: Mapping[str, Weight], samples: list[State]
) -> Iterator[tuple[Names, dict[str, Weight]]]:
    matrices = {name: floats_of(weights[name]) for name in stage.matrices}
    basis = Basis.of(stage, matrices, samples)

    def spoil(matrix: Array) -> Tensor:
        values = floats_of(basis.quantize(matrix, STORED_ENCODINGS[FEWEST_BITS], _CANDIDATES))
        values -= matrix
        values *= _AMPLIFICATION
        values += matrix
        return Tensor(values.astype(matrix.dtype, copy=False))

    # A pair, such as a gate and what it gates, runs as one kernel only with one encoding.
    for names in [stage.matrices] if len(matrices) == 2 else [(name,) for name in matrices]:
        yield names, {name: spoil(matrices[name]) for name in names}


def _divergence(original: State, probe: State) -> float:
    """KL(original || probe), row by row so that the work stays in cache."""
    total = 0.0
    for theirs, ours in zip(original["logits"], probe["logits"], strict=True):
        theirs, ours = theirs - theirs.max(), ours - ours.max()
        odds = np.exp(theirs)
        total += (odds * (theirs - ours)).sum() / odds.sum() + np.log(
            np.exp(ours).sum() / odds.sum()
        )
    return float(total) / len(probe["logits"])
