"""One step for all jobs: schedule, guess, run the model, sample, and hand out the tokens."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np

from oploom.engine.jobs import Job
from oploom.engine.logits import Logits
from oploom.engine.reply import Reply
from oploom.engine.runner import Runner
from oploom.engine.sampling import Choices
from oploom.engine.scheduler import Chunk, Scheduler
from oploom.engine.speculation import Speculator
from oploom.errors import GenerationError, OploomError
from oploom.ops.sampling import FAILED


@dataclass(slots=True)
class Counts:
    """Totals since the model was loaded."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Batcher:
    """Only one thread at a time may call it. A job that fails takes no other with it."""

    def __init__(self, runner: Runner, draft: Runner | None, counts: Counts) -> None:
        self.state = runner.new_state()
        self.scheduler: Scheduler[Job] = Scheduler(self.state, runner.limits)
        self._runner = runner
        self._speculator = Speculator(runner, draft)
        self._counts = counts
        self._masks: dict[Job, list[bytes]] = {}
        # A draft model would have to wait for the step that it is to guess for.
        self._runs_ahead = runner.queues_steps and draft is None
        self._ahead: tuple[dict[Job, Chunk], Logits] | None = None

    def drop_step_ahead(self) -> None:
        """Before anyone else uses the runner. The step is run again when it is due."""
        self._ahead = None

    def end(self, job: Job, error: Exception | None = None, is_sound: bool = True) -> None:
        # The pages are free before the reader hears of it.
        self.scheduler.remove(job, is_sound)
        self._speculator.forget(job)
        job.end(error)

    def step(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead and (replies := [j for j in ahead[0] if isinstance(j, Reply) and not j.is_done]):
            self._counts.steps += 1
            # It is too late for guesses. If some are worth making, the next step waits for them.
            self._run(*ahead, may_run_ahead=not self._speculator.guess(replies))
            chunks = ahead[0]
        else:
            chunks = self._schedule_and_run()
        for job in chunks:
            if job.results:
                job.notify()

    def _schedule_and_run(self) -> dict[Job, Chunk]:
        chunks = self.scheduler.schedule()
        self._runner.copy_pages(self.state.copies)
        replies = [
            job
            for job, chunk in chunks.items()
            if isinstance(job, Reply) and len(chunk.tokens) == job.remaining
        ]
        is_decoding = sum(len(chunk.tokens) for chunk in chunks.values()) == len(replies)
        guesses = self._speculator.guess(replies) if is_decoding else {}

        started = perf_counter()
        self._masks.clear()
        for reply in replies:
            if reply.constraint or reply in guesses:
                self._extend(reply, guesses.get(reply, []), chunks)
        self._counts.steps += 1
        self._run(chunks, may_run_ahead=is_decoding and not guesses)
        if is_decoding:
            rows = sum(len(chunk.tokens) for chunk in chunks.values())
            self._speculator.costs.observe(len(replies), rows, perf_counter() - started)
        return chunks

    def _extend(self, reply: Reply, guesses: list[int], chunks: dict[Job, Chunk]) -> None:
        if reply.constraint:
            room = min(reply.most_guesses, self.scheduler.room)
            try:
                forced = reply.constraint.forced()
                guesses = guesses if forced == guesses[: len(forced)] else forced
                self._masks[reply] = masks = reply.constraint.masks(guesses[:room])
            except Exception as error:
                del chunks[reply]
                return self.end(reply, _for_user(error))
            guesses = guesses[: len(masks) - 1]
        self.scheduler.extend(reply, guesses)

    def _run(
        self, chunks: dict[Job, Chunk], logits: Logits | None = None, may_run_ahead: bool = False
    ) -> None:
        """With `logits`, the step is under way already, and some of its jobs may have ended."""
        try:
            if logits is None:
                logits = self._runner.step(list(chunks.values()))
            choices = self._choices(chunks)
            following = self._following(chunks) if may_run_ahead and self._runs_ahead else {}
            chosen = self._runner.choose(logits, choices)
            if following and FAILED not in chosen:
                self._run_ahead(following, [job for job in chunks if not job.is_done], chosen)
        except Exception as error:
            # A step can be repeated, so each job gets one of its own to show which is at fault.
            for job, chunk in chunks.items():
                if len(chunks) > 1 and not job.is_done:
                    self._run({job: chunk})
                else:
                    self.end(job, _for_user(error), is_sound=False)
            return

        row = choice = 0
        for job, chunk in chunks.items():
            if not job.is_done:
                beyond = len(chunk.tokens) - job.remaining
                count = max(0, beyond + 1) if isinstance(job, Reply) else 0
                try:
                    self._hand_out(job, chunk, logits, row, chosen[choice : choice + count])
                except Exception as error:
                    self.end(job, _for_user(error), is_sound=False)
                choice += count
            row += chunk.outputs

    def _following(self, chunks: dict[Job, Chunk]) -> dict[Job, Chunk]:
        """The next step of plain decoding, but for its tokens, unless anything else is due."""
        following: dict[Job, Chunk] = {}
        if self.scheduler.waiting or any(job not in chunks for job in self.scheduler.running):
            return {}
        for job, chunk in chunks.items():
            if isinstance(job, Reply) and not job.is_done:
                # The next step overwrites the logits, and has no room for forced tokens.
                if job.options.logprobs is not None or job.constraint:
                    return {}
                if job.most_guesses:
                    if not self.state.reserve(job, chunk.start + 2):
                        return {}
                    following[job] = Chunk([], chunk.start + 1, job.pages, 1)
        return following

    def _run_ahead(self, chunks: dict[Job, Chunk], jobs: list[Job], tokens: list[int]) -> None:
        """Start the next step, so that the device works while this one's tokens are handed out."""
        for job, token in zip(jobs, tokens, strict=True):
            if job in chunks:
                chunks[job].tokens.append(token)
        self._masks.clear()
        self._ahead = chunks, self._runner.step(list(chunks.values()))

    def _choices(self, chunks: dict[Job, Chunk]) -> Choices:
        choices, row = Choices(), 0
        for job, chunk in chunks.items():
            row += chunk.outputs
            if isinstance(job, Reply) and not job.is_done and len(chunk.tokens) >= job.remaining:
                guesses = chunk.tokens[job.remaining :]
                masks = self._masks.get(job, ())
                job.sampler.add_choices(choices, row - 1 - len(guesses), guesses, masks)
        return choices

    def _hand_out(
        self, job: Job, chunk: Chunk, logits: Logits, row: int, chosen: list[int]
    ) -> None:
        kept = min(len(chunk.tokens), job.remaining)
        if given := chunk.outputs - len(chosen):
            position = chunk.start + len(chunk.tokens) - chunk.outputs
            job.read(np.asarray(logits[row : row + given]), position)
        if chosen:
            assert isinstance(job, Reply)
            counts, length, guesses = self._counts, len(job.tokens), chunk.tokens[kept:]
            if length == job.prompt_tokens:
                counts.prompt_tokens += length
                counts.cached_tokens += job.reused or 0
            right = job.accept(chosen, guesses, logits, row + given)
            kept += right
            counts.completion_tokens += len(job.tokens) - length
            counts.drafted_tokens += len(guesses)
            counts.accepted_tokens += right
        self.state.advance(job, kept)
        job.wanted = max(job.wanted, job.computed)
        if job.has_ended if isinstance(job, Reply) else not job.remaining:
            self.end(job)


def _for_user(error: Exception) -> Exception:
    if isinstance(error, OploomError):
        return error
    wrapped = GenerationError(f"The request failed with {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
