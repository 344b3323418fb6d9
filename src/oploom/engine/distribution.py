"""Temperature, top-k, top-p and min-p, and the draw from what they leave.

This runs between every two steps of the model, so nothing here sorts a whole vocabulary that it
can thin out first, or takes a running sum of one.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from oploom.engine.options import Options

Scores = NDArray[np.float32]
TokenIds = NDArray[np.intp]

# Dividing by less could overflow float32, and this is already as good as greedy.
_COLDEST = 1e-12
_BLOCK = 512


def candidates(scores: Scores, options: Options) -> tuple[TokenIds, Scores]:
    """The tokens that pass the cuts, in id order, and their odds against the likeliest.

    Tokens that tie at the edge of a cut all pass.
    """
    if 0 < options.top_k < len(scores):
        tokens = most_likely(scores, options.top_k)
        scores = scores[tokens]
    else:
        tokens = _all_tokens(len(scores))
    weights = scores - scores.max()
    weights *= 1 / max(options.temperature, _COLDEST)
    np.exp(weights, out=weights)
    least = max(options.min_p, _nucleus_edge(weights, options.top_p))
    if least == 0:
        return tokens, weights
    kept = np.flatnonzero(weights >= least)
    return tokens[kept], weights[kept]


def draw(weights: Scores, uniform: float) -> int:
    """The index that a number from [0, 1) selects, with odds in proportion to `weights`."""
    return _first_beyond(weights, uniform * float(weights.sum()))


def most_likely(scores: Scores, count: int) -> TokenIds:
    """The ids of the `count` highest scores and of any that tie with them, in id order."""
    return np.flatnonzero(scores >= np.partition(scores, -count)[-count])


@lru_cache(maxsize=4)
def _all_tokens(vocab_size: int) -> TokenIds:
    return np.arange(vocab_size)


def _nucleus_edge(weights: Scores, top_p: float) -> float:
    """The lightest weight among the heaviest ones that make up `top_p` of the total."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # All lighter weights together fall short of the mass to cut, so they need no sorting.
    negligible = min((1 - top_p) * total / len(weights), 1.0)
    heavy = weights.compress(weights >= negligible)
    heavy.sort()
    return float(heavy[_first_beyond(heavy, float(heavy.sum()) - top_p * total)])


def _first_beyond(weights: Scores, mass: float) -> int:
    """Where the running sum first exceeds `mass`."""
    # Plain sums are vectorized and running sums are not, so the block is found first.
    starts = np.arange(0, len(weights), _BLOCK)
    block, rest = _scan(np.add.reduceat(weights, starts), mass)
    start = block * _BLOCK
    return start + _scan(weights[start : start + _BLOCK], rest)[0]


def _scan(weights: Scores, mass: float) -> tuple[int, float]:
    """Where the running sum first exceeds `mass`, and how much of `mass` is left there."""
    sums = weights.cumsum(dtype=np.float64)
    # Rounding can put `mass` past the end, which must not select a trailing zero.
    index = int(min(sums.searchsorted(mass, side="right"), sums.searchsorted(sums[-1])))
    return index, mass - (float(sums[index - 1]) if index else 0.0)
