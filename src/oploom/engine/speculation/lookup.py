"""Guesses that a reply will go on as an earlier passage of its own text did."""

from oploom.engine.speculation.tally import Tally

# How often the next token is right after a match of 1, 2, 3... tokens, before any is seen. The last
# three are for matches of at least 8, 16 and 32.
_PRIORS = (0.2, 0.45, 0.6, 0.7, 0.75, 0.77, 0.85, 0.92, 0.94, 0.98)
_LONGEST = 8
"""Of the matches that a search looks for. They grow longer only by coming true."""


class Lookup:
    """It scores its next guess against every token, so it learns without any being tried."""

    def __init__(self, tokens: list[int], start: int) -> None:
        self._tokens = tokens
        # A token for each character: Python then searches in C, and needs no index.
        self._text = "".join(map(chr, tokens[:start]))
        self._source = self._length = 0
        """Where the earlier passage goes on, and how much of it matches."""
        self._tallies = [Tally(prior, 4, 0.95) for prior in _PRIORS]

    def guess(self, most: int, least_chance: float) -> tuple[list[int], list[float]]:
        """Tokens, and for each the chance that it is right with all those before it."""
        for token in self._tokens[len(self._text) :]:
            self._push(token)
        tokens: list[int] = []
        chances, chance = [], 1.0
        for depth in range(most if self._length else 0):
            chance *= self._tally(self._length + depth).rate
            if chance < least_chance:
                break
            beyond = self._source + depth - len(self._text)
            tokens.append(self._tokens[self._source + depth] if beyond < 0 else tokens[beyond])
            chances.append(chance)
        return tokens, chances

    def _tally(self, length: int) -> Tally:
        doublings = (length // _LONGEST).bit_length()
        return self._tallies[min(min(length, _LONGEST - 1) + doublings, len(_PRIORS)) - 1]

    def _push(self, token: int) -> None:
        self._text += chr(token)
        if self._length:
            is_right = self._tokens[self._source] == token
            self._tally(self._length).record(is_right)
            if is_right:
                self._source += 1
                self._length += 1
                return
        self._search()

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        length, found = 0, end
        while length < _LONGEST and (at := text.rfind(text[-length - 1 :], 0, found)) >= 0:
            length += 1
            found = at + length
        if length:
            # After an edit, a copy most likely resumes a little past where it broke off.
            ahead = text.find(text[-length:], max(self._source - length, 0), end)
            self._source = ahead + length if ahead >= 0 else found
        self._length = length
