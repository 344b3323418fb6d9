"""What a request gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from oploom.engine.logprobs import TokenLogprob
from oploom.text.parser import ToolCall as ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    """It tells how a reply was served, not what it is, so `==` leaves it out."""


@dataclass(slots=True)
class Delta:
    """What one token adds to a reply. Only the last has a `finish_reason` and a `usage`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    stop_string: str | None = None
    """The stop string that ended the reply, if one did."""
    prompt_logprobs: list[TokenLogprob] | None = None
    """For each token of the prompt but its first. Only the first delta has them."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Completion:
    """A whole reply."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason
    usage: Usage
    stop_string: str | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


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
        stop_string=last.stop_string,
        prompt_logprobs=deltas[0].prompt_logprobs,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=_join_calls(piece for delta in deltas for piece in delta.tool_calls),
    )


def _join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [
        ToolCall(index, parts[0].id, parts[0].name, "".join(part.arguments for part in parts))
        for index, parts in calls.items()
    ]
