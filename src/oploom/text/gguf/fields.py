"""Checked access to the `tokenizer.ggml.*` entries of a GGUF file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any, TypeVar

from oploom.errors import CheckpointError, UnsupportedModelError

T = TypeVar("T")

_PREFIX = "tokenizer.ggml."


@dataclass(frozen=True, slots=True)
class Fields:
    metadata: Mapping[str, Any]
    file_name: str

    def get(self, key: str) -> Any:
        return self.metadata.get(_PREFIX + key)

    def scalar(self, key: str, kind: type[T], default: T) -> T:
        if (value := self.get(key)) is None:
            return default
        if type(value) is not kind:
            raise self.malformed(key, f"is {brief(value)}, which is not of type {kind.__name__}")
        return value

    def array(self, key: str, *kinds: type, length: int | None = None) -> list[Any]:
        if (value := self.get(key)) is None:
            raise self.malformed(key, "is missing")
        is_array = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        items = list(value) if is_array else []
        if not is_array or not set(map(type, items)).issubset(kinds):
            raise self.malformed(key, f"is not an array of {kinds[0].__name__}")
        if length is not None and len(items) != length:
            raise self.malformed(key, f"has {len(items)} entries for {length} tokens")
        return items

    def choice(self, key: str, table: Mapping[str, T]) -> T:
        """The entry of `table` that a field names."""
        if (value := self.scalar(key, str, "")) in table:
            return table[value]
        problem = f"is {brief(value)}, which is not supported" if value else "is missing"
        raise self.unsupported(key, f"{problem}. The values read are {', '.join(sorted(table))}")

    def malformed(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(
            f"In {self.file_name}, {_PREFIX}{key} {problem}. Download or convert the model again."
        )

    def unsupported(self, key: str, problem: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"In {self.file_name}, {_PREFIX}{key} {problem}. Use the model's original checkpoint, "
            "or a newer conversion if there is one."
        )
