"""A runner with no model, whose logits follow a script and which checks how it is called."""

import itertools

import numpy as np
from support.checkpoints import VOCAB_SIZE

PAGE_TOKENS = 4


class ScriptedRunner:
    """`script` maps all the tokens so far to the next token, or to a whole row of logits."""

    vocab_size = VOCAB_SIZE
    max_step_tokens = 8
    max_step_outputs = 3

    def __init__(self, script, context=64):
        self.context = context
        self.pages = Pages()
        self.chunks = []
        self.closes = 0
        self._script = script

    def step(self, chunks):
        (chunk,) = chunks
        self.chunks.append((chunk.start, len(chunk.tokens), chunk.outputs))
        end = chunk.start + len(chunk.tokens)
        assert 0 < len(chunk.tokens) <= self.max_step_tokens and end <= self.context
        assert chunk.outputs <= min(self.max_step_outputs, len(chunk.tokens))
        for position, token in enumerate(chunk.tokens, chunk.start):
            self.pages.held[chunk.pages[position // PAGE_TOKENS]].append(token)
        history = [token for page in chunk.pages for token in self.pages.held[page]]
        assert len(history) == end
        rows = [self._row(history[: last + 1]) for last in range(end - chunk.outputs, end)]
        return np.array(rows, np.float32).reshape(-1, VOCAB_SIZE)

    def close(self):
        self.closes += 1

    def _row(self, history):
        answer = self._script(history)
        return 10 * (np.arange(VOCAB_SIZE) == answer) if isinstance(answer, int) else answer


class Pages:
    def __init__(self):
        self.held = {}
        self._numbers = itertools.count()

    @property
    def used(self):
        return len(self.held)

    def grow(self, table, tokens):
        while len(table) * PAGE_TOKENS < tokens:
            table.append(next(self._numbers))
            self.held[table[-1]] = []

    def release(self, table):
        while table:
            del self.held[table.pop()]
