"""All that the protocols need of a model. `oploom.Model` provides it."""

from collections.abc import Sequence
from typing import Any, Protocol

from oploom.engine.results import Completion, Delta
from oploom.text import Tokenizer


class Timing(Protocol):
    @property
    def first_token(self) -> float | None: ...

    @property
    def last_token(self) -> float | None: ...


class Stream(Protocol):
    @property
    def prompt_token_ids(self) -> Sequence[int]: ...

    @property
    def timing(self) -> Timing: ...

    async def aread(self) -> list[Delta]: ...

    async def aresult(self) -> Completion: ...

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def context(self) -> int: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    def astream(self, prompt: Any, **options: Any) -> Stream: ...

    def encode(self, prompt: Any, **options: Any) -> list[int]: ...

    def detokenize(self, token_ids: Sequence[int], /) -> str: ...
