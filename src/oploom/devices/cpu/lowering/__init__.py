"""The CPU's table of operators: which kernels compute each."""

from oploom.devices.cpu.lowering import copies, linear, products, rows
from oploom.devices.cpu.lowering.base import Lowering, Settings, one_kernel
from oploom.runtime.device import Implementation, PythonKernel

LOWERINGS: dict[str, Implementation | PythonKernel] = {
    **copies.TABLE,
    **linear.TABLE,
    **products.TABLE,
    **rows.TABLE,
}

__all__ = ["LOWERINGS", "Lowering", "Settings", "one_kernel"]
