"""Timed replies to natural prompts, from oploom and from llama-server."""

import json
import time
from dataclasses import dataclass
from typing import Any

from engines import load_oploom
from servers import Server

# The same for both, whose defaults differ. A cut lets a hot reply find its end.
SAMPLING = {"top_k": 50, "top_p": 1.0, "min_p": 0.0}
LOOP_SPAN = 16
LOOP_SHARE = 1 / 3


@dataclass(frozen=True)
class Answer:
    """`decode_seconds` is from the first token to the last, and `seconds` is the whole request."""

    token_ids: list[int]
    ended: bool
    decode_seconds: float
    seconds: float
    drafted: int = 0
    accepted: int = 0

    @property
    def flaw(self) -> str | None:
        """Why its speed would mislead, if it would."""
        if not self.ended:
            return "hit the cap"
        if len(self.token_ids) < 2:
            return "has no decode step"
        starts = range(len(self.token_ids) - LOOP_SPAN + 1)
        spans = {tuple(self.token_ids[start : start + LOOP_SPAN]) for start in starts}
        return "loops" if len(spans) < (1 - LOOP_SHARE) * len(starts) else None


class OploomAnswers:
    def __init__(
        self, model: str, quant: str, threads: int, speculate: bool, draft: str | None = None
    ) -> None:
        self._model = load_oploom(model, quant, threads, draft=draft)
        self._speculate = speculate

    def encode(self, text: str) -> list[int]:
        return list(self._model.encode([{"role": "user", "content": text}]))

    def answer(self, prompt: list[int], options: dict[str, Any]) -> Answer:
        before, start = self._model.stats(), time.perf_counter()
        stream = self._model.stream(prompt, speculate=self._speculate, **SAMPLING, **options)
        reply = stream.result()
        seconds, after = time.perf_counter() - start, self._model.stats()
        return Answer(
            reply.token_ids,
            reply.finish_reason == "stop",
            stream.timing.last_token - stream.timing.first_token,
            seconds,
            after.drafted_tokens - before.drafted_tokens,
            after.accepted_tokens - before.accepted_tokens,
        )


def llama_server_answer(server: Server, prompt: list[int], options: dict[str, Any]) -> Answer:
    body = {"prompt": prompt, "return_tokens": True, **SAMPLING, **options}
    with server.awake():
        start = time.perf_counter()
        reply = json.loads(server.ask("/completion", body))
        seconds = time.perf_counter() - start
    timings = reply["timings"]
    return Answer(
        reply["tokens"],
        reply["stop_type"] == "eos",
        timings["predicted_ms"] / 1000,
        seconds,
        timings.get("draft_n", 0),
        timings.get("draft_n_accepted", 0),
    )
