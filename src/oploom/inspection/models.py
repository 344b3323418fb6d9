"""Inspects a model: a step of prefill, and the step of decode that follows it."""

from dataclasses import replace
from random import Random

from oploom.api.model import Model
from oploom.devices.cpu.limits import Limits
from oploom.engine.runner import Chunk, Runner
from oploom.errors import RequestError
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
        prompt_tokens = max(1, min(runner.max_step_tokens, runner.context - past_tokens - 1))
    end = _checked_end(runner, prompt_tokens, past_tokens)
    tokens = Random(0).choices(range(runner.vocab_size), k=end + 1)
    pages: list[int] = []

    def chunk(start: int, stop: int, outputs: int) -> list[Chunk]:
        return [Chunk(tokens[start:stop], start, pages, outputs)]

    title = f"{model.name}: quant {runner.quant}, device {runner.device_name}"
    try:
        runner.pages.grow(pages, end + 1)
        # Pages that were never written are all one page of zeros, which is too quick to read.
        for start in range(0, past_tokens, runner.max_step_tokens):
            runner.step(chunk(start, min(start + runner.max_step_tokens, past_tokens), 0))
        calls = {
            "prefill": runner.inputs(chunk(past_tokens, end, 1)),
            "decode": runner.inputs(chunk(end, end + 1, 1)),
        }
        title += f", threads {runner.threads}"
        report = inspect_calls(runner.plan, title, calls, rounds, limits)
    finally:
        runner.pages.release(pages)
    pasts = zip(report.calls, (past_tokens, end), strict=True)
    return replace(report, calls=[replace(c, sizes=c.sizes | {"past": past}) for c, past in pasts])


def _checked_end(runner: Runner, prompt_tokens: int | None, past_tokens: int) -> int:
    """The position of the token that is decoded."""
    if type(past_tokens) is not int or past_tokens < 0:
        raise RequestError(f"past_tokens must be a whole number from 0 up, not {past_tokens!r}.")
    if type(prompt_tokens) is not int or not 1 <= prompt_tokens <= runner.max_step_tokens:
        raise RequestError(
            f"One step takes 1 to {runner.max_step_tokens} prompt tokens, not {prompt_tokens!r}. "
            "For a step of a longer prompt, give the tokens before it as past tokens."
        )
    end = past_tokens + prompt_tokens
    if end >= runner.context:
        raise RequestError(
            f"{past_tokens} past tokens, {prompt_tokens} of prompt and one to decode need a "
            f"context of {end + 1}, but it holds {runner.context}."
        )
    return end
