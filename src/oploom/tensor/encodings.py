"""Where the bits of quantized weights lie: GGUF's block types, and oploom's own.

A row is a series of blocks, and a block a series of groups. A weight is

    scale * multiplier * code + minimum * minimum_multiplier

with a scale and a minimum for each block, and multipliers for each group. Devices read any type
through these descriptions, so none has code of its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from oploom.errors import TensorError
from oploom.tensor.dtypes import BFLOAT16, FLOAT16, DType

ROTATION_UNIT = 64
"""Rows are padded with zeros to a multiple of this before they are rotated."""


@dataclass(frozen=True)
class Bits:
    """`width` bits of each number, inside one byte. `starts` counts bits from the block's start."""

    width: int
    starts: tuple[int, ...]


@dataclass(frozen=True)
class Numbers:
    """Integers made of `parts`, the lowest first. Each is `sign * (stored - zero)`."""

    parts: tuple[Bits, ...]
    zero: int = 0
    twos_complement: bool = False
    """Whether the top bit must be flipped before `zero` is taken off."""
    sign: int = 1

    @property
    def bits(self) -> int:
        return sum(part.width for part in self.parts)

    def __len__(self) -> int:
        return len(self.parts[0].starts)


@dataclass(frozen=True, eq=False, repr=False)
class Encoding:
    """`scale` and `minimum` are byte offsets. A `table` gives the value of each code."""

    name: str
    block_bytes: int
    codes: Numbers
    scale: int = 0
    minimum: int | None = None
    multipliers: Numbers | None = None
    minimum_multipliers: Numbers | None = None
    table: tuple[int, ...] = ()
    scale_dtype: DType = FLOAT16
    is_rotated: bool = False
    """If so, a row's last block ends with its last group."""

    def __repr__(self) -> str:
        return self.name

    @property
    def block(self) -> int:
        return len(self.codes)

    @property
    def group(self) -> int:
        return self.block // len(self.multipliers) if self.multipliers else self.block

    @property
    def factors(self) -> list[tuple[int, Numbers | None]]:
        """The offset and the multipliers of the scale, and of any minimum."""
        both = (self.scale, self.multipliers), (self.minimum, self.minimum_multipliers)
        return [(offset, multipliers) for offset, multipliers in both if offset is not None]

    def padded(self, width: int) -> int:
        return width + -width % ROTATION_UNIT * self.is_rotated


def _run(byte: int, width: int, count: int, run: int = 1) -> Bits:
    """`run` numbers lie in neighbouring bytes, and the next `run` in those bytes' next bits."""
    per_byte = 8 // width
    places = (
        (i // (run * per_byte) * run + i % run, i // run % per_byte * width) for i in range(count)
    )
    return Bits(width, tuple(8 * (byte + offset) + shift for offset, shift in places))


def _at(width: int, *runs: tuple[Iterable[int], int]) -> Bits:
    """From pairs of some bytes and a shift."""
    return Bits(width, tuple(8 * byte + shift for bytes_, shift in runs for byte in bytes_))


def _of(*parts: Bits, zero: int = 0) -> Numbers:
    return Numbers(parts, zero)


def _int8(part: Bits) -> Numbers:
    return Numbers((part,), zero=128, twos_complement=True)


def _rotated(*widths: int) -> Encoding:
    """A bfloat16 scale, then eight groups: an int8 multiplier and each plane of 32 codes."""
    bits = sum(widths)
    groups = range(2, 2 + 8 * (1 + 4 * bits), 1 + 4 * bits)
    planes = []
    for i, width in enumerate(widths):
        runs = (_run(group + 1 + 4 * sum(widths[:i]), width, 32) for group in groups)
        planes.append(Bits(width, tuple(start for run in runs for start in run.starts)))
    return Encoding(
        f"rot{bits}",
        groups.stop,
        _of(*planes, zero=1 << bits - 1),
        multipliers=_int8(_at(8, (groups, 0))),
        scale_dtype=BFLOAT16,
        is_rotated=True,
    )


_A, _B, _C = range(4, 8), range(8, 12), range(12, 16)
_K_SCALES = _of(_at(4, (_A, 0), (_C, 0)), _at(2, (_A, 4), (_A, 6)))
_K_MINIMA = Numbers((_at(4, (_B, 0), (_C, 4)), _at(2, (_B, 4), (_B, 6))), sign=-1)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_DESCRIBED = (
    Encoding("Q4_0", 18, _of(_run(2, 4, 32, 16), zero=8)),
    Encoding("Q4_1", 20, _of(_run(4, 4, 32, 16)), minimum=2),
    Encoding("Q5_0", 22, _of(_run(6, 4, 32, 16), _run(2, 1, 32), zero=16)),
    Encoding("Q5_1", 24, _of(_run(8, 4, 32, 16), _run(4, 1, 32)), minimum=2),
    Encoding("Q8_0", 34, _int8(_run(2, 8, 32))),
    Encoding(
        "Q2_K",
        84,
        _of(_run(16, 2, 256, 32)),
        scale=80,
        minimum=82,
        multipliers=_of(_at(4, (range(16), 0))),
        minimum_multipliers=Numbers((_at(4, (range(16), 4)),), sign=-1),
    ),
    Encoding(
        "Q3_K",
        110,
        _of(_run(32, 2, 256, 32), _run(0, 1, 256, 32), zero=4),
        scale=108,
        multipliers=_of(_run(96, 4, 16, 8), _run(104, 2, 16, 4), zero=32),
    ),
    Encoding("Q4_K", 144, _of(_run(16, 4, 256, 32)), 0, 2, _K_SCALES, _K_MINIMA),
    Encoding(
        "Q5_K", 176, _of(_run(48, 4, 256, 32), _run(16, 1, 256, 32)), 0, 2, _K_SCALES, _K_MINIMA
    ),
    Encoding(
        "Q6_K",
        210,
        _of(_run(0, 4, 256, 64), _run(128, 2, 256, 32), zero=32),
        scale=208,
        multipliers=_int8(_run(192, 8, 16)),
    ),
    Encoding("IQ4_NL", 18, _of(_run(2, 4, 32, 16)), table=_IQ4),
    Encoding(
        "IQ4_XS",
        136,
        _of(_run(8, 4, 256, 16)),
        multipliers=_of(_run(4, 4, 8), _run(2, 2, 8), zero=32),
        table=_IQ4,
    ),
    _rotated(4),
    _rotated(4, 1),
    _rotated(4, 2),
    _rotated(8),
)
ENCODINGS = {encoding.name: encoding for encoding in _DESCRIBED}
WIDER = ENCODINGS["Q8_0"]
"""What types that have no description become for a kernel."""

BLOCK_SIZES = {each.name: (each.block, each.block_bytes) for each in _DESCRIBED} | {
    # These do not fit the formula. The gguf package decodes them.
    "IQ1_S": (256, 50),
    "IQ1_M": (256, 56),
    "IQ2_XXS": (256, 66),
    "IQ2_XS": (256, 74),
    "IQ2_S": (256, 82),
    "IQ3_XXS": (256, 98),
    "IQ3_S": (256, 110),
    "TQ1_0": (256, 54),
    "TQ2_0": (256, 66),
    "MXFP4": (32, 17),
    "NVFP4": (64, 36),
}
"""The weights and the bytes in a block of each type that can be read."""


def row_bytes(name: str, width: int) -> int:
    if name not in BLOCK_SIZES:
        raise TensorError(f"Unknown encoding {name!r}. Known: {', '.join(BLOCK_SIZES)}.")
    block, size = BLOCK_SIZES[name]
    if (encoding := ENCODINGS.get(name)) and encoding.is_rotated:
        padded = encoding.padded(width)
        return 2 * -(-padded // block) + padded * (size - 2) // block
    if width % block:
        raise TensorError(f"Rows of {name} are blocks of {block} weights, so none has {width}.")
    return width // block * size
