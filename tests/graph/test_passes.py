"""Fusion, pruning and the workspace never change a result."""

import itertools

import numpy as np
import pytest

import oploom
from oploom import GraphBuilder, TensorType, ops
from oploom.formats import open_checkpoint
from oploom.graph import Program, Value
from oploom.graph.flatten import flatten
from oploom.graph.fusion import fuse
from oploom.graph.pruning import drop_unused, gather_early
from oploom.graph.workspace import ALIGNMENT, plan_workspace
from oploom.models import build_decoder
from oploom.ops.fused import FusedLinear
from oploom.tensor import FLOAT32, INT32

WIDTH = 24
SHAPES = {"x": (WIDTH, WIDTH), "w": (WIDTH, WIDTH), "u": (WIDTH, WIDTH), "b": (WIDTH,)}


def random_graph(seed):
    """Any square tensor may take any role, so fusion meets aliases, views and changes in place."""
    random = np.random.default_rng(seed)
    names, steps = ["x"], []

    def pick():
        return names[-min(len(names), int(random.geometric(0.5)))]

    def add(op, *inputs):
        output = inputs[0] if op is not None and op.in_place else f"t{len(names)}"
        steps.append((op, list(inputs), output))
        names.append(output)
        return output

    def linear(x):
        weight = random.choice(["w", "u", pick()], p=[0.45, 0.45, 0.1])
        return add(ops.Linear(), x, str(weight), *["b"][: random.integers(2)])

    moves = [
        lambda: linear(pick()),
        lambda: linear(add(ops.RMSNorm(), pick(), "b")),
        lambda: add(ops.Add(), pick(), linear(pick())),
        lambda: add(ops.Multiply(), add(ops.Silu(), linear(x := pick())), linear(x)),
        lambda: add(ops.AddTo(0.5), pick(), pick()),
        lambda: add(ops.AddTo(), pick(), linear(add(ops.RMSNorm(), pick(), "b"))),
        lambda: add(ops.AddTo(), linear(pick()), pick()),
        lambda: add(ops.MulTo(), add(ops.Silu(), linear(x := pick())), linear(x)),
        lambda: add(ops.GatherRows(), pick(), "rows"),
        lambda: add(None, pick()),
    ]
    for move in random.integers(len(moves), size=7):
        moves[move]()
    add(ops.Add(), pick(), pick())
    outputs = list(dict.fromkeys([names[-1], str(random.choice(names[1:]))]))
    g = GraphBuilder("random", [*SHAPES, "rows"], outputs)
    for op, inputs, output in steps:
        if op is None:
            g.reshape(inputs[0], lambda shape: shape, output)
        else:
            g.add(op, inputs, [output])
    return g.build(), steps


@pytest.mark.parametrize("seed", range(300))
def test_a_plan_equals_its_nodes_run_one_by_one(seed):
    graph, steps = random_graph(seed)
    random = np.random.default_rng(seed)
    inputs = {name: random.standard_normal(s, np.float32) / 4 for name, s in SHAPES.items()}
    inputs["rows"] = random.integers(WIDTH, size=WIDTH)
    values = {name: array.copy() for name, array in inputs.items()}
    for op, names, output in steps:
        values[output] = op.run(*map(values.get, names)) if op else values[names[0]]

    constants = {name: inputs[name] for name in "wub"}
    got = oploom.compile(graph, constants=constants)(inputs["x"], inputs["rows"])
    for tensor, name in zip(got if isinstance(got, tuple) else [got], graph.outputs, strict=True):
        scale = np.abs(values[name]).max()
        np.testing.assert_allclose(tensor, values[name], atol=1e-4 * scale)
    np.testing.assert_allclose(inputs["x"], values["x"], atol=1e-4 * np.abs(values["x"]).max())


def program_for(graph, inputs):
    nodes, named = flatten(graph, inputs)
    return Program(inputs, [named[name] for name in graph.outputs], nodes)


def program_of(graph):
    types = {name: TensorType(shape, FLOAT32) for name, shape in SHAPES.items()}
    types["rows"] = TensorType((WIDTH,), INT32)
    return program_for(graph, [Value(name, types[name]) for name in graph.inputs])


@pytest.mark.parametrize("seed", range(50))
def test_live_tensors_never_overlap(seed):
    program = program_of(random_graph(seed)[0])
    workspace = plan_workspace(program)
    lives = {}
    for step, node in enumerate(program.nodes):
        for value in node.operands:
            lives.setdefault(value.storage, []).append(step)
    for (a, at_a), (b, at_b) in itertools.combinations(workspace.offsets.items(), 2):
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]:
            assert at_a + a.type.nbytes <= at_b or at_b + b.type.nbytes <= at_a
    for value, offset in workspace.offsets.items():
        assert offset % ALIGNMENT == 0 and offset + value.type.nbytes <= workspace.size
        assert value not in [each.storage for each in [*program.inputs, *program.outputs]]


def test_a_long_chain_needs_room_for_two_tensors():
    g = GraphBuilder("chain", ["t0"], ["t20"])
    for i in range(20):
        g.add(ops.Silu(), [f"t{i}"], [f"t{i + 1}"])
    x = np.zeros((16, 64), np.float32)
    assert oploom.compile(g.build(), fusion=False).workspace_size(x) == 2 * x.nbytes


def test_a_llama_layer_fuses_to_six_nodes_and_drops_unwanted_rows_early(tiny_llama):
    checkpoint = open_checkpoint(tiny_llama)
    decoder = build_decoder(checkpoint.config, {n: w.shape for n, w in checkpoint.weights.items()})
    types = {name: weight.type for name, weight in checkpoint.weights.items()}
    types |= {name: TensorType(table.shape, FLOAT32) for name, table in decoder.tables.items()}
    types |= {name: TensorType((4, 2, 2, 64, 16), FLOAT32) for name in decoder.caches}
    types |= {"page_table": TensorType((1, 4), INT32), "wanted": TensorType((1,), INT32)}
    inputs = [Value(n, types.get(n, TensorType((50,), INT32))) for n in decoder.graph.inputs]
    program = program_for(decoder.graph, inputs)
    drop_unused(program)
    fuse(program, lambda fused, parts: True)
    gather_early(program)

    linears = [node for node in program.nodes if isinstance(node.op, FusedLinear)]
    layer = [
        FusedLinear(parts=3, norm_eps=1e-5),
        FusedLinear(residual=True),
        FusedLinear(parts=2, norm_eps=1e-5, gated=True),
        FusedLinear(residual=True),
    ]
    assert [node.op for node in linears] == [*layer, *layer, FusedLinear(norm_eps=1e-5)]
    assert [node.outputs[0].type.shape[0] for node in linears] == [50] * 5 + [1] * 4
    others = [
        node for node in program.nodes if node not in linears and node.op.name != "GatherRows"
    ]
    assert [(node.op.name, node.outputs[0].type.shape[0]) for node in others] == [
        ("Embedding", 50),
        ("RotaryAngles", 50),
        ("Rope+CacheWrite", 4),
        ("Rope+PagedAttention", 50),
        ("Rope+CacheWrite", 4),
        ("Rope+PagedAttention", 1),
    ]
