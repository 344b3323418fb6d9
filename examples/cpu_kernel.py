"""An operator with a CPU kernel, which runs in the same native call as its neighbours."""

from dataclasses import dataclass

import numpy as np

import oploom
from oploom import Operator
from oploom.kernels import F32, LANES, Kernel, Shares, Var, constant, fma, sqrt, sum_lanes, vectors


@dataclass(frozen=True)
class L2Normalize(Operator):
    """Scale each row of a matrix to a length of one."""

    eps: float = 1e-12

    def infer_shape(self, x):
        # Native code checks nothing, so all that the kernel assumes is required here.
        self.require_floats(x=x)
        self.require(len(x.shape) == 2, f"a matrix, got {x}")
        return x

    def run(self, x):
        wide = x.astype(np.float32)
        lengths = np.sqrt(np.square(wide).sum(axis=1, keepdims=True) + self.eps)
        return (wide / lengths).astype(x.dtype)


@dataclass(frozen=True)
class L2NormalizeRows(Kernel):
    """Its methods are traced, not run: Python numbers become constants of the machine code."""

    eps: float

    def task_count(self, x, out):
        return Shares(x.length, cost=x.row_size).task_count

    def task(self, index, scratch, target, x, out):
        with Shares(x.length, cost=x.row_size).each(index) as row:
            squares = Var(constant(0, F32, LANES))
            for at, count in vectors(x.row_size):
                vector = x.row(row).load(at, count)  # The lanes past `count` are zero.
                squares.value = fma(vector, vector, squares.value)
            factor = 1.0 / sqrt(sum_lanes(squares.value) + self.eps)
            for at, count in vectors(x.row_size):
                out.row(row).store(at, x.row(row).load(at, count) * factor, count)


def register():
    oploom.register_operator(L2Normalize, cpu=lambda op: L2NormalizeRows(op.eps))


if __name__ == "__main__":
    register()
    print(np.asarray(oploom.run(L2Normalize(), np.array([[3, 4], [0, 2]], np.float32))))
