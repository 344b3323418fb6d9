"""OpenAI's text completions."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from oploom.engine.results import Delta, Usage
from oploom.protocols.backend import Backend
from oploom.protocols.choices import Choices, ChoicesBody
from oploom.protocols.exchange import Request
from oploom.protocols.failures import invalid
from oploom.protocols.fields import TopCount
from oploom.protocols.logprobs import Columns
from oploom.protocols.wire import Json


def _as_prompts(given: Any) -> list[Any]:
    is_list = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Any] = given if is_list else [given]
    for prompt in prompts:
        if not isinstance(prompt, str) and not _is_token_ids(prompt):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
    return prompts


def _is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) <= {int}


_Prompt = str | list[int]


class CompletionsBody(ChoicesBody):
    prompt: Annotated[
        list[Any], BeforeValidator(_as_prompts, json_schema_input_type=_Prompt | list[_Prompt])
    ]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int | None = None


class Completions(Choices[CompletionsBody]):
    url = "/v1/completions"
    body_type = CompletionsBody
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionsBody, model: Backend) -> None:
        super().__init__(body, model)
        self._columns: dict[int, Columns] = {}

    def translate(self) -> Request:
        body = self.body
        if body.best_of not in (None, body.n):
            raise invalid("best_of", "is supported only where it equals n.")
        options = body.options() | {
            "max_tokens": max(body.max_tokens, 1),
            "logprobs": body.logprobs,
        }
        if body.echo and body.logprobs is not None:
            options["prompt_logprobs"] = body.logprobs
            if body.max_tokens == 1:
                # Scorers such as lm-eval cut off the last entry unseen. An EOS token has none
                # unless it is ignored, and they would lose the prompt's last token instead.
                options["ignore_eos"] = True
        return Request(body.prompt, options, body.n)

    def usage(self) -> Usage:
        usage = super().usage()
        return usage if self.body.max_tokens else replace(usage, completion_tokens=0)

    def whole_choice(self, index: int, reply: Delta) -> Json:
        return self._choice(index, reply, is_first=True)

    def chunk_choices(self, index: int, delta: Delta, is_first: bool) -> list[Json]:
        has_news = is_first or delta.text or delta.logprobs or delta.finish_reason
        return [self._choice(index, delta, is_first)] if has_news else []

    def _choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        if not self.body.max_tokens:
            # The engine makes at least one token.
            delta = replace(delta, text="", logprobs=None, finish_reason="length")
        is_echoed = is_first and self.body.echo
        echo = self._prompt_text(index) if is_echoed else ""
        logprobs = None
        if self.body.logprobs is not None:
            if is_first:
                self._columns[index] = Columns(self.model.tokenizer)
            columns = self._columns[index]
            if is_echoed:
                columns.add_prompt(echo, self.prompt_ids[index], delta)
            columns.add_reply(delta)
            logprobs = columns.take()
        return {
            "index": index,
            "text": echo + delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _prompt_text(self, index: int) -> str:
        prompt = self.body.prompt[index // self.body.n]
        return prompt if isinstance(prompt, str) else self.model.detokenize(prompt)
