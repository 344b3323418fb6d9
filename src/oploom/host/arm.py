"""What an Arm CPU can do. LLVM knows nothing of that on macOS, and only a part of it elsewhere."""

import ctypes
import sys

_WINDOWS_DOT_PRODUCT = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


def has_dot_product() -> bool:
    """Call it only in a 64-bit Arm process."""
    if sys.platform == "darwin":
        return True  # Every Mac with Apple silicon has it.
    elif sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_WINDOWS_DOT_PRODUCT))
    else:
        getauxval = getattr(ctypes.CDLL(None), "getauxval", None)
        return bool(getauxval and getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
