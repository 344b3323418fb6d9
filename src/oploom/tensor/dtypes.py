"""Element types. They are NumPy's, with bfloat16 from ml_dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from oploom.errors import TensorError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
CHAR: DType = np.dtype("S1")

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
INTEGERS = (INT32, INT64)


def as_dtype(name: Any) -> DType:
    """The element type that `name` stands for; "char" is one byte of text."""
    try:
        dtype = np.dtype(CHAR if isinstance(name, str) and name == "char" else name)
    except (TypeError, ValueError, SyntaxError):
        raise TensorError(f"Unknown dtype {name!r}.") from None
    is_plain = dtype.kind in "biu" or np.issubdtype(dtype, np.floating) or dtype in (BFLOAT16, CHAR)
    if name is None or not is_plain or not dtype.isnative:
        raise TensorError(f"A tensor cannot hold elements of dtype {name!r}.")
    return dtype
