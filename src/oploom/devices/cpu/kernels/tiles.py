"""The inner loop of every matrix product: a tile of sums that stays in registers.

The left matrix is stored by rows. The right one is stored in strips of 16 columns, as
[depth / group][16][group], so that one load gives each column its next `group` elements.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from oploom.devices.cpu.jit.flow import loop, when
from oploom.devices.cpu.jit.memory import Pointer, Var
from oploom.devices.cpu.jit.values import F32, I16, I32, LANES, Index, Value, constant, fma
from oploom.devices.cpu.kernels.lookahead import Lookahead
from oploom.devices.cpu.targets import Target
from oploom.tensor import BFLOAT16, UINT8, DType

MAX_ROWS = 6
MAX_STRIPS = 4
PANEL = MAX_STRIPS * LANES
WORD_BYTES = 4

Sums = list[list[Var]]


@dataclass(frozen=True)
class Products(ABC):
    """One way to multiply: how both matrices are stored, and how a tile takes one step."""

    depth: ClassVar[int]
    """The elements that a step covers. It moves on by one word in each row."""
    group: ClassVar[int]
    sum_dtype: ClassVar[DType] = I32

    element: DType
    """What a strip holds."""

    @property
    def strip_step(self) -> int:
        """The bytes that a step reads of a strip."""
        return self.depth * LANES * self.element.itemsize

    def row_bytes(self, length: int) -> int:
        return length // self.depth * WORD_BYTES

    def height(self, target: Target) -> int:
        """The most rows in a tile."""
        return min(MAX_ROWS, target.vectors - 1)

    def width(self, target: Target, rows: int) -> int:
        """The most strips in a tile. Each takes a sum for each row, and room to be shared."""
        return min(MAX_STRIPS, target.vectors // (rows + (rows > 1)))

    def step(self, target: Target, sums: Sums, rows: list[Pointer], strips: list[Pointer]) -> None:
        columns = [self._load(strip) for strip in strips]
        for row, row_sums in zip(rows, sums, strict=True):
            word = target.multiplier(row.view(I32)[0])
            for column, total in zip(columns, row_sums, strict=True):
                total.value = self._dot(target, total.value, column, word)

    def _load(self, strip: Pointer) -> Value:
        return strip.view(I32).load()

    @abstractmethod
    def _dot(self, target: Target, total: Value, column: Value, word: Value) -> Value: ...


@dataclass(frozen=True)
class Floats(Products):
    """Rows in float32, and strips in any float type."""

    depth, group, sum_dtype = 1, 1, F32

    def _load(self, strip: Pointer) -> Value:
        return strip.view(self.element).load()

    def _dot(self, target: Target, total: Value, column: Value, word: Value) -> Value:
        return fma(column, word.splat(LANES).view(F32), total)


@dataclass(frozen=True)
class Bfloat16Pairs(Products):
    depth, group, sum_dtype = 2, 2, F32
    element: DType = BFLOAT16

    def _dot(self, target: Target, total: Value, column: Value, word: Value) -> Value:
        return target.dot_bfloat16(total, column, word.splat(LANES))


@dataclass(frozen=True)
class Shorts(Products):
    depth, group = 2, 2
    element: DType = I16

    def width(self, target: Target, rows: int) -> int:
        # Arm pulls the halves of each strip apart, in registers of their own.
        return min(
            2 if target.architecture == "aarch64" else MAX_STRIPS, super().width(target, rows)
        )

    def _dot(self, target: Target, total: Value, column: Value, word: Value) -> Value:
        return target.dot_shorts(total, column, word)


@dataclass(frozen=True)
class Bytes(Products):
    """Rows in int8. Strips hold int8 values plus `offset`, which sums must start by undoing."""

    depth, group = 4, 4
    element: DType = UINT8
    offset: int = 128

    def _dot(self, target: Target, total: Value, column: Value, word: Value) -> Value:
        return target.dot_bytes(total, column, word.splat(LANES))


@dataclass(frozen=True)
class BytePairs(Bytes):
    """Bytes for CPUs whose products come in int16 pairs. Widening those is the costly part.

    So each int16 lane gathers eight products first: a pair from each of four words. The quantizer
    makes that exact. It keeps each pair of a row to a sum of 128, so that no two products saturate,
    and the lengths of the eights to ROW_NORM and STRIP_NORM, so that by Cauchy-Schwarz their dot
    product fits. A row has a plane for each of a step's four words, and a fifth with the int16 that
    undo the offset modulo 2**16.
    """

    # Rounding adds up to sqrt(8) / 2 to each, and 163.42 * 199.42 < 2**15.
    ROW_NORM: ClassVar[int] = 162
    STRIP_NORM: ClassVar[int] = 198
    PLANE_BYTES: ClassVar[int] = 64
    depth = 16

    def row_bytes(self, length: int) -> int:
        return 5 * self.PLANE_BYTES

    def height(self, target: Target) -> int:
        return 3  # Each cell takes a second register for its int16 sums.

    def width(self, target: Target, rows: int) -> int:
        return MAX_STRIPS if rows == 1 else 1

    def step(self, target: Target, sums: Sums, rows: list[Pointer], strips: list[Pointer]) -> None:
        def word(row: Pointer, plane: int) -> Value:
            return (row + plane * self.PLANE_BYTES).view(I32)[0].splat(LANES)

        ones = constant(0x00010001, I32, LANES)
        for s, strip in enumerate(strips):
            narrow: dict[int, Value] = {}
            for quad in range(4):
                column = strip.view(I32).load(quad * LANES)
                for r, row in enumerate(rows):
                    pairs = target.settle(target.pair_products(column, word(row, quad)))
                    before = narrow[r] if quad else word(row, 4).view(I16)
                    narrow[r] = target.settle(before + pairs)
            for row_sums, pairs in zip(sums, narrow.values(), strict=True):
                row_sums[s].value = target.dot_shorts(row_sums[s].value, pairs.view(I32), ones)


def int8_products(target: Target) -> Bytes:
    return BytePairs() if target.byte_pairs else Bytes(offset=0 if target.signed_bytes else 128)


@dataclass(frozen=True)
class Matrix:
    """Rows or strips, `stride` bytes apart."""

    start: Pointer
    stride: Index

    def __getitem__(self, index: Index) -> Pointer:
        return self.start.view(UINT8) + index * self.stride

    def shifted(self, index: Index = 0, offset: Index = 0) -> "Matrix":
        """From another row or strip on, and `offset` bytes into each."""
        return Matrix(self[index] + offset, self.stride)


@dataclass(frozen=True)
class Tile:
    """`rows` rows from `row` on, times `strips` strips from `strip` on."""

    products: Products
    target: Target
    row: Value
    rows: int
    strip: Index
    strips: int
    is_last: bool

    def start(self, value: Callable[[Value], Value] | None = None) -> Sums:
        """Sums of zero, or of a value for each row."""
        zero = constant(0, self.products.sum_dtype)
        starts = [value(self.row + r) if value else zero for r in range(self.rows)]
        return [[Var(start.splat(LANES)) for _ in range(self.strips)] for start in starts]

    def multiply(
        self,
        sums: Sums,
        left: Matrix,
        right: Matrix,
        steps: Index,
        ahead: Lookahead | None = None,
        readings: int = 1,
    ) -> None:
        """Add `steps` steps of products. To `ahead`, they count as so many readings."""
        products = self.products
        rows = [left[self.row + r] for r in range(self.rows)]
        strips = [right[self.strip + s] for s in range(self.strips)]
        with loop(steps) as step:
            at = [strip + step * products.strip_step for strip in strips]
            if ahead:
                ahead.keep_up(step, self.strips * products.strip_step, readings)
            products.step(self.target, sums, [row + step * WORD_BYTES for row in rows], at)

    def cells(self, sums: Sums) -> Iterator[tuple[Value, Index, Value]]:
        """Each row, first column and vector of sums."""
        for r, row_sums in enumerate(sums):
            for s, total in enumerate(row_sums):
                yield self.row + r, (self.strip + s) * LANES, total.value


def tiles(products: Products, target: Target, rows: Value, strips: int) -> Iterator[Tile]:
    """Emit loops that cover `rows` rows, at least one, by `strips` strips.

    The body is traced once for each shape of tile.
    """
    height = products.height(target)
    last_rows = (rows - 1) % height + 1
    last = rows - last_rows

    def width(tile_rows: int) -> int:
        widest = products.width(target, tile_rows)
        return max(count for count in range(1, widest + 1) if strips % count == 0)

    with loop(0, strips, width(height)) as strip, loop(0, last, height) as row:
        yield Tile(products, target, row, height, strip, width(height), is_last=False)
    for count in range(1, height + 1):
        with when(last_rows.eq(count)), loop(0, strips, width(count)) as strip:
            yield Tile(products, target, last, count, strip, width(count), is_last=True)
