"""The operators that turn stored weights into the matrices that a graph reads."""

from dataclasses import dataclass

import numpy as np

from oploom.ops.base import Operator
from oploom.ops.rotation import unrotate
from oploom.tensor import FLOAT32, UINT8, Array, TensorType
from oploom.tensor.encodings import ENCODINGS, WIDER, Encoding, Numbers, row_bytes

PEAK_OVERSHOOTS = (-1.0, -0.6, -0.3, 0.0, 0.3, 0.6, 1.0)
"""In rounding, a group's largest weight is tried so far past the lowest code, which clips it."""

# NumPy's intermediates are many times larger than the result.
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class UnpairRows(Operator):
    """The tensor of a PairedRows: in each head, the even rows and then the odd."""

    heads: int

    def infer_shape(self, x: TensorType) -> TensorType:
        self.require_fixed(x=x)
        is_even = x.shape and self.heads > 0 and x.shape[0] % (2 * self.heads) == 0
        self.require(is_even, f"an even number of rows for each of {self.heads} heads, got {x}")
        return x

    def run(self, x: Array) -> Array:
        pairs = x.reshape(self.heads, len(x) // self.heads // 2, 2, *x.shape[1:])
        return pairs.swapaxes(1, 2).reshape(x.shape)


@dataclass(frozen=True)
class DecodeBlocks(Operator):
    """The float32 matrix of an Encoded."""

    encoding: str
    width: int

    @property
    def described(self) -> Encoding | None:
        return ENCODINGS.get(self.encoding)

    def infer_shape(self, data: TensorType, channels: TensorType | None = None) -> TensorType:
        self.require(self.width > 0, f"a positive width, got {self.width}")
        size = row_bytes(self.encoding, self.width)
        self.require(
            data.dtype == UINT8 and data.shape[1:] == (size,),
            f"uint8 rows of {size} bytes for {self.width} weights of {self.encoding}, got {data}",
        )
        is_rotated = self.described and self.described.is_rotated
        wanted = TensorType((self.width,), FLOAT32) if is_rotated else None
        self.require(channels == wanted, f"channels of {wanted}, got {channels}")
        return TensorType((data.shape[0], self.width), FLOAT32)

    def run(self, data: Array, channels: Array | None = None) -> Array:
        matrix = np.empty((len(data), self.width), FLOAT32)
        with np.errstate(invalid="ignore"):  # A damaged scale gives NaN, as any float weight may.
            for slab in _slabs(len(data), self.width):
                rows = self._decode(data[slab])
                if channels is not None:
                    rows = unrotate(rows, self.width) * channels
                matrix[slab] = rows
        return matrix

    def _decode(self, data: Array) -> Array:
        if encoding := self.described:
            return decode_rows(encoding, data)[:, : encoding.padded(self.width)]

        import gguf

        return gguf.dequantize(data, gguf.GGMLQuantizationType[self.encoding])


@dataclass(frozen=True)
class WidenBlocks(Operator):
    """Blocks that no kernel reads, as those of WIDER."""

    decoder: DecodeBlocks

    def infer_shape(self, data: TensorType) -> TensorType:
        return data.with_shape(data.shape[0], row_bytes(WIDER.name, self.decoder.width))

    def run(self, data: Array) -> Array:
        import gguf

        width, kind = self.decoder.width, gguf.GGMLQuantizationType[WIDER.name]
        wider = np.empty((len(data), row_bytes(WIDER.name, width)), UINT8)
        with np.errstate(all="ignore"):
            for rows in _slabs(len(data), width):
                wider[rows] = gguf.quantize(self.decoder.run(data[rows]), kind)
        return wider


def _slabs(rows: int, width: int) -> list[slice]:
    step = max(1, _WEIGHTS_AT_ONCE // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def has_description(op: Operator) -> bool:
    """Whether it decodes blocks that a device's kernels can read."""
    return isinstance(op, DecodeBlocks) and op.described is not None


def decode_rows(encoding: Encoding, data: Array) -> Array:
    """The float32 values of rows of bytes, still rotated and padded to whole blocks."""
    whole = np.pad(data, [(0, 0), (0, -data.shape[1] % encoding.block_bytes)])
    blocks = whole.reshape(-1, encoding.block_bytes)

    def of_groups(offset: int, multipliers: Numbers | None) -> Array:
        base = blocks[:, offset : offset + 2].view(encoding.scale_dtype).astype(FLOAT32)
        return (base * _read(multipliers, blocks) if multipliers else base)[..., None]

    codes = _read(encoding.codes, blocks).reshape(len(blocks), -1, encoding.group)
    scales, *minima = (of_groups(*factor) for factor in encoding.factors)
    values: Array = (np.array(encoding.table, FLOAT32)[codes] if encoding.table else codes) * scales
    return sum(minima, values).reshape(len(data), -1)


def encode_rows(encoding: Encoding, codes: Array, multipliers: Array, scales: Array) -> Array:
    """The bytes of rotated rows, from their signed codes and each group's and block's factor."""
    assert encoding.is_rotated and encoding.multipliers
    blocks = np.zeros((scales.size, encoding.block_bytes), UINT8)
    blocks[:, :2] = scales.astype(encoding.scale_dtype).reshape(-1, 1).view(UINT8)
    for numbers, given in (encoding.codes, codes), (encoding.multipliers, multipliers):
        whole = np.pad(given.astype(np.int16), [(0, 0), (0, -given.shape[1] % len(numbers))])
        _write(numbers, whole.reshape(len(blocks), -1), blocks)
    size = row_bytes(encoding.name, codes.shape[1])
    return np.ascontiguousarray(blocks.reshape(len(codes), -1)[:, :size])


def _read(numbers: Numbers, blocks: Array) -> Array:
    stored = np.zeros((len(blocks), len(numbers)), UINT8)
    for part in reversed(numbers.parts):
        places, shifts = np.divmod(part.starts, 8)
        bits = blocks[:, places] >> shifts.astype(UINT8) & (1 << part.width) - 1
        stored = stored << part.width % 8 | bits
    stored ^= numbers.zero * numbers.twos_complement
    return (stored.astype(np.int16) - numbers.zero) * numbers.sign


def _write(numbers: Numbers, values: Array, blocks: Array) -> None:
    stored = (values + numbers.zero).astype(UINT8) ^ numbers.zero * numbers.twos_complement
    for part in numbers.parts:
        places, shifts = np.divmod(part.starts, 8)
        for shift in set(shifts.tolist()):
            chosen = shifts == shift
            blocks[:, places[chosen]] |= (stored[:, chosen] & (1 << part.width) - 1) << shift
        stored = stored >> part.width % 8
