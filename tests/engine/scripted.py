"""A runner with no model, whose logits follow a script and which checks how it is called."""

import threading
import time

import numpy as np
from support.checkpoints import VOCAB_SIZE

from oploom.devices import executor_for
from oploom.engine.logprobs import Scorer
from oploom.engine.options import Options
from oploom.engine.pages import PagedState
from oploom.engine.runner import Runner
from oploom.engine.sampling import Chooser
from oploom.engine.scheduler import StepLimits

PAGE_TOKENS = 4
PROMPT = [40, 41, 42]
EOS = 2
ROOMY = StepLimits(tokens=64, outputs=24, mixed_tokens=16)


class Memory:
    """Pages that hold, for each position, all the tokens up to it, as keys and values do."""

    def __init__(self):
        self.held = {}

    def copy_pages(self, copies):
        for source, target in copies:
            self.held[target] = dict(self.held[source])
        copies.clear()

    def write(self, chunk):
        """Store a chunk, and give the tokens up to its end."""
        history = ()
        for position in range(chunk.start + len(chunk.tokens)):
            page = self.held.setdefault(chunk.pages[position // PAGE_TOKENS], {})
            if position >= chunk.start:
                page[position % PAGE_TOKENS] = (*history, chunk.tokens[position - chunk.start])
            assert page[position % PAGE_TOKENS][:-1] == history
            history = page[position % PAGE_TOKENS]
        return list(history)


class ScriptedRunner(Memory):
    """`script` maps all the tokens so far to the next token, or to a whole row of logits.

    Each step takes one of `permits`, so a test can hold the engine still.
    """

    vocab_size = VOCAB_SIZE
    weight_bytes = 1000
    queues_steps = False
    limits = StepLimits(tokens=8, outputs=3, mixed_tokens=4)
    choose = Runner.choose

    def __init__(self, script, context=64, pages=64):
        super().__init__()
        self.context = context
        self.chunks = []
        self.closes = 0
        self.permits = threading.Semaphore(10**9)
        self.scorer = Scorer(executor_for("cpu", 1), 128)
        self._logits = np.empty((128, VOCAB_SIZE), np.float32)
        self._chooser = Chooser(executor_for("cpu", 1), self._logits)
        self._script, self._pages = script, pages

    def new_state(self):
        return PagedState(self._pages, PAGE_TOKENS)

    def step(self, chunks):
        assert self.permits.acquire(timeout=30)
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.limits.tokens
        assert sum(chunk.outputs for chunk in chunks) <= self.limits.outputs
        rows = []
        for chunk in chunks:
            self.chunks.append((chunk.start, len(chunk.tokens), chunk.outputs))
            history = self.write(chunk)
            end = len(history)
            assert chunk.outputs <= len(chunk.tokens) and end <= self.context
            rows += [self._row(history[: last + 1]) for last in range(end - chunk.outputs, end)]
        self._logits[: len(rows)] = np.reshape(rows, (-1, VOCAB_SIZE))
        return self._logits[: len(rows)]

    def close(self):
        self.closes += 1

    def _row(self, history):
        answer = self._script(history)
        return 10 * (np.arange(VOCAB_SIZE) == answer) if isinstance(answer, int) else answer


def checksum(history):
    """A next token that depends on every earlier one, and is never EOS."""
    return 3 + hash(tuple(history)) % (VOCAB_SIZE - 3)


def complete(engine, prompt=PROMPT, **options):
    return engine.stream(prompt, Options(**options)).result()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def wait_until_idle(engine):
    wait_until(
        lambda: not (stats := engine.stats()).running + stats.waiting + stats.used_cache_tokens
    )
