"""The engine: it checks requests in their callers' threads, and runs them in one of its own."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence, Set
from dataclasses import asdict, dataclass
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeVar

from oploom.engine.batcher import Batcher, Counts
from oploom.engine.constraints import Grammars
from oploom.engine.jobs import Job, Scoring
from oploom.engine.options import Options
from oploom.engine.pages import PagedState
from oploom.engine.prompts import check_length, check_token_ids
from oploom.engine.reply import Reply
from oploom.engine.runner import CLOSED, Runner
from oploom.engine.streams import Stream
from oploom.errors import GenerationError, OploomError, RequestError
from oploom.host.locks import ForkSafeLock
from oploom.tensor import Array
from oploom.text import TextStream, Tokenizer

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Stats:
    """The load now, then totals since the model was loaded."""

    waiting: int
    running: int
    cache_tokens: int
    used_cache_tokens: int
    failure: str | None
    """Why the engine has stopped for good, if it has."""
    preemptions: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    drafted_tokens: int
    accepted_tokens: int


class Engine:
    """Its thread lives only while there is work. Ctrl-C goes to readers, so it tears no step."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        eos_token_ids: Set[int],
        draft: Runner | None = None,
    ) -> None:
        self.runner = runner
        self._draft = draft
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._grammars = Grammars(tokenizer, runner.vocab_size, eos_token_ids)
        self._counts = Counts()
        self._batcher = Batcher(runner, draft, self._counts)
        # A stream may be dropped in any thread at any time, so cancelling takes no lock.
        self._arrived: deque[Job] = deque()
        self._cancelled: deque[Job] = deque()
        self._errands: deque[Callable[[], None]] = deque()
        self._door, self._turn = ForkSafeLock(), ForkSafeLock()
        self._is_running = self._is_closed = False
        self._failure: str | None = None
        _engines.add(self)

    def stream(self, prompt: Sequence[int], options: Options) -> Stream:
        check_token_ids(list(options.logit_bias), self.runner.vocab_size)
        tokens = self._checked(prompt)
        reply = Reply(
            tokens,
            options,
            text=TextStream(self._tokenizer, tokens, options.stop, options.markers),
            constraint=self._grammars.constraint_for(options),
            scorer=self.runner.scorer,
            eos_token_ids=self._eos_token_ids,
            context=self.runner.context,
        )
        return self._stream_of(reply)

    def logits(self, token_ids: Sequence[int]) -> Generator[Array, None, None]:
        """The logits after each token, a row at a time."""
        return self._logit_rows(self._checked(token_ids))

    def between_steps(self, errand: Callable[[PagedState], T]) -> T:
        """Run a function while no step does. It may take pages, if it gives them back."""
        outcome: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

        def run() -> None:
            try:
                self._check_open()
                outcome.put((errand(self._batcher.state), None))
            except Exception as error:
                outcome.put((None, error))

        self._post(self._errands, run)
        result: T
        result, error = outcome.get()
        if error:
            raise error
        return result

    def stats(self) -> Stats:
        scheduler, state = self._batcher.scheduler, self._batcher.state
        return Stats(
            waiting=len(self._arrived) + len(scheduler.waiting),
            running=len(scheduler.running),
            cache_tokens=state.count * state.page_tokens,
            used_cache_tokens=state.used * state.page_tokens,
            failure=self._failure,
            preemptions=scheduler.preemptions,
            **asdict(self._counts),
        )

    def close(self) -> None:
        """Fail the requests that are under way, once the present step has ended."""
        with self._door:
            was_closed, self._is_closed = self._is_closed, True
        with self._turn:
            for runner in [] if was_closed else filter(None, (self.runner, self._draft)):
                runner.close()

    def _checked(self, prompt: Sequence[int]) -> list[int]:
        self._check_open()
        tokens = check_token_ids(prompt, self.runner.vocab_size)
        check_length(len(tokens), self.runner.context)
        return tokens

    def _logit_rows(self, tokens: list[int]) -> Generator[Array, None, None]:
        # Each piece finds those before it in the prefix cache, so a slow reader holds no pages.
        width = self.runner.limits.outputs
        for start in range(0, len(tokens), width):
            rows: Any = self._stream_of(Scoring(tokens[: start + width], start))
            yield from rows

    def _stream_of(self, job: Job) -> Stream:
        return Stream(job, self._submit, self._cancelled.append)

    def _submit(self, job: Job) -> None:
        job.timing.queued = perf_counter()
        self._post(self._arrived, job)

    def _post(self, queue: deque[T], item: T) -> None:
        with self._door:
            self._check_open()
            if not self._is_running:
                threading.Thread(target=self._serve, name="oploom-engine", daemon=True).start()
                self._is_running = True
            queue.append(item)

    def _serve(self) -> None:
        with self._turn:
            try:
                while self._attend():
                    self._batcher.step()
            except BaseException as error:
                with self._door:
                    self._failure = f"The engine stopped with {type(error).__name__}: {error}"
            if refusal := self._refusal():
                self._abandon(refusal)

    def _attend(self) -> bool:
        """Take in what has come since the last step, and say whether another is due."""
        scheduler = self._batcher.scheduler
        while not self._is_closed:
            while self._errands:
                self._batcher.drop_step_ahead()
                self._errands.popleft()()
            # Counted first: a job that is cancelled by now has also arrived by now.
            cancelled = len(self._cancelled)
            while self._arrived:
                scheduler.add(self._arrived.popleft())
            for _ in range(cancelled):
                self._batcher.end(self._cancelled.popleft())
            if scheduler.running or scheduler.waiting:
                return True
            with self._door:
                if not self._arrived and not self._errands:
                    self._is_running = False
                    break
        return False

    def _abandon(self, refusal: OploomError) -> None:
        """Fail every job, without trusting the state that they leave."""
        scheduler = self._batcher.scheduler
        jobs = [*scheduler.running, *scheduler.waiting, *self._arrived]
        self._arrived.clear()
        self._batcher = Batcher(self.runner, self._draft, self._counts)
        for job in jobs:
            job.end(type(refusal)(*refusal.args))
        while self._errands:
            self._errands.popleft()()

    def _refusal(self) -> OploomError | None:
        if self._is_closed:
            return RequestError(CLOSED)
        return GenerationError(self._failure) if self._failure else None

    def _check_open(self) -> None:
        if refusal := self._refusal():
            raise refusal

    def _after_fork(self) -> None:
        if self._is_running:
            self._is_running = False
            self._errands.clear()
            self._abandon(GenerationError("The request belongs to the process that forked."))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A step must end before the interpreter frees the memory that it reads.
    for engine in list(_engines):
        engine.close()


def _reset_all() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
