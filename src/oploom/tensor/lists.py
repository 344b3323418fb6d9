"""Lists of tensors, as batch operators take and give."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from oploom.errors import TensorError
from oploom.tensor.tensor import Tensor


class TensorList(list[Tensor]):
    """A number of empty tensors, or the given ones. Each has its own shape, dtype and layout."""

    def __init__(self, tensors: int | Iterable[Any] = 0) -> None:
        if not isinstance(tensors, Iterable):
            if not isinstance(tensors, Integral) or tensors < 0:
                raise TensorError(f"A TensorList needs a length or tensors, not {tensors!r}.")
            tensors = [Tensor() for _ in range(tensors)]
        super().__init__(
            each if isinstance(each, Tensor) else Tensor.share(each) for each in tensors
        )
