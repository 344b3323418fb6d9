"""Products and look-ups on quantized blocks."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.blocks import ROTATED, random_matrix
from support.targets import ALL_TARGETS

import oploom
from oploom import Dim, GraphBuilder, ops
from oploom.devices.cpu import CpuDevice
from oploom.devices.cpu.targets import choose_target
from oploom.tensor import PairedRows, Tensor
from oploom.tensor.encodings import BLOCK_SIZES, ENCODINGS

HOST = choose_target()


def _one_for(target):
    """Emulated kernels are slow to compile, so the quick tier tries one encoding on each."""
    chosen = {"avx512": "Q5_0", "avxvnni": "Q8_0", "avx2": "Q8_0", "generic": "IQ4_NL"}
    return chosen.get(target.name.removesuffix("-emulated"))


CASES = [
    pytest.param(
        target,
        name,
        id=f"{target.name}-{name}",
        marks=[] if target is HOST or name == _one_for(target) else [pytest.mark.slow],
    )
    for target in ALL_TARGETS
    for name in ENCODINGS
]


def linear_plan(weight, target=HOST, quant="stored", threads=2):
    device, dims = CpuDevice(threads, target), {"x": Dim("rows", 200)}
    return oploom.compile(ops.Linear(), device, {"weight": weight}, quant, dims=dims)


def floats(weight):
    return np.asarray(oploom.run(ops.Copy(), weight, device="reference"))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def width_for(name):
    """A last span that is short, where the encoding allows one."""
    return 300 if name in ROTATED else 512 if BLOCK_SIZES[name][0] == 256 else 352


def worst_error(got, x, weight):
    """Over the product of the two lengths, which rounding noise is proportional to."""
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
    return (np.abs(np.asarray(got) - x @ weight.T) / np.maximum(lengths, 1e-300)).max()


def kernels(plan, *inputs):
    return [node.op.name for node in plan.prepare(*inputs).lowered.program.nodes]


@pytest.mark.parametrize(("target", "name"), CASES)
def test_products_are_close_and_ignore_the_batch(target, name):
    weight = random_matrix(name, 70, width_for(name))
    x, plan = normal(0, 111, weight.width), linear_plan(weight, target)
    x[0, 64:96], x[1, 7] = 3000, 1e7
    x[2] *= 1e-25
    x[3] *= 1e25
    whole = np.asarray(plan(x))
    assert worst_error(whole[4:], x[4:], floats(weight)) < 0.06 / weight.width**0.5
    assert worst_error(whole[:4], x[:4], floats(weight)) < 0.005
    for rows in [*range(14), 47, 48, 49]:
        np.testing.assert_array_equal(plan(x[5 : 5 + rows]), whole[5 : 5 + rows])
    np.testing.assert_array_equal(linear_plan(weight, target, threads=1)(x), whole)

    x[1], x[2, 50] = 0, np.nan
    got = np.asarray(plan(x))
    assert not got[1].any() and np.isnan(got[2]).all()
    np.testing.assert_array_equal(got[3:], whole[3:])


@pytest.mark.parametrize(("target", "name"), [c for c in CASES if c.values[1] not in ROTATED])
def test_packing_loses_nothing_and_extreme_codes_do_not_overflow(target, name):
    weight = random_matrix(name, 70, width_for(name))
    blocks = weight.data.numpy().reshape(70, -1, BLOCK_SIZES[name][1])
    places = [start // 8 for part in ENCODINGS[name].codes.parts for start in part.starts]
    for row, byte in enumerate([0x00, 0xFF, 0x7F, 0x80]):
        blocks[row][:, places] = byte
    plan, expected = linear_plan(weight, target), floats(weight)
    for rows in np.array_split(np.eye(weight.width, dtype=np.float32), 3):
        np.testing.assert_allclose(plan(rows), rows @ expected.T, rtol=1e-5, atol=1e-6)
    patterns = [[1], [-1], [1, -1], [1, 1, 0, 0], [1, 0], [1, 1] + [0] * 30, [1, 0, 0, 0]]
    x = np.array([np.resize(pattern, weight.width) for pattern in patterns], np.float32)
    assert worst_error(plan(x), x, expected) < 0.02


@pytest.mark.parametrize("name", BLOCK_SIZES)
def test_an_embedding_decodes_only_the_rows_that_it_picks(name):
    table, rows = random_matrix(name, 40, width_for(name) // 64 * 64), np.array([39, 0, 7, 7])
    plan = oploom.compile(ops.Embedding(), "cpu", {"x": table}, dims={"rows": Dim("rows", 9)})
    np.testing.assert_allclose(plan(rows), floats(table)[rows], atol=1e-6)
    assert not plan.prepare(rows).lowered.setup
    with pytest.raises(oploom.OploomError, match="40"):
        plan(rows + 1)


@pytest.mark.parametrize("name", sorted(BLOCK_SIZES.keys() - ENCODINGS.keys()))
def test_other_types_run_as_q8_0(name):
    weight, x = random_matrix(name, 70, 512), normal(0, 5, 512)
    data = gguf.quantize(floats(weight), gguf.GGMLQuantizationType.Q8_0)
    wider = replace(weight, data=Tensor(data), encoding="Q8_0")
    np.testing.assert_array_equal(linear_plan(weight)(x), linear_plan(wider)(x))


def test_quant_none_multiplies_the_decoded_floats():
    weight, x = random_matrix("Q4_K", 70, 512), normal(0, 5, 512)
    assert worst_error(linear_plan(weight, quant="none")(x), x, floats(weight)) < 1e-6


@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_blocks_are_never_quantized_again(quant):
    weight, x = random_matrix("Q6_K", 70, 512), normal(0, 5, 512)
    np.testing.assert_array_equal(linear_plan(weight, quant=quant)(x), linear_plan(weight)(x))


def attention_inputs(*weights):
    names = [f"w{i}" for i in range(len(weights))]
    g = GraphBuilder("qkv", ["x", "norm", "bias", *names], [f"y{name}" for name in names])
    g.add(ops.RMSNorm(), ["x", "norm"], ["h"])
    for name in names:
        g.add(ops.Linear(), ["h", name, "bias"], [f"y{name}"])
    constants = {"norm": normal(1, 256), "bias": normal(2, 24)}
    return g.build(), constants | dict(zip(names, weights, strict=True))


def test_siblings_run_as_one_product_only_if_they_are_stored_alike():
    q, k, v = (random_matrix(name, 24, 256, i) for i, name in enumerate(["Q4_K", "Q4_K", "Q6_K"]))
    a, b, c = (random_matrix("rot4", 24, 256, seed) for seed in range(3))
    graph, constants = attention_inputs(
        replace(q, data=PairedRows(q.data, heads=3)),
        v,
        k,
        a,
        replace(b, channels=a.channels),
        replace(c, channels=Tensor.copy(normal(3, 256))),
        normal(4, 24, 256) / 9,
    )
    plan, x = oploom.compile(graph, "cpu", constants, "stored"), normal(0, 9, 256)
    assert kernels(plan, x).count("BlockMatmul") == 4
    for got, expected in zip(
        plan(x), oploom.compile(graph, "reference", constants)(x), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("quant", ["stored", "int4"])
def test_a_gate_in_one_matrix_stays_quantized(quant):
    g = GraphBuilder("mlp", ["x", "norm", "both", "down"], ["y"])
    g.add(ops.RMSNorm(), ["x", "norm"], ["h"])
    g.add(ops.Linear(), ["h", "both"], ["a"])
    g.add(ops.Swiglu(), ["a"], ["m"])
    g.add(ops.Linear(), ["m", "down"], ["d"])
    g.add(ops.Add(), ["x", "d"], ["y"])
    weights = {"both": random_matrix("Q5_0", 192, 64), "down": random_matrix("Q4_1", 64, 96)}
    if quant == "int4":
        weights = {name: floats(weight) for name, weight in weights.items()}
    constants, x = weights | {"norm": normal(1, 64)}, normal(0, 50, 64)
    plan = oploom.compile(g.build(), "cpu", constants, quant)
    assert kernels(plan, x) == ["PackActivations", "BlockMatmul"] * 2
    expected = np.asarray(oploom.compile(g.build(), "reference", constants)(x))
    error = np.linalg.norm(plan(x) - expected) / np.linalg.norm(expected - x)
    assert error < {"stored": 0.02, "int4": 0.2}[quant]


def test_int4_rounds_as_well_as_four_bits_allow():
    weight = normal(1, 70, 190) * np.logspace(-20, 20, 70, dtype=np.float32)[:, None]
    weight[3], weight[4, 5] = 0, np.inf
    got = np.asarray(linear_plan(weight, quant="int4")(np.eye(190, dtype=np.float32))).T
    assert not got[3].any() and np.isnan(got[4]).all()
    got, weight = (np.delete(each, [3, 4], 0).astype(np.float64) for each in (got, weight))
    errors = np.square(got - weight).sum(1) / np.square(weight).sum(1)
    assert errors.mean() < 0.0072  # Q4_0 leaves 0.0074 of normal weights.


def test_blocks_that_change_in_place_are_read_as_changed():
    g = GraphBuilder("doubled", ["x", "w"], ["y"])
    g.add(ops.AddTo(), ["w", "w"], ["w"])
    g.add(ops.Linear(), ["x", "w"], ["y"])
    weight, x = random_matrix("Q4_0", 8, 64), normal(0, 3, 64)
    got = oploom.compile(g.build(), "cpu", {"w": weight}, "stored")(x)
    assert worst_error(got, x, 2 * floats(weight)) < 1e-5
