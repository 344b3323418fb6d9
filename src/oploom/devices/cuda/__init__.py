"""NVIDIA GPUs. Kernels are Triton; PyTorch gives memory, streams, graphs and cuBLAS.

Importing this package imports neither, so that `auto` can ask whether there is a GPU.
"""

import ctypes
import sys
from functools import cache
from importlib.util import find_spec

from oploom.errors import DeviceError
from oploom.runtime import Device

_LIBRARIES = ("torch", "triton")
OLDEST_CAPABILITY = (8, 0)


def make_device() -> Device:
    if not all(map(find_spec, _LIBRARIES)):
        raise DeviceError('The cuda device needs PyTorch and Triton: pip install "oploom[cuda]".')

    from oploom.devices.cuda.device import CudaDevice

    return CudaDevice()


@cache
def is_usable() -> bool:
    """Whether the extra is installed, and the first GPU is one that it runs on."""
    if not all(map(find_spec, _LIBRARIES)):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False

    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability(0) >= OLDEST_CAPABILITY
