"""A block that a user writes from the public operators is compiled like a built-in one."""

import numpy as np
import pytest

import oploom
from oploom import GraphBuilder, ops
from oploom.ops.fused import FusedLinear

WIDTH, HIDDEN = 64, 96


def mlp(joined):
    g = GraphBuilder("mlp", ["x", "norm", "gate", "up", "gate_up", "down"], ["x"])
    g.add(ops.RMSNorm(), ["x", "norm"], ["h"])
    if joined:
        g.add(ops.Linear(), ["h", "gate_up"], ["both"])
        g.add(ops.Swiglu(), ["both"], ["m"])
    else:
        g.add(ops.Linear(), ["h", "gate"], ["g"])
        g.add(ops.Linear(), ["h", "up"], ["u"])
        g.add(ops.Silu(), ["g"], ["m"])
        g.add(ops.MulTo(), ["m", "u"], ["m"])
    g.add(ops.Linear(), ["m", "down"], ["d"])
    g.add(ops.AddTo(), ["x", "d"], ["x"])
    return g.build()


@pytest.mark.parametrize("joined", [False, True])
def test_in_place_and_joined_forms_fuse_and_are_quantized(joined):
    random = np.random.default_rng(0)
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    constants = {name: random.standard_normal(s, np.float32) / 8 for name, s in shapes.items()}
    constants["gate_up"] = np.concatenate([constants["gate"], constants["up"]])
    constants["norm"] = random.standard_normal(WIDTH, np.float32)
    x = random.standard_normal((2, 5, WIDTH), np.float32)

    plan = oploom.compile(mlp(joined), "cpu", constants, "int8")
    lowered = plan.prepare(x).lowered
    assert [node.op for node in lowered.fused] == [
        FusedLinear(parts=2 - joined, norm_eps=1e-5, gated=True),
        FusedLinear(residual=True),
    ]
    assert [node.op.name for node in lowered.program.nodes] == [
        "PackActivations",
        "PackedMatmul",
    ] * 2
    expected = oploom.compile(mlp(joined), "reference", constants)(x.copy())
    error = np.abs(np.asarray(plan(x)) - expected).max()
    assert 1e-4 < error < 0.1
