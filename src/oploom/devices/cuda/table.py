"""The device's table of operators."""

from oploom.devices.cuda import operators
from oploom.runtime import Implementation
from oploom.runtime.device import PythonKernel

TABLE: dict[str, Implementation | PythonKernel] = {**operators.TABLE}
