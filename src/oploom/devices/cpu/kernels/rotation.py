"""A fixed orthogonal mix of a row's elements, applied to weights and activations alike.

It leaves their dot products unchanged, but spreads outliers over the whole row, so that one scale
serves many elements. It is random signs, then a Kronecker product of small Hartley matrices: of
size 2 or 4 these are Hadamard's.
"""

import hashlib
import math

import numpy as np

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.memory import Pointer
from oploom.devices.cpu.jit.values import F32, LANES, Value, constant, fma

ROTATION_UNIT = 4 * LANES
"""Rows are padded to a multiple of this."""

# Larger prime factors of a width stay unmixed: they cost more than they gain.
_RADICES = (4, 2, 3, 5, 7)


def rotation_gain(width: int) -> int:
    """How much `rotate` multiplies dot products by."""
    return ROTATION_UNIT * math.prod(_radices(width))


def rotate(row: Pointer, width: int) -> None:
    """Mix `width` float32 in place."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"signs").digest(width // 8), np.uint8))
    signs = Pointer.to_table(1 - 2 * bits.astype(F32))
    with loop(0, width, ROTATION_UNIT) as start:
        offsets = [start + i * LANES for i in range(4)]
        mixed = _mix([_mix_lanes(row.load(at) * signs.load(at)) for at in offsets])
        for at, vector in zip(offsets, mixed, strict=True):
            row.store(at, vector)
    stride = ROTATION_UNIT
    for radix in _radices(width):
        with loop(0, width, stride * radix) as block, loop(0, stride, LANES) as column:
            offsets = [block + column + i * stride for i in range(radix)]
            for at, vector in zip(offsets, _mix([row.load(at) for at in offsets]), strict=True):
                row.store(at, vector)
        stride *= radix


def _radices(width: int) -> list[int]:
    left, radices = width // ROTATION_UNIT, []
    for radix in _RADICES:
        while left % radix == 0:
            radices.append(radix)
            left //= radix
    return radices


def _mix_lanes(x: Value) -> Value:
    for bit in (1, 2, 4, 8):
        signs = constant([-1 if lane & bit else 1 for lane in range(LANES)], F32)
        x = fma(x, signs, x[[lane ^ bit for lane in range(LANES)]])
    return x


def _mix(xs: list[Value]) -> list[Value]:
    size = len(xs)
    if size == 2:
        return [xs[0] + xs[1], xs[0] - xs[1]]
    if size == 4:
        low, high = _mix(xs[:2]), _mix(xs[2:])
        return [*_mix([low[0], high[0]]), *_mix([low[1], high[1]])]
    mixed = []
    for i in range(size):
        total = xs[0]
        for j in range(1, size):
            angle = 2 * math.pi * i * j / size
            total = fma(xs[j], math.cos(angle) + math.sin(angle), total)
        mixed.append(total)
    return mixed
