"""An operator with only a NumPy body, and a parameter object that stands for it."""

from dataclasses import dataclass

import numpy as np

import oploom
from oploom import GraphBuilder, Operator, ops


@dataclass(frozen=True)
class SoftCap(Operator):
    """cap * tanh(x / cap), which keeps logits between -cap and cap."""

    cap: float = 30.0

    def infer_shape(self, x):
        self.require_floats(x=x)
        self.require(self.cap > 0, f"a positive cap, got {self.cap}")
        return x

    def run(self, x):
        return (self.cap * np.tanh(x.astype(np.float32) / self.cap)).astype(x.dtype)


@dataclass
class SoftCapParameters:
    """Any plain object will do. Its attributes become the operator's keywords."""

    cap: float


def register():
    oploom.register_operator(SoftCap, parameters=SoftCapParameters)


def capped_head(cap):
    g = GraphBuilder("head", inputs=["x", "w"], outputs=["capped"])
    g.add(ops.Linear(), ["x", "w"], ["logits"])
    g.add(SoftCapParameters(cap), ["logits"], ["capped"])
    return g.build()


if __name__ == "__main__":
    register()
    x, w = np.ones((1, 4), np.float32), np.arange(12, dtype=np.float32).reshape(3, 4)
    print(np.asarray(oploom.run(capped_head(20.0), x, w)))
