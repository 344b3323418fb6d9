"""The model's own log-probabilities, before any bias, penalty, temperature or cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from oploom import ops
from oploom.engine.logits import Logits
from oploom.errors import GenerationError
from oploom.runtime import Executor, Plan
from oploom.tensor import Dim

# Stands for minus infinity, which JSON cannot spell.
_IMPOSSIBLE = np.finfo(np.float32).min


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A chosen token, and in `top` the likeliest ids at its position, best first."""

    token_id: int
    logprob: float
    top: dict[int, float]


class Scorer:
    """Scores tokens against up to `most_rows` rows of logits at a time."""

    def __init__(self, executor: Executor, most_rows: int) -> None:
        dims = {"x": Dim("rows", most_rows)}
        self._log_softmax = Plan(ops.LogSoftMax(), executor, dims=dims)
        self._top = lru_cache(32)(lambda count: Plan(ops.TopK(count), executor, dims=dims))

    def score(self, logits: Logits, tokens: Sequence[int], top_count: int) -> list[TokenLogprob]:
        """An entry for each token, from the row with its index."""
        logprobs = self._log_softmax(np.asarray(logits[: len(tokens)])).numpy()
        chosen = np.maximum(logprobs[np.arange(len(tokens)), tokens], _IMPOSSIBLE)
        if np.isnan(chosen).any():
            raise GenerationError(
                "The model's logits hold NaN or infinity. Its weights may be damaged."
            )
        tops: list[dict[int, float]] = [{} for _ in tokens]
        if top_count:
            values, ids = self._top(min(top_count, logprobs.shape[1]))(logprobs)
            rows = zip(ids.numpy().tolist(), np.maximum(values, _IMPOSSIBLE).tolist(), strict=True)
            tops = [dict(zip(*row, strict=True)) for row in rows]
        return list(map(TokenLogprob, tokens, chosen.tolist(), tops))
