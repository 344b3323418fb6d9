"""Weights of any stored form as arrays."""

from oploom.api.operators import run
from oploom.ops import Copy
from oploom.tensor import Array, Tensor, Weight


def floats_of(weight: Weight) -> Array:
    plain: Tensor = (
        weight if isinstance(weight, Tensor) else run(Copy(), weight, device="reference")
    )
    return plain.numpy()
