"""Checked access to the fields of a config.json."""

import math
from collections.abc import Mapping
from typing import Any

from oploom.errors import CheckpointError, UnsupportedModelError

_LARGEST_SIZE = 1 << 24


class Config:
    """A field that is null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], where: str = "config.json") -> None:
        self.fields = {name: value for name, value in fields.items() if value is not None}
        self.where = where

    def size(self, name: str, default: int | None = None) -> int:
        value = self._get(name, default)
        if type(value) is not int or not 0 < value <= _LARGEST_SIZE:
            raise self.invalid(name, f"a whole number from 1 to {_LARGEST_SIZE}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return value

    def section(self, name: str) -> dict[str, Any]:
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return Config(value).fields

    def only(self, name: str, *implemented: Any) -> None:
        """Refuse a field that would change the maths, unless it is absent or has such a value."""
        if name in self.fields and self.fields[name] not in implemented:
            raise UnsupportedModelError(
                f"{self.where} sets {name} to {self.fields[name]!r}, which is not supported."
                + (f" Supported: {', '.join(map(repr, implemented))}." if implemented else "")
            )

    def invalid(self, name: str, expectation: str) -> CheckpointError:
        value = self.fields.get(name)
        return CheckpointError(f"{name} in {self.where} must be {expectation}, not {value!r}.")

    def _get(self, name: str, default: Any) -> Any:
        if name not in self.fields and default is None:
            raise CheckpointError(f"{self.where} lacks {name}.")
        return self.fields.get(name, default)
