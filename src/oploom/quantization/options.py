"""The choices that decide a quantized model. The command's help reads them, so few imports."""

import reprlib
from dataclasses import dataclass

from oploom.errors import RequestError

SEQUENCE_TOKENS = 256
HELD_OUT_SEQUENCES = 4

_RANGES = {"bits": (4.32, 8.32), "tokens": (SEQUENCE_TOKENS, 1 << 20), "seed": (0, (1 << 63) - 1)}
# Several times what any ordinary text needs, so a large file is neither read nor tokenized whole.
CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True, slots=True)
class Recipe:
    quant: str = "int4"
    bits: float = 4.8
    tokens: int = 16384
    seed: int = 0

    def __post_init__(self) -> None:
        if self.quant != "int4":
            raise RequestError(
                f'quant must be "int4", not {reprlib.repr(self.quant)}. Set bits for a larger '
                'model. "int8" needs no calibration: ask for it when you load the model.'
            )
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if type(value) not in (int, type(least)) or not least <= value <= most:
                kind = "whole number" if isinstance(least, int) else "number"
                raise RequestError(
                    f"{name} must be a {kind} from {least} to {most}, not {reprlib.repr(value)}."
                )

    @property
    def most_characters(self) -> int:
        """Of a given text."""
        return (self.tokens + HELD_OUT_SEQUENCES * SEQUENCE_TOKENS) * CHARACTERS_PER_TOKEN
