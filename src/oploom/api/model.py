"""A loaded model."""

import reprlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

from oploom.engine.generation import Engine
from oploom.engine.options import OptionDefaults
from oploom.engine.prompts import check_token_ids, refuse_huge_text
from oploom.engine.results import Completion, Delta, join_deltas
from oploom.engine.runner import Runner
from oploom.errors import RequestError
from oploom.text import Tokenizer

Message = Mapping[str, Any]
Prompt = str | Sequence[int]


class Model:
    """Made by `oploom.load`. Threads may share one, and its streams may be interleaved."""

    def __init__(
        self, name: str, engine: Engine, tokenizer: Tokenizer, defaults: OptionDefaults
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.runner: Runner = engine.runner
        self._engine = engine
        self._defaults = defaults

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return self.runner.context

    @property
    def vocab_size(self) -> int:
        return self.runner.vocab_size

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a text or a list of token ids. No template is applied."""
        if _is_conversation(prompt):
            raise RequestError("generate takes a text or token ids. Use chat for messages.")
        return join_deltas(self._stream_prompt(prompt, options))

    def chat(self, messages: Sequence[Message], **options: Any) -> Completion:
        """Answer a conversation, through the checkpoint's chat template."""
        return join_deltas(self._stream_chat(messages, options))

    def stream(
        self, prompt: Prompt | Sequence[Message], **options: Any
    ) -> Generator[Delta, None, None]:
        """The reply of `generate` or `chat` as it is made. Closing the iterator cancels it."""
        if _is_conversation(prompt):
            return self._stream_chat(prompt, options)
        return self._stream_prompt(cast(Prompt, prompt), options)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, as `[len(token_ids), vocab_size]`."""
        rows = self.stream_logits(token_ids)
        logits = np.empty((len(token_ids), self.vocab_size), np.float32)
        for position, row in enumerate(rows):
            logits[position] = row
        return logits

    def stream_logits(self, token_ids: Sequence[int]) -> Generator[NDArray[np.float32], None, None]:
        """The rows of `logits` one by one, for when all of them would take too much memory."""
        return self._engine.logits(token_ids)

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        if not isinstance(text, str):
            raise RequestError(f"tokenize takes a string, not {reprlib.repr(text)}.")
        return self.tokenizer.encode(text)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(check_token_ids(token_ids, self.vocab_size))

    def close(self) -> None:
        """Free the model's memory. Its threads, which models share, stay asleep."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        runner = self.runner
        return f"<oploom.Model {self.name}, quant={runner.quant}, device={runner.device_name}>"

    def _stream_prompt(
        self, prompt: Prompt, given: Mapping[str, Any]
    ) -> Generator[Delta, None, None]:
        options = self._defaults.fill(given)
        if options.chat_template_kwargs:
            raise RequestError("chat_template_kwargs needs messages: a prompt has no template.")
        return self._engine.stream(self._prompt_ids(prompt), options)

    def _prompt_ids(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt, str):
            refuse_huge_text(prompt, self.tokenizer, self.context)
            # An empty text must not pass for a prompt because the tokenizer adds BOS to it.
            return self.tokenizer.encode_prompt(prompt) if prompt else []
        if not isinstance(prompt, Iterable):
            raise RequestError(
                f"A prompt is a string or a list of token ids, not {reprlib.repr(prompt)}."
            )
        return prompt

    def _stream_chat(
        self, messages: Sequence[Message], given: Mapping[str, Any]
    ) -> Generator[Delta, None, None]:
        options = self._defaults.fill(given)
        refuse_huge_text(messages, self.tokenizer, self.context)
        prompt = self.tokenizer.encode_chat(messages, options.chat_template_kwargs)
        return self._engine.stream(prompt, options)


def _is_conversation(prompt: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
