"""Chooses a token from a row of logits."""

import math
import os
from collections.abc import Sequence

import numpy as np
import xxhash

from oploom.engine.distribution import Scores, candidates, draw
from oploom.engine.options import Options
from oploom.errors import GenerationError


class Sampler:
    """The sampling state of one reply."""

    def __init__(self, options: Options, prompt: Sequence[int], vocab_size: int) -> None:
        self._options = options
        self._seed = int.from_bytes(os.urandom(8)) if options.seed is None else options.seed
        self._position = len(prompt)
        self._biased = np.fromiter(options.logit_bias.keys(), np.intp)
        self._biases = np.fromiter(options.logit_bias.values(), np.float32)
        self._seen = np.zeros(vocab_size, np.bool_)
        self._seen[list(prompt)] = True
        self._reply_counts = np.zeros(vocab_size, np.float32)

    def choose(self, logits: Scores) -> int:
        """The token for the next position. It has no effect on later ones until it is recorded."""
        scores = self.adjust(logits)
        best = int(scores.argmax())
        # argmax takes NaN for the largest value, so one look checks the whole row.
        if not math.isfinite(scores[best]):
            raise GenerationError(
                f"The model's logits for position {self._position} hold NaN or infinity. "
                "Its weights may be damaged."
            )
        if self._options.temperature == 0:
            return best
        tokens, weights = candidates(scores, self._options)
        return int(tokens[draw(weights, _uniform(self._seed, self._position))])

    def record(self, token: int) -> None:
        self._position += 1
        self._seen[token] = True
        self._reply_counts[token] += 1

    def adjust(self, logits: Scores) -> Scores:
        """The logits after the bias and the penalties; `logits` is left as it is."""
        options = self._options
        penalizes = (
            options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        if not (penalizes or options.logit_bias):
            return logits
        scores = logits.copy()
        scores[self._biased] += self._biases
        if penalizes:
            seen = np.flatnonzero(self._seen)
            score, count = scores[seen], self._reply_counts[seen]
            factor = options.repetition_penalty
            scores[seen] = (
                np.where(score < 0, score * factor, score / factor)
                - options.presence_penalty * (count > 0)
                - options.frequency_penalty * count
            )
        return scores


def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that does not depend on which positions were drawn before."""
    return (xxhash.xxh3_64_intdigest(b"%x %x" % (seed, position)) >> 11) / 2**53
