"""Inspects a model: a step of prefill, and the step of decode that follows it."""

from dataclasses import replace
from random import Random

from oploom.api.model import Model
from oploom.devices.cpu.limits import Limits
from oploom.engine.pages import PagedState
from oploom.engine.runner import Runner
from oploom.engine.scheduler import Chunk, Sequence
from oploom.errors import OutOfMemoryError, RequestError
from oploom.inspection.plans import ROUNDS, inspect_calls
from oploom.inspection.report import Report


def inspect_model(
    model: Model,
    *,
    prompt_tokens: int | None = None,
    past_tokens: int = 0,
    rounds: int = ROUNDS,
    limits: Limits | None = None,
) -> Report:
    """Time both steps on random tokens, which follow `past_tokens` that are already in the cache.

    `prompt_tokens` is by default as many as one step takes, or as the context has room for.
    """
    runner = model.runner
    if prompt_tokens is None and type(past_tokens) is int:
        prompt_tokens = max(1, min(runner.limits.tokens, runner.context - past_tokens - 1))
    end = _checked_end(runner, prompt_tokens, past_tokens)
    tokens = Random(0).choices(range(runner.vocab_size), k=end + 1)
    sequence = Sequence(tokens, wanted=0)
    title = (
        f"{model.name}: quant {runner.quant}, device {runner.device_name}, threads {runner.threads}"
    )

    def chunk(start: int, stop: int, outputs: int) -> list[Chunk]:
        return [Chunk(tokens[start:stop], start, sequence.pages, outputs)]

    def measure(state: PagedState) -> Report:
        if not state.attach(sequence, spare=0):
            raise OutOfMemoryError("The KV cache is full. Inspect the model when it is less busy.")
        try:
            # Pages that were never written are all one page of zeros, which is too quick to read.
            for start in range(0, past_tokens, runner.limits.tokens):
                runner.step(chunk(start, min(start + runner.limits.tokens, past_tokens), 0))
            calls = {
                "prefill": runner.inputs(chunk(past_tokens, end, 1)),
                "decode": runner.inputs(chunk(end, end + 1, 1)),
            }
            return inspect_calls(runner.plan, title, calls, rounds, limits)
        finally:
            state.detach(sequence)

    report = model.engine.between_steps(measure)
    pasts = zip(report.calls, (past_tokens, end), strict=True)
    return replace(report, calls=[replace(c, sizes=c.sizes | {"past": past}) for c, past in pasts])


def _checked_end(runner: Runner, prompt_tokens: int | None, past_tokens: int) -> int:
    """The position of the token that is decoded."""
    if type(past_tokens) is not int or past_tokens < 0:
        raise RequestError(f"past_tokens must be a whole number from 0 up, not {past_tokens!r}.")
    if type(prompt_tokens) is not int or not 1 <= prompt_tokens <= runner.limits.tokens:
        raise RequestError(
            f"One step takes 1 to {runner.limits.tokens} prompt tokens, not {prompt_tokens!r}. "
            "For a step of a longer prompt, give the tokens before it as past tokens."
        )
    end = past_tokens + prompt_tokens
    if end >= runner.context:
        raise RequestError(
            f"{past_tokens} past tokens, {prompt_tokens} of prompt and one to decode need a "
            f"context of {end + 1}, but it holds {runner.context}."
        )
    return end
