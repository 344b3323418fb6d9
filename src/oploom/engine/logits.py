"""Logits that stay on their device unless somebody reads them."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from oploom.tensor import Array, Tensor


@dataclass(frozen=True, slots=True)
class DeviceRows:
    """Some neighbouring rows of a tensor. `numpy.asarray` copies them to the host."""

    tensor: Tensor
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "DeviceRows":
        return replace(self, rows=self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        row = self.tensor.type.with_shape(*self.tensor.shape[1:])
        wanted = row.with_shape(len(self), *row.shape)
        return self.tensor.carve(self.rows.start * row.nbytes, wanted).copied_to(None).numpy()


Logits: TypeAlias = Array | DeviceRows


def rows_of(tensor: Tensor) -> Logits:
    return DeviceRows(tensor, range(tensor.shape[0])) if tensor.device else tensor.numpy()
