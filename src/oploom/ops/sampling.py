"""The choice of tokens from logits."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import INT32, Array, TensorType

FAILED = -1
# Dividing by less could overflow float32, and this is already as good as greedy.
COLDEST = 1e-12
LATEST = 1 - 2**-24


class Choice(IntEnum):
    """The columns of a choice. Each pair from BIASES on is a span of the words, end excluded."""

    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    REPETITION_PENALTY = 4
    PRESENCE_PENALTY = 5
    FREQUENCY_PENALTY = 6
    ROW = 7
    KEY = 8
    """Two 32-bit numbers, which decide the draw."""
    BIASES = 10
    """Token ids, each followed by the bits of a float32."""
    HISTORY = 12
    """The tokens that the repetition penalty applies to."""
    REPLY = 14
    """The end of the history that the other penalties count."""
    MASK = 16
    """A bit for each allowed token, lowest first. A span that is too short allows all."""
    WIDTH = 18


@dataclass(frozen=True)
class Sample(Operator):
    """A token for each row of `choices`, or FAILED if its logits hold NaN or leave no finite best.

    The tokens that pass the cuts run a race, each with a random time that depends only on the key
    and on its id. So two models that nearly agree on the odds nearly always draw the same token.
    """

    def infer_shape(self, logits: TensorType, choices: TensorType, words: TensorType) -> TensorType:
        self.require_floats(logits=logits)
        self.require(len(logits.shape) == 2, f"logits as [rows, vocabulary], got {logits}")
        self.require_width(logits)
        self.require(
            choices.shape[1:] == (Choice.WIDTH,) and choices.dtype == np.float64,
            f"choices as float64 [rows, {Choice.WIDTH:d}], got {choices}",
        )
        self.require(
            len(words.shape) == 1 and words.dtype == INT32, f"words as 1-D int32, got {words}"
        )
        return TensorType(choices.shape[:1], INT32)

    def run(self, logits: Array, choices: Array, words: Array) -> Array:
        return np.array([_choose(logits, choice, words) for choice in choices], INT32)


def scramble(tokens: Any, key: Any) -> Any:
    """Random bits for vectors of uint32, in NumPy and in kernels alike."""
    for word in key:
        tokens = tokens ^ word
        tokens = (tokens ^ tokens >> 16) * 0x7FEB352D
        tokens = (tokens ^ tokens >> 15) * 0x846CA68B
    return tokens ^ tokens >> 16


def adjust(logits: Array, choice: Array, words: Array) -> Array:
    """A row's scores after the mask, the biases and the penalties."""

    def span(column: Choice) -> Array:
        start, end = np.clip(choice[column : column + 2], 0, len(words)).astype(int)
        return words[start:end]

    def are_tokens(ids: Array) -> Array:
        return (ids >= 0) & (ids < len(scores))

    scores = wide(logits).copy()
    allowed = np.unpackbits(span(Choice.MASK).view(np.uint8), bitorder="little")
    if len(allowed) >= len(scores):
        scores[allowed[: len(scores)] == 0] = -np.inf
    biases = span(Choice.BIASES)
    ids, amounts = biases[: len(biases) // 2 * 2].reshape(-1, 2).T
    np.add.at(scores, ids[are_tokens(ids)], amounts[are_tokens(ids)].view(np.float32))

    history, reply = (ids[are_tokens(ids)] for ids in map(span, (Choice.HISTORY, Choice.REPLY)))
    seen = np.unique(history)
    count = np.bincount(reply, minlength=len(scores))[seen].astype(np.float32)
    factor, presence, frequency = wide(choice[Choice.REPETITION_PENALTY : Choice.ROW])
    repeated = np.where(scores[seen] < 0, scores[seen] * factor, scores[seen] / factor)
    scores[seen] = repeated - presence * (count > 0) - frequency * count
    return scores


def odds(scores: Array, choice: Array) -> Array:
    """Each token's weight against the likeliest's, or 0 if it is cut. Ties at a cut all pass."""
    temperature, top_k, top_p, min_p = choice[: Choice.REPETITION_PENALTY]
    weights: Array = np.exp((scores - scores.max()).astype(np.float64) / max(temperature, COLDEST))
    if 1 <= top_k < len(scores):
        weights[scores < np.sort(scores)[-int(top_k)]] = 0
    if top_p < 1:
        heaviest = np.sort(weights)[::-1]
        last = np.searchsorted(heaviest.cumsum(), top_p * weights.sum())
        weights[weights < heaviest[min(last, len(weights) - 1)]] = 0
    weights[weights < min(min_p, 1)] = 0
    return weights


def _choose(logits: Array, choice: Array, words: Array) -> int:
    if not 0 <= choice[Choice.ROW] < len(logits):
        return FAILED
    row = logits[int(choice[Choice.ROW])]
    scores = adjust(row, choice, words)
    if np.isnan(wide(row)).any() or not np.isfinite(scores.max()):
        return FAILED
    if not choice[Choice.TEMPERATURE] > 0:
        return int(scores.argmax())
    key = choice[Choice.KEY : Choice.KEY + 2].astype(np.uint32)
    bits = scramble(np.arange(len(scores), dtype=np.uint32), key)
    uniform = np.minimum((wide(bits >> 1) + np.float32(0.5)) * np.float32(2**-31), LATEST)
    return int((odds(scores, choice) / -np.log1p(-uniform.astype(np.float64))).argmax())
