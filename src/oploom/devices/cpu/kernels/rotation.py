"""The rotation of `ops.rotation`, in place and without its division by the gain's root."""

import math

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.memory import Pointer
from oploom.devices.cpu.jit.values import F32, LANES, Value, constant, fma
from oploom.ops.rotation import hartley, radices, signs
from oploom.tensor.encodings import ROTATION_UNIT


def rotation_gain(width: int) -> int:
    """How much `rotate` multiplies dot products by."""
    return ROTATION_UNIT * math.prod(radices(width))


def rotate(row: Pointer, width: int) -> None:
    _mix_row(row, width, Pointer.to_table(signs(width)))


def unrotate(row: Pointer, width: int) -> None:
    _mix_row(row, width, None)
    flips = Pointer.to_table(signs(width))
    with loop(0, width, LANES) as at:
        row.store(at, row.load(at) * flips.load(at))


def _mix_row(row: Pointer, width: int, flips: Pointer | None) -> None:
    with loop(0, width, ROTATION_UNIT) as start:
        offsets = [start + i * LANES for i in range(4)]
        loaded = (row.load(at) * flips.load(at) if flips else row.load(at) for at in offsets)
        for at, vector in zip(offsets, _mix([*map(_mix_lanes, loaded)]), strict=True):
            row.store(at, vector)
    stride = ROTATION_UNIT
    for radix in radices(width):
        with loop(0, width, stride * radix) as block, loop(0, stride, LANES) as column:
            offsets = [block + column + i * stride for i in range(radix)]
            for at, vector in zip(offsets, _mix([row.load(at) for at in offsets]), strict=True):
                row.store(at, vector)
        stride *= radix


def _mix_lanes(x: Value) -> Value:
    for bit in (1, 2, 4, 8):
        flips = constant([-1 if lane & bit else 1 for lane in range(LANES)], F32)
        x = fma(x, flips, x[[lane ^ bit for lane in range(LANES)]])
    return x


def _mix(xs: list[Value]) -> list[Value]:
    size = len(xs)
    if size == 2:
        return [xs[0] + xs[1], xs[0] - xs[1]]
    if size == 4:
        low, high = _mix(xs[:2]), _mix(xs[2:])
        return [*_mix([low[0], high[0]]), *_mix([low[1], high[1]])]
    mixed = []
    for factors in hartley(size).tolist():
        total = xs[0]
        for x, factor in zip(xs[1:], factors[1:], strict=True):
            total = fma(x, factor, total)
        mixed.append(total)
    return mixed
