"""The generation loop: feeds each request's tokens to the runner, one step at a time."""

from collections.abc import Generator, Iterator, Sequence, Set
from contextlib import contextmanager

from oploom.engine.distribution import Scores
from oploom.engine.options import Options
from oploom.engine.prompts import check_length, check_token_ids
from oploom.engine.reply import Reply
from oploom.engine.results import Delta
from oploom.engine.runner import Chunk, Runner
from oploom.errors import RequestError
from oploom.text import Tokenizer


class Engine:
    """Serves requests for one model. Each has its own pages, so they may run side by side.

    A request is checked when it is made. It takes pages once it is iterated, and gives them
    back when it ends, fails, is closed or is dropped.
    """

    def __init__(self, runner: Runner, tokenizer: Tokenizer, eos_token_ids: Set[int]) -> None:
        self.runner = runner
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._closed = False

    def stream(self, prompt: Sequence[int], options: Options) -> Generator[Delta, None, None]:
        check_token_ids(list(options.logit_bias), self.runner.vocab_size)
        reply = Reply(
            self._admit(prompt),
            options,
            tokenizer=self._tokenizer,
            eos_token_ids=self._eos_token_ids,
            vocab_size=self.runner.vocab_size,
            context=self.runner.context,
        )
        return self._deltas(reply)

    def logits(self, token_ids: Sequence[int]) -> Generator[Scores, None, None]:
        """The logits after each token, a row at a time."""
        return self._logit_rows(self._admit(token_ids))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.runner.close()

    def _admit(self, prompt: Sequence[int]) -> list[int]:
        self._check_open()
        tokens = check_token_ids(prompt, self.runner.vocab_size)
        check_length(len(tokens), self.runner.context)
        return tokens

    def _deltas(self, reply: Reply) -> Generator[Delta, None, None]:
        tokens, width = reply.tokens, self.runner.max_step_tokens
        with self._page_table() as pages:
            start = 0
            while len(tokens) - start > width:
                self._step(tokens[start : start + width], start, pages, outputs=0)
                start += width
            while True:
                logits = self._step(tokens[start:], start, pages, outputs=1)[0]
                start = len(tokens)
                delta = reply.advance(logits)
                if delta.finish_reason is not None:
                    break
                yield delta
        # A reader may stop at the last delta, so the pages are free before it is sent.
        yield delta

    def _logit_rows(self, tokens: list[int]) -> Generator[Scores, None, None]:
        width = min(self.runner.max_step_tokens, self.runner.max_step_outputs)
        with self._page_table() as pages:
            for start in range(0, len(tokens), width):
                chunk = tokens[start : start + width]
                yield from self._step(chunk, start, pages, outputs=len(chunk))

    def _step(self, tokens: list[int], start: int, pages: list[int], outputs: int) -> Scores:
        self._check_open()
        self.runner.pages.grow(pages, start + len(tokens))
        return self.runner.step([Chunk(tokens, start, pages, outputs)])

    @contextmanager
    def _page_table(self) -> Iterator[list[int]]:
        pages: list[int] = []
        try:
            yield pages
        finally:
            self.runner.pages.release(pages)

    def _check_open(self) -> None:
        if self._closed:
            raise RequestError("The model is closed. Load it again to use it.")
