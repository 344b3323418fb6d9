"""The CPU device: kernels written in Python, compiled through LLVM, run by a native thread pool."""

from oploom.devices.cpu.device import CpuDevice

__all__ = ["CpuDevice"]
