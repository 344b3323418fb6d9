"""Measures what bounds a model on this CPU: reading memory, and multiplying bytes."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from oploom.devices.cpu.device import CpuDevice
from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.memory import Scratch, Var
from oploom.devices.cpu.jit.values import I32, LANES, Index, Value, constant, traced
from oploom.devices.cpu.kernel import STREAMS, Kernel, Operand
from oploom.devices.cpu.kernels.tiles import Matrix, Products, Tile, int8_products
from oploom.devices.cpu.targets import Target
from oploom.host.resources import available_memory
from oploom.runtime import Executor, Plan
from oploom.tensor import TensorType

_READ_BYTES = 1 << 30
_TASK_BYTES = 1 << 20
_STRIP_BYTES = 4096
_ROUNDS = 9


@dataclass(frozen=True, slots=True)
class Limits:
    read_gb_per_s: float
    int8_gops: float


def measure_limits(threads: int | None = None) -> Limits:
    """Medians of a few runs, about a second in all."""
    device = CpuDevice(threads)
    tasks = max(1, min(_READ_BYTES, available_memory() // 4) // _TASK_BYTES)
    data = np.asarray(device.allocate(TensorType((tasks, _TASK_BYTES // I32.itemsize), I32)))
    data[:] = 1
    read = data.nbytes / _seconds(_Read(), device, data)
    multiply = _Multiply(repeats=500)
    rows = data[: 32 * device.threads]
    operations = len(rows) * multiply.operations(device.target)
    return Limits(read / 1e9, operations / _seconds(multiply, device, rows) / 1e9)


def _seconds(kernel: Kernel, device: CpuDevice, data: Any) -> float:
    plan, times = Plan(kernel, Executor([device])), []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        plan(data)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@dataclass(frozen=True)
class _Probe(Kernel):
    """A task for each row, which leaves a sum so that its work cannot be optimised away."""

    def infer_shape(self, data: TensorType) -> TensorType:
        return data.with_shape(data.shape[0], LANES)

    def task_count(self, *operands: Operand) -> Index:
        return operands[0].length


@dataclass(frozen=True)
class _Read(_Probe):
    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        data, out = operands
        total, stream = Var(constant(0, I32, LANES)), data.row_size // STREAMS
        with loop(0, stream, LANES) as at:
            for i in range(STREAMS):
                total.value += data.row(index).load(at + i * stream)
        out.row(index).store(0, total.value)


@dataclass(frozen=True)
class _Multiply(_Probe):
    """The register tile of the int8 product, on operands that stay in the first-level cache."""

    repeats: int

    def operations(self, target: Target) -> int:
        products, rows, strips = self._shape(target)
        return 2 * self.repeats * rows * strips * _STRIP_BYTES // products.element.itemsize

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        data, out = operands
        products, rows, strips = self._shape(target)
        tile = Tile(products, target, traced(0), rows, 0, strips, is_last=False)
        sums, matrix = tile.start(), Matrix(data.row(index), _STRIP_BYTES + 64)
        with loop(self.repeats):
            steps = _STRIP_BYTES // products.strip_step
            tile.multiply(sums, matrix.shifted(strips), matrix, steps)
        first, *others = (total for _, _, total in tile.cells(sums))
        out.row(index).store(0, sum(others, first))

    def _shape(self, target: Target) -> tuple[Products, int, int]:
        products = int8_products(target)
        rows = products.height(target)
        return products, rows, products.width(target, rows)
