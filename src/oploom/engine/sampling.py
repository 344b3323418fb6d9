"""Puts the options and the history of replies into the inputs of the Sample operator."""

import os
import struct
from array import array
from collections.abc import Sequence

import numpy as np
import xxhash

from oploom.engine.options import Options
from oploom.graph import GraphBuilder
from oploom.ops.sampling import Choice, Sample
from oploom.runtime import Executor, Plan
from oploom.tensor import INT32, Array, Dim, Tensor

_USUAL_WORDS = 1 << 18
_MOST_K = 2**31
_KEY = struct.Struct("<2I")


class Choices:
    """The choices of one step."""

    def __init__(self) -> None:
        self.table = array("d")
        self.words = array("i")

    def __len__(self) -> int:
        return len(self.table) // Choice.WIDTH


class Chooser:
    """Makes choices from the first rows of one array of logits."""

    def __init__(self, executor: Executor, logits: Array | Tensor) -> None:
        home = logits.device if isinstance(logits, Tensor) else None
        self._executor = Executor(d for d in executor.devices if d is home or d.has_host_memory)
        self._logits = logits
        self._bind(_USUAL_WORDS)

    def choose(self, rows: int, choices: Choices) -> list[int]:
        if count := len(choices):
            if len(choices.words) > len(self._words):
                self._bind(2 * len(choices.words))
            self._table[: len(choices.table)] = choices.table
            self._words[: len(choices.words)] = choices.words
            self._run(count, rows, len(choices.words))
        return self._tokens[:count].tolist()

    def _bind(self, most_words: int) -> None:
        table, words = np.empty((self._logits.shape[0], Choice.WIDTH)), np.empty(most_words, INT32)
        # The tokens come to where the first input is, which is the host.
        inputs = {"choices": table, "logits": self._logits, "words": words}
        dims = {name: Dim(name, each.shape[0]) for name, each in inputs.items()}
        g = GraphBuilder("choose", list(inputs), ["tokens"])
        g.add(Sample(), ["logits", "choices", "words"], ["tokens"])
        self._run, (tokens,) = Plan(g.build(), self._executor, dims=dims).bind(*inputs.values())
        self._table, self._words, self._tokens = (
            each.reshape(-1).data for each in (table, words, tokens.numpy())
        )


class Sampler:
    """How one reply is sampled. A draw depends on the seed and the position, not on past draws."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._seed = int.from_bytes(os.urandom(8)) if options.seed is None else options.seed
        self._settings = (
            *(options.temperature, min(options.top_k, _MOST_K), options.top_p, options.min_p),
            *(options.repetition_penalty, options.presence_penalty, options.frequency_penalty),
        )
        self._biases = b"".join(struct.pack("if", *pair) for pair in options.logit_bias.items())
        self._position = len(prompt)
        self._penalizes = self._settings[-3:] != (1, 0, 0)
        self._prompt = array("i", set(prompt) if options.repetition_penalty != 1 else ())
        self._reply = array("i")

    def record(self, token: int) -> None:
        self._position += 1
        self._reply.append(token)

    def add_choices(
        self,
        choices: Choices,
        row: int,
        guesses: Sequence[int] = (),
        masks: Sequence[bytes] = (),
        skipped: int = 0,
    ) -> None:
        """Choose from `row` on: the next token, then the one after each guess, were it right.

        The first `skipped` of these choices are left out.
        """
        words, first = choices.words, len(choices.words)
        words.frombytes(self._biases)
        history = reply = end = len(words)
        if self._penalizes:
            reply = history + len(self._prompt)
            end = reply + len(self._reply)
            words += self._prompt + self._reply
            words.extend(guesses)
        for depth in range(skipped, len(guesses) + 1):
            key = xxhash.xxh3_64_digest(b"%x %x" % (self._seed, self._position + depth))
            last, mask = end + depth * self._penalizes, len(words)
            if masks:
                words.frombytes(masks[depth])
            spans = first, history, history, last, reply, last, mask, len(words)
            choices.table.extend(
                (*self._settings, row + depth - skipped, *_KEY.unpack(key), *spans)
            )
