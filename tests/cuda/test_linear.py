"""Linear layers on each of their three paths, and quantized blocks."""

import numpy as np
import pytest
from devices.test_blocks import attention_inputs, floats, normal, width_for, worst_error
from ml_dtypes import bfloat16
from support.blocks import random_matrix

import oploom
from oploom import Dim, GraphBuilder, ops
from oploom.tensor import Tensor
from oploom.tensor.encodings import ENCODINGS

ROWS = {"x": Dim("rows", 600)}
# One row, one tile of rows, and enough for cuBLAS.
COUNTS = (1, 5, 260)
TYPICAL = ("Q8_0", "Q5_K", "Q6_K", "IQ4_NL", "rot4")
every_encoding = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in TYPICAL else [pytest.mark.slow]) for name in ENCODINGS],
)


def linear_plan(cuda, weight, quant="stored"):
    return oploom.compile(ops.Linear(), cuda, {"weight": weight}, quant, dims=ROWS)


def devices_of(plan, *inputs):
    lowered = plan.prepare(*inputs).lowered
    return {device.type for device in lowered.fused.values()}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-6), (np.float16, 3e-4), (bfloat16, 3e-3)]
)
def test_float_weights_take_float32_rows_of_any_size(cuda, dtype, tolerance):
    weight, x = normal(1, 70, 1100).astype(dtype), normal(0, 260, 1100)
    x[0, 7], x[2] = 1e7, x[2] * 1e-12
    plan = linear_plan(cuda, weight, "none")
    assert devices_of(plan, x) == {"cuda"}
    for count in (0, *COUNTS, 70):
        got = np.asarray(plan(x[:count]))
        assert got.shape == (count, 70)
        assert not count or worst_error(got, x[:count], weight) < tolerance


@every_encoding
def test_blocks_multiply_as_their_floats_do(cuda, name):
    weight = random_matrix(name, 70, width_for(name))
    x, plan = normal(0, 260, weight.width), linear_plan(cuda, weight)
    x[0, 64:96], x[1, 7] = 3000, 1e7
    for rows in x[1:2], *(x[:count] for count in COUNTS):
        assert worst_error(plan(rows), rows, floats(weight)) < 2e-3


@every_encoding
def test_an_embedding_decodes_its_rows(cuda, name):
    table, rows = random_matrix(name, 40, width_for(name)), np.array([39, 0, 7, 7, 1])
    plan = oploom.compile(ops.Embedding(), cuda, {"x": table}, dims={"rows": Dim("rows", 9)})
    np.testing.assert_allclose(plan(rows), floats(table)[rows], atol=2e-6)
    assert not plan.prepare(rows).lowered.setup


def test_a_type_with_no_kernel_runs_in_eight_bits(cuda):
    weight, x = random_matrix("IQ3_S", 20, 256), normal(0, 1, 256)
    assert 1e-6 < worst_error(linear_plan(cuda, weight)(x), x, floats(weight)) < 2e-3


@pytest.mark.parametrize(("quant", "most_error"), [("int4", 0.0072), ("int8", 4e-5)])
def test_floats_are_rounded_as_well_as_their_bits_allow(cuda, quant, most_error):
    weight = normal(1, 40, 190) * np.logspace(-20, 20, 40, dtype=np.float32)[:, None]
    weight[3], weight[4, 5] = 0, np.inf
    got = np.asarray(linear_plan(cuda, weight, quant)(np.eye(190, dtype=np.float32))).T
    assert not got[3].any() and np.isnan(got[4]).all()
    got, weight = (np.delete(each, [3, 4], 0).astype(np.float64) for each in (got, weight))
    assert (np.square(got - weight).sum(1) / np.square(weight).sum(1)).mean() < most_error


def assert_matches_reference(cuda, graph, constants, quant, width, tolerance, counts=COUNTS):
    plan = oploom.compile(graph, cuda, constants, quant, dims=ROWS)
    reference = oploom.compile(graph, "reference", constants)
    for count in counts:
        x = normal(count, count, width)
        results = (each(x) for each in (plan, reference))
        pairs = ([r] if isinstance(r, Tensor) else r for r in results)
        for got, expected in zip(*pairs, strict=True):
            error = np.linalg.norm(np.subtract(got, expected))
            assert error < tolerance * np.linalg.norm(expected)
    return plan.prepare(x).lowered


def test_siblings_of_any_widths_are_one_layer(cuda):
    g = GraphBuilder("qkv", ["x", "norm", "q", "k", "v"], ["yq", "yk", "yv"])
    g.add(ops.RMSNorm(), ["x", "norm"], ["h"])
    for name in "qkv":
        g.add(ops.Linear(), ["h", name], [f"y{name}"])
    constants = {name: normal(n, n, 1030) for name, n in zip("qkv", (70, 9, 130), strict=True)}
    constants["norm"] = normal(1, 1030)
    lowered = assert_matches_reference(cuda, g.build(), constants, "none", 1030, 1e-5)
    assert len(lowered.fused) == 1


def test_siblings_may_mix_encodings(cuda):
    weights = [random_matrix(name, 24, 256, i) for i, name in enumerate(["Q4_K", "Q4_K", "rot5"])]
    assert_matches_reference(cuda, *attention_inputs(*weights), "stored", 256, 0.01, (1, 5))


@pytest.mark.parametrize(("quant", "tolerance"), [("none", 0.01), ("int4", 0.2)])
@pytest.mark.parametrize("is_one_matrix", [False, True])
def test_a_gated_block_with_biases_and_a_residual(cuda, quant, tolerance, is_one_matrix):
    # The interpreter is slow to rotate many rows.
    width, counts = (1030, COUNTS) if quant == "none" else (70, (1, 5))
    if is_one_matrix:
        shapes = {"both": (150, width), "bias": (150,)}
        steps = [(ops.Linear(), ["h", "both", "bias"], "a"), (ops.Swiglu(), ["a"], "m")]
    else:
        shapes = {"gate": (75, width), "up": (75, width), "gb": (75,), "ub": (75,)}
        steps = [(ops.Linear(), ["h", "gate", "gb"], "a"), (ops.Linear(), ["h", "up", "ub"], "b")]
        steps += [(ops.Silu(), ["a"], "s"), (ops.Multiply(), ["s", "b"], "m")]
    shapes["down"] = width, 75
    g = GraphBuilder("mlp", ["x", "norm", *shapes], ["y"])
    g.add(ops.RMSNorm(), ["x", "norm"], ["h"])
    for op, inputs, output in [*steps, (ops.Linear(), ["m", "down"], "d")]:
        g.add(op, inputs, [output])
    g.add(ops.Add(), ["x", "d"], ["y"])
    constants = {n: (normal(i, *s) / 9).astype(bfloat16) for i, (n, s) in enumerate(shapes.items())}
    constants["norm"] = normal(9, width)
    assert (
        len(
            assert_matches_reference(
                cuda, g.build(), constants, quant, width, tolerance, counts
            ).fused
        )
        == 2
    )
