"""DLPack exchange through NumPy, which has no bfloat16: that travels relabelled as uint16."""

import ctypes
from typing import Any

import numpy as np

from oploom.errors import TensorError
from oploom.tensor.dtypes import BFLOAT16, Array

_UNSIGNED, _BFLOAT = 1, 4
# Where a capsule's DLTensor has its type code: after a pointer, a device and the number of axes.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export_array(array: Array, **options: Any) -> Any:
    if array.dtype != BFLOAT16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


def import_array(source: Any) -> Array:
    relabelled = _Relabelled(source)
    try:
        array = np.from_dlpack(relabelled)
    except (BufferError, RuntimeError) as error:
        raise TensorError(f"Cannot share this {type(source).__name__}: {error}") from None
    return array.view(BFLOAT16) if relabelled.was_bfloat16 else array


class _Relabelled:
    def __init__(self, source: Any) -> None:
        self._source = source
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        if (code := _type_code(capsule)).value == _BFLOAT:
            code.value, self.was_bfloat16 = _UNSIGNED, True
        return capsule


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _name(capsule)
    return ctypes.c_uint8.from_address(_pointer(capsule, name) + _CODE_OFFSETS[name])
