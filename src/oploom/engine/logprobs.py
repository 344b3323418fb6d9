"""The model's own log-probabilities, before any bias, penalty, temperature or cut."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from oploom.engine.distribution import Scores, most_likely

Float = TypeVar("Float", np.float32, np.float64)

# Stands for minus infinity, which JSON cannot spell.
_IMPOSSIBLE = np.finfo(np.float32).min


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A chosen token, and in `top` the likeliest ids at its position, best first."""

    token_id: int
    logprob: float
    top: dict[int, float]


def log_softmax(logits: NDArray[Float]) -> NDArray[Float]:
    shifted: NDArray[Float] = np.maximum(logits - logits.max(), _IMPOSSIBLE)
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def token_logprob(logits: Scores, token: int, top_count: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    top = {}
    if top_count:
        likely = most_likely(logits, min(top_count, len(logits)))
        ranked = likely[np.argsort(-logits[likely], kind="stable")[:top_count]]
        top = dict(zip(ranked.tolist(), logprobs[ranked].tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), top)
