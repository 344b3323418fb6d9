"""One reply in the making: tokens in, deltas out. It does not know who runs the model."""

from collections.abc import Set
from time import perf_counter

from oploom.engine.constraints import Constraint
from oploom.engine.jobs import Job
from oploom.engine.logits import Logits
from oploom.engine.logprobs import Scorer, TokenLogprob
from oploom.engine.options import Options
from oploom.engine.results import Delta, FinishReason, Usage
from oploom.engine.sampling import Sampler
from oploom.errors import GenerationError
from oploom.ops.sampling import FAILED
from oploom.tensor import Array
from oploom.text import TextStream


class Reply(Job):
    """It ends at EOS, a stop string, the end of its grammar, `max_tokens` or the context's end."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        *,
        text: TextStream,
        constraint: Constraint | None,
        scorer: Scorer,
        eos_token_ids: Set[int],
        context: int,
    ) -> None:
        super().__init__(prompt, len(prompt) - 1 if options.prompt_logprobs is None else 0)
        self.options = options
        self.prompt_tokens = len(prompt)
        self.full_length = min(context, len(prompt) + (options.max_tokens or context))
        self.sampler = Sampler(options, prompt)
        self.constraint = constraint
        self.has_ended = False
        self._text = text
        self._scorer = scorer
        self._eos_token_ids = (
            frozenset() if options.ignore_eos and not constraint else eos_token_ids
        )
        self._prompt_logprobs: list[TokenLogprob] | None = (
            None if options.prompt_logprobs is None else []
        )

    @property
    def most_guesses(self) -> int:
        """The last token of a reply is never read by the model, so it is never guessed."""
        return max(self.full_length - len(self.tokens) - 1, 0)

    def read(self, logits: Array, position: int) -> None:
        assert self._prompt_logprobs is not None
        following = self.tokens[position + 1 : position + 1 + len(logits)]
        top_count = self.options.prompt_logprobs or 0
        self._prompt_logprobs += self._scorer.score(logits, following, top_count)

    def accept(self, chosen: list[int], guesses: list[int], logits: Logits, row: int) -> int:
        """Add each chosen token that rests only on right guesses. Give the number of those guesses.

        The tokens were chosen from `logits`, from `row` on.
        """
        for depth, token in enumerate(chosen):
            if token == FAILED:
                raise GenerationError(
                    f"The model's logits for position {len(self.tokens)} hold NaN or infinity. "
                    "Its weights may be damaged."
                )
            self._add(token, logits, row + depth)
            if self.has_ended or depth == len(guesses) or token != guesses[depth]:
                break
        return depth

    def _add(self, token: int, logits: Logits, row: int) -> None:
        top_count = self.options.logprobs
        delta = Delta("", [], None if top_count is None else [])
        self.timing.last_token = perf_counter()
        if self.timing.first_token is None:
            self.timing.first_token = self.timing.last_token
            delta.prompt_logprobs = self._prompt_logprobs

        if token in self._eos_token_ids:
            self._finish(delta, "stop")
        else:
            self.tokens.append(token)
            self.sampler.record(token)
            delta.text, delta.token_ids = self._text.push(token), [token]
            if top_count is not None:
                delta.logprobs = self._scorer.score(logits[row:], [token], top_count)
            if self._text.stopped or (self.constraint and self.constraint.advance(token)):
                self._finish(delta, "stop")
            elif len(self.tokens) >= self.full_length:
                self._finish(delta, "length")
        self.results.append(delta)

    def _finish(self, delta: Delta, reason: FinishReason) -> None:
        self.has_ended = True
        delta.text += self._text.finish()
        # The text that was held back until now may itself complete a stop string.
        delta.finish_reason = "stop" if self._text.stopped else reason
        delta.stop_string = self._text.stop_string
        completion_tokens = len(self.tokens) - self.prompt_tokens
        delta.usage = Usage(self.prompt_tokens, completion_tokens, self.reused or 0)
