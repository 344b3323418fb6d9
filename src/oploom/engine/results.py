"""What a request gives back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from oploom.engine.logprobs import TokenLogprob

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step adds to a reply. Only the last has a `finish_reason` and a `usage`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    """A whole reply."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason
    usage: Usage


def join_deltas(stream: Iterable[Delta]) -> Completion:
    deltas = list(stream)
    last = deltas[-1]
    assert last.finish_reason is not None and last.usage is not None
    logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    return Completion(
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=None if last.logprobs is None else logprobs,
        finish_reason=last.finish_reason,
        usage=last.usage,
    )
