"""What a step costs, by its number of tokens, as measured while it serves."""

import math

import numpy as np

_LEARNING_RATE = 0.08
# A step that the system held up must not count for much.
_LARGEST_ERROR = 0.3
_FASTEST_RISE = 1.2
_TOKENS_FOR_THE_PRICE_OF_ONE = 5


class StepCosts:
    """`unit` follows the machine's load and the contexts' lengths. `relative` depends on neither.

    That is because it learns only from pairs of neighbouring steps over the same replies.
    """

    def __init__(self, most_tokens: int) -> None:
        self.unit = 0.0
        """In seconds. It is zero until a step has been seen."""
        self._sizes = np.log(np.arange(most_tokens + 1).clip(1))
        self._logs = np.log(np.hypot(1, np.exp(self._sizes) / _TOKENS_FOR_THE_PRICE_OF_ONE))
        self.relative: list[float] = np.exp(self._logs).tolist()
        self._last = 0, 0, 0.0

    def seconds(self, tokens: int) -> float:
        most = len(self.relative) - 1
        return self.unit * self.relative[min(tokens, most)] * max(1, tokens / most)

    def observe(self, replies: int, tokens: int, seconds: float) -> None:
        if not 0 < tokens < len(self.relative) or seconds <= 0:
            return
        last_replies, last_tokens, last_seconds = self._last
        if replies == last_replies and tokens != last_tokens:
            expected = self.relative[tokens] / self.relative[last_tokens]
            self._learn(tokens, last_tokens, math.log(seconds / last_seconds / expected))
        self._last = replies, tokens, seconds
        unit = seconds / self.relative[tokens]
        self.unit = min(unit, _FASTEST_RISE * self.unit) if self.unit else unit

    def _learn(self, tokens: int, before: int, error: float) -> None:
        larger, smaller = self._sizes[max(tokens, before)], self._sizes[min(tokens, before)]
        # Sizes below both stay, those above both move alike, and those between move in part.
        shares = ((self._sizes - smaller) / (larger - smaller)).clip(0, 1)
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR) * (1 if tokens > before else -1)
        self._logs += _LEARNING_RATE * error * shares
        # No step is dearer than a larger one, or than its tokens would be one by one.
        rising = np.minimum.accumulate(self._logs[::-1])[::-1]
        self._logs = np.minimum.accumulate(rising - self._sizes) + self._sizes
        self.relative = np.exp(self._logs).tolist()
