"""How often guesses of some kind have lately been right."""


class Tally:
    """It starts from a `prior` that counts for `weight` guesses, and older guesses count less."""

    __slots__ = ("_memory", "_prior", "_right", "_total", "_weight", "rate")

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.rate = prior
        self._prior, self._weight, self._memory = prior, weight, memory
        self._right = self._total = 0.0

    def record(self, is_right: bool) -> None:
        self._right += is_right
        self._total += 1
        self.fade(self._memory)

    def fade(self, factor: float) -> None:
        self._right *= factor
        self._total *= factor
        self.rate = (self._right + self._prior * self._weight) / (self._total + self._weight)
