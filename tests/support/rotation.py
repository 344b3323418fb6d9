"""The CPU's rotation as a matrix."""

from dataclasses import dataclass

import numpy as np

import oploom
from oploom.devices.cpu.kernel import Kernel
from oploom.devices.cpu.kernels.rotation import rotate, rotation_gain


@dataclass(frozen=True)
class Rotate(Kernel):
    in_place = True

    def task_count(self, x, out):
        return x.length

    def task(self, index, scratch, target, x, out):
        rotate(x.row(index), x.row_size)


def rotation_matrix(width):
    """Orthogonal: a row x is mixed into x @ matrix."""
    rows = np.asarray(oploom.run(Rotate(), np.eye(width, dtype=np.float32)))
    return rows / rotation_gain(width) ** 0.5
