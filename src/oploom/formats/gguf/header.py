"""The keys and the table of tensors at the start of a GGUF file."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, overload

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.mapped import Memory, damaged, map_file

MAGIC = b"GGUF"

# Each is several times what the largest models need, and bounds the time that a header can take.
_MOST_BYTES = 1 << 28
_MOST_ENTRIES = 1 << 15
_MOST_ELEMENTS = 1 << 22
_LONGEST_NAME = 1 << 10
_MOST_AXES = 4

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """`shape` is in NumPy's order, and `start` counts from the start of the file."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    start: int


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    memory: Memory
    fingerprint: str
    metadata: dict[str, Any]
    tensors: list[TensorEntry]


class Strings(Sequence[str]):
    """An array that is decoded as it is read. Each string's length lies at one of `bounds`."""

    def __init__(self, memory: Memory, bounds: Sequence[int]) -> None:
        self._memory, self._bounds = memory, bounds

    def __repr__(self) -> str:
        return f"<{len(self)} strings>"

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        return self._decode(self._bounds)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return next(self._decode(self._bounds[chosen : chosen + 2]))

    def _decode(self, bounds: Sequence[int]) -> Iterator[str]:
        memory, skipped = self._memory, _LENGTH.size
        return (memory[a + skipped : b].decode("utf-8", "replace") for a, b in pairwise(bounds))


def read_header(path: Path) -> Header:
    memory, fingerprint = map_file(path)
    reader = _Reader(path, memory)
    reader.check_version()
    tensor_count = reader.count("Q", _MOST_ENTRIES, "tensors")
    metadata: dict[str, Any] = {}
    for _ in range(reader.count("Q", _MOST_ENTRIES, "keys")):
        if (key := reader.name()) in metadata:
            raise damaged(path, f"it has the key {key} twice")
        metadata[key] = reader.value(key)
    table = [reader.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
        raise damaged(path, "general.alignment must be a power of two, from 8 up")
    data_start = reader.offset + -reader.offset % alignment
    tensors = []
    for name, shape, type_id, offset in table:
        if offset % alignment:
            raise damaged(path, f"{name} is not aligned to {alignment} bytes")
        tensors.append(TensorEntry(name, shape, type_id, data_start + offset))
    return Header(path, memory, fingerprint, metadata, tensors)


class _Reader:
    def __init__(self, path: Path, memory: Memory) -> None:
        self.path, self.memory = path, memory
        self.offset = 0
        self.elements_left = _MOST_ELEMENTS

    def check_version(self) -> None:
        if self.take(len(MAGIC)) != MAGIC:
            raise CheckpointError(f"{self.path} is not a GGUF file: it does not begin with GGUF.")
        version = self.number("I")
        if version and not version & 0xFFFF:
            raise UnsupportedModelError(
                f"{self.path} is big-endian, which is not supported. Use a little-endian copy."
            )
        if version not in (2, 3):
            raise UnsupportedModelError(
                f"{self.path} is of GGUF version {version}. Supported: 2 and 3."
            )

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.name()
        sizes = self.numbers("Q", self.count("I", _MOST_AXES, f"axes for {name}"))
        return name, sizes[::-1], self.number("I"), self.number("Q")

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.text(_MOST_BYTES, key)
        if kind != _ARRAY:
            return self.number(self.code(kind, key))
        if (kind := self.number("I")) == _ARRAY:
            raise UnsupportedModelError(f"{self.path} nests arrays in {key}, as no model does.")
        count = self.count("Q", self.elements_left, f"elements in {key}")
        self.elements_left -= count
        if kind == _STRING:
            return self.strings(count)
        return list(self.numbers(self.code(kind, key), count))

    def code(self, kind: int, key: str) -> str:
        if kind not in _NUMBERS:
            raise damaged(self.path, f"{key} has the unknown value type {kind}")
        return _NUMBERS[kind]

    def strings(self, count: int) -> Strings:
        # Nearly all the time of opening a file is spent here, so bounds are checked only after.
        memory, end, length_at, step = self.memory, self.offset, _LENGTH.unpack_from, _LENGTH.size
        try:
            ends = [end := end + step + length_at(memory, end)[0] for _ in range(count)]
        except (struct.error, OverflowError):
            ends, end = [], end + step
        return Strings(memory, array("I", [self.advance(end - self.offset), *ends]))

    def name(self) -> str:
        # Names go into messages, and so to terminals.
        if not (name := self.text(_LONGEST_NAME, "a name")).isprintable():
            raise damaged(self.path, f"it has the name {name[:80]!r}")
        return name

    def text(self, longest: int, what: str) -> str:
        return self.take(self.count("Q", longest, f"bytes in {what}")).decode("utf-8", "replace")

    def count(self, code: str, most: int, what: str) -> int:
        count: int = self.number(code)
        if count > most:
            raise damaged(self.path, f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def take(self, size: int) -> bytes:
        return self.memory[self.advance(size) : self.offset]

    def advance(self, size: int) -> int:
        """Move on, and return the offset from before."""
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.memory):
            raise damaged(self.path, "its header runs past the end of the file")
        if self.offset > _MOST_BYTES:
            raise damaged(self.path, f"its header claims more than {_MOST_BYTES:,} bytes")
        return start
