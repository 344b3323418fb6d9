"""A fusion rule: GeluNew followed by Multiply becomes one pass over memory."""

from dataclasses import dataclass

import numpy as np

import oploom
from oploom import GraphBuilder, Operator, ops
from oploom.kernels import Kernel, Shares, gelu, runs


@dataclass(frozen=True)
class Geglu(Operator):
    """GeluNew(gate) * up."""

    def infer_shape(self, gate, up):
        return ops.Multiply().infer_shape(gate, up)

    def run(self, gate, up):
        return ops.Multiply().run(ops.GeluNew().run(gate), up)


@dataclass(frozen=True)
class GegluElements(Kernel):
    def task_count(self, gate, up, out):
        return Shares(out.size, cost=1).task_count

    def task(self, index, scratch, target, gate, up, out):
        for at, count in runs(*Shares(out.size, cost=1).bounds(index)):
            a, b = (each.data.load(at, count, lanes=count) for each in (gate, up))
            out.data.store(at, gelu(a) * b)


def register():
    oploom.register_operator(Geglu, cpu=lambda op: GegluElements())
    oploom.register_fusion([ops.GeluNew, ops.Multiply], lambda activate, multiply: Geglu())


def gating(outputs=("y",)):
    g = GraphBuilder("gating", inputs=["gate", "up"], outputs=outputs)
    g.add(ops.GeluNew(), ["gate"], ["activated"])
    g.add(ops.Multiply(), ["activated", "up"], ["y"])
    return g.build()


if __name__ == "__main__":
    register()
    x = np.ones((2, 8), np.float32)
    lowered = oploom.compile(gating()).prepare(x, x).lowered
    print([node.op.name for node in lowered.written], "->", [n.op.name for n in lowered.fused])
