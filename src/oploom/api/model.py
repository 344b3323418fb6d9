"""A loaded model."""

import reprlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from oploom.engine.generation import Engine, Stats
from oploom.engine.options import OptionDefaults, Options
from oploom.engine.prompts import check_token_ids, refuse_huge_text
from oploom.engine.reply_grammar import with_markup
from oploom.engine.results import Completion
from oploom.engine.runner import Runner
from oploom.engine.streams import Stream
from oploom.errors import OploomError, RequestError
from oploom.text import Tokenizer
from oploom.text.markup import Markup
from oploom.text.parser import ReplyParser
from oploom.text.tools import make_toolbox

Message = Mapping[str, Any]
Prompt = str | Sequence[int]
T = TypeVar("T")


class Model:
    """Made by `oploom.load`. Threads and asyncio tasks may share one; it batches their requests."""

    def __init__(
        self, name: str, engine: Engine, tokenizer: Tokenizer, defaults: OptionDefaults
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.engine = engine
        self.runner: Runner = engine.runner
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
        return self._continuation(prompt, options).result()

    def chat(self, messages: Sequence[Message], **options: Any) -> Completion:
        """Answer a conversation, through the checkpoint's chat template."""
        return self._stream(messages, options, is_chat=True).result()

    def stream(self, prompt: Prompt | Sequence[Message], **options: Any) -> Stream:
        """The reply of `generate` or `chat` as it is made. Closing the iterator cancels it."""
        return self._stream(prompt, options, _is_conversation(prompt))

    astream = stream

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        from asyncio import to_thread

        return await (await to_thread(self._continuation, prompt, options)).aresult()

    async def achat(self, messages: Sequence[Message], **options: Any) -> Completion:
        from asyncio import to_thread

        return await (await to_thread(self._stream, messages, options, True)).aresult()

    def generate_many(
        self,
        prompts: Iterable[Prompt | Sequence[Message]],
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """A Completion for each prompt or conversation, in order. All are checked before any runs.

        With `return_exceptions`, one that fails has its error in its place, and the rest go on.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError(f"generate_many takes a list, not {reprlib.repr(prompts)}.")
        self._defaults.fill(options)

        def attempt(index: int, action: Callable[[], T]) -> T | OploomError:
            try:
                return action()
            except OploomError as error:
                if return_exceptions:
                    return error
                raise type(error)(f"prompts[{index}]: {error}") from error.__cause__

        made = [attempt(i, partial(self.stream, x, **options)) for i, x in enumerate(prompts)]
        with ExitStack() as stack:
            for stream in made:
                if isinstance(stream, Stream):
                    stack.enter_context(closing(stream)).start()
            return [
                attempt(i, each.result) if isinstance(each, Stream) else each
                for i, each in enumerate(made)
            ]

    def encode(self, prompt: Prompt | Sequence[Message], **options: Any) -> list[int]:
        """The ids that `stream` would give the model, even if they overflow its context."""
        ids, _ = self._encode(prompt, self._defaults.fill(options), _is_conversation(prompt))
        return check_token_ids(ids, self.vocab_size)

    def stats(self) -> Stats:
        return self.engine.stats()

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, as `[len(token_ids), vocab_size]`."""
        rows = self.stream_logits(token_ids)
        logits = np.empty((len(token_ids), self.vocab_size), np.float32)
        for position, row in enumerate(rows):
            logits[position] = row
        return logits

    def stream_logits(self, token_ids: Sequence[int]) -> Generator[NDArray[np.float32], None, None]:
        """The rows of `logits` one by one, for when all of them would take too much memory."""
        return self.engine.logits(token_ids)

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        if not isinstance(text, str):
            raise RequestError(f"tokenize takes a string, not {reprlib.repr(text)}.")
        return self.tokenizer.encode(text)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(check_token_ids(token_ids, self.vocab_size))

    def close(self) -> None:
        """Free the model's memory. Its threads, which models share, stay asleep."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        runner = self.runner
        return f"<oploom.Model {self.name}, quant={runner.quant}, device={runner.device_name}>"

    def _continuation(self, prompt: Prompt, given: Mapping[str, Any]) -> Stream:
        if _is_conversation(prompt):
            raise RequestError("generate takes a text or token ids. Use chat for messages.")
        return self._stream(prompt, given, is_chat=False)

    def _stream(self, prompt: Any, given: Mapping[str, Any], is_chat: bool) -> Stream:
        options = self._defaults.fill(given)
        if is_chat or isinstance(prompt, str):
            refuse_huge_text(prompt, self.tokenizer, self.context)
        ids, markup = self._encode(prompt, options, is_chat)
        stream = self.engine.stream(ids, with_markup(options, markup, self.tokenizer))
        if markup.markers:
            stream.parse_with(ReplyParser(markup))
        return stream

    def _encode(self, prompt: Any, options: Options, is_chat: bool) -> tuple[Any, Markup]:
        toolbox = make_toolbox(options.tools, options.tool_choice, options.parallel_tool_calls)
        if is_chat:
            chat = self.tokenizer.chat_prompt(prompt, options.chat_template_kwargs, toolbox)
            return chat.token_ids, chat.markup
        if toolbox:
            raise RequestError("tools need messages: a prompt has no template to offer them in.")
        if options.chat_template_kwargs:
            raise RequestError("chat_template_kwargs needs messages: a prompt has no template.")
        return self._prompt_ids(prompt), Markup()

    def _prompt_ids(self, prompt: Any) -> Any:
        if isinstance(prompt, str):
            # An empty text must not pass for a prompt because the tokenizer adds BOS to it.
            return self.tokenizer.encode_prompt(prompt) if prompt else []
        if not isinstance(prompt, Iterable):
            raise RequestError(
                f"A prompt is a string or a list of token ids, not {reprlib.repr(prompt)}."
            )
        return prompt


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
