"""Chunks of many sequences as the inputs of one step."""

from array import array
from collections.abc import Sequence

import numpy as np

from oploom.engine.scheduler import Chunk, StepLimits
from oploom.tensor import INT32, Array, Dim


class RaggedBatch:
    """`arrays` are the STEP_INPUTS at their largest. Each `fill` overwrites their first rows."""

    def __init__(self, limits: StepLimits, most_pages: int) -> None:
        tokens = Dim("tokens", limits.tokens)
        self.dims = {
            "tokens": tokens,
            "positions": tokens,
            "sequences": tokens,
            "page_table": Dim("sequences", limits.tokens),
            "wanted": Dim("outputs", limits.outputs),
        }
        shapes = *[(limits.tokens,)] * 3, (limits.tokens, most_pages), (limits.outputs,)
        self.arrays: list[Array] = [np.zeros(shape, INT32) for shape in shapes]
        self._views = [each.reshape(-1).data for each in self.arrays]
        self._most_pages = most_pages

    def fill(self, chunks: Sequence[Chunk]) -> tuple[int, int, int]:
        """Give the numbers of tokens, sequences and outputs."""
        tokens, positions, sequences, page_table, wanted = self._views
        row = outputs = 0
        for number, chunk in enumerate(chunks):
            for position, token in enumerate(chunk.tokens, chunk.start):
                tokens[row], positions[row], sequences[row] = token, position, number
                row += 1
            for each in range(row - chunk.outputs, row):
                wanted[outputs] = each
                outputs += 1
            start = number * self._most_pages
            page_table[start : start + len(chunk.pages)] = array("i", chunk.pages)
        return row, len(chunks), outputs

    def copy_of(self, chunks: Sequence[Chunk]) -> list[Array]:
        """The inputs at their own lengths, as a plain call of the plan takes them."""
        tokens, sequences, outputs = self.fill(chunks)
        lengths = tokens, tokens, tokens, sequences, outputs
        return [each[:length].copy() for each, length in zip(self.arrays, lengths, strict=True)]
