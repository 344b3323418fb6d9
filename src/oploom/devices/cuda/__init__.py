"""NVIDIA GPUs. Kernels are Triton; PyTorch gives memory, streams, graphs and cuBLAS.

Importing this package imports neither, so that `auto` can ask whether there is a GPU.
"""

import ctypes
import re
import sys
from functools import cache

from oploom.errors import DeviceError
from oploom.runtime import Device

_OLDEST_VERSIONS = {"torch": (2, 11), "triton": (3, 6)}
OLDEST_CAPABILITY = (8, 0)


def make_device() -> Device:
    if not _has_libraries():
        raise DeviceError(
            'CUDA needs PyTorch 2.11 and Triton 3.6 or later: pip install "oploom[cuda]".'
        )

    from oploom.devices.cuda.device import CudaDevice

    return CudaDevice()


@cache
def is_usable() -> bool:
    """Whether the extra is installed, and the first GPU is one that it runs on."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    if not _has_libraries():
        return False

    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability(0) >= OLDEST_CAPABILITY


def _has_libraries() -> bool:
    from importlib import metadata

    try:
        found = {name: re.findall(r"\d+", metadata.version(name)) for name in _OLDEST_VERSIONS}
    except metadata.PackageNotFoundError:
        return False
    return all(tuple(map(int, found[name])) >= _OLDEST_VERSIONS[name] for name in found)
