"""Measures what a card can do at best."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch

from oploom.devices.cuda.device import CudaDevice
from oploom.devices.cuda.gpu import IS_INTERPRETED, Gpu
from oploom.devices.cuda.memory import explained
from oploom.runtime import Device

_ROUNDS = 9


@dataclass(frozen=True, slots=True)
class GpuLimits:
    read_gb_per_s: float
    """Of a large copy, counting what it reads and what it writes."""
    bfloat16_gops: float


def measure_limits(device: Device) -> GpuLimits:
    """Medians of a few runs on large matrices."""
    assert isinstance(device, CudaDevice)
    gpu, size = device.gpu, 64 if IS_INTERPRETED else 8192
    with explained(gpu):
        source = torch.randn(4, size, size, dtype=torch.bfloat16, device=gpu.place)
        target = torch.empty_like(source)
        copying = _seconds(gpu, lambda: target.copy_(source))
        multiplying = _seconds(gpu, lambda: gpu.product(source[0], source[1], target[0]))
    return GpuLimits(2 * source.nbytes / copying / 1e9, 2 * size**3 / multiplying / 1e9)


def _seconds(gpu: Gpu, work: Callable[[], object]) -> float:
    stopwatches: list[Callable[[], float]] = []
    for _ in range(_ROUNDS):
        with gpu.timed(stopwatches):
            work()
    gpu.wait()
    return median(stopwatch() for stopwatch in stopwatches)
