"""One reply in the making: logits in, deltas out. It does not know who runs the model."""

from collections.abc import Sequence, Set

from oploom.engine.distribution import Scores
from oploom.engine.logprobs import TokenLogprob, token_logprob
from oploom.engine.options import Options
from oploom.engine.results import Delta, FinishReason, Usage
from oploom.engine.sampling import Sampler
from oploom.text import TextStream, Tokenizer


class Reply:
    """A reply ends at an EOS token, a stop string, `max_tokens` or the end of the context."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: Options,
        *,
        tokenizer: Tokenizer,
        eos_token_ids: Set[int],
        vocab_size: int,
        context: int,
    ) -> None:
        self.tokens = list(prompt)
        """The prompt and the reply so far."""
        self._prompt_tokens = len(prompt)
        self._top_logprobs = options.logprobs
        self._eos_token_ids = frozenset() if options.ignore_eos else eos_token_ids
        self._full_length = min(context, len(prompt) + (options.max_tokens or context))
        self._sampler = Sampler(options, prompt, vocab_size)
        self._text = TextStream(tokenizer, prompt, options.stop)

    def advance(self, logits: Scores) -> Delta:
        """Add the token that follows from `logits`, the model's output after `self.tokens`."""
        token = self._sampler.choose(logits)
        logprobs: list[TokenLogprob] | None = None if self._top_logprobs is None else []
        if token in self._eos_token_ids:
            return self._finish(Delta("", [], logprobs), "stop")

        self.tokens.append(token)
        self._sampler.record(token)
        if self._top_logprobs is not None:
            logprobs = [token_logprob(logits, token, self._top_logprobs)]
        delta = Delta(self._text.push(token), [token], logprobs)
        if self._text.stopped:
            return self._finish(delta, "stop")
        if len(self.tokens) >= self._full_length:
            return self._finish(delta, "length")
        return delta

    def _finish(self, delta: Delta, reason: FinishReason) -> Delta:
        text = delta.text + self._text.finish()
        # The text that was held back until now may itself complete a stop string.
        reason = "stop" if self._text.stopped else reason
        usage = Usage(self._prompt_tokens, len(self.tokens) - self._prompt_tokens)
        return Delta(text, delta.token_ids, delta.logprobs, reason, usage)
