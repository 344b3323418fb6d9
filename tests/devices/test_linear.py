"""The matrix product, its quantization and what is fused around it."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.rotation import rotation_matrix
from support.targets import ALL_TARGETS, every_target

import oploom
from oploom import Dim, GraphBuilder, ops
from oploom.devices.cpu import CpuDevice
from oploom.tensor.encodings import ROTATION_UNIT

ROWS = {"x": Dim("rows", 200)}


def linear_plan(target, weight, quant="int8", threads=2):
    device = CpuDevice(threads, target)
    return oploom.compile(ops.Linear(), device, {"weight": weight}, quant, dims=ROWS)


def relative_errors(got, x, weight):
    """Each error over the product of the two lengths, which rounding noise is proportional to."""
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
    return np.abs(np.asarray(got) - x @ weight.T) / lengths


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@every_target
@pytest.mark.parametrize(("outputs", "width"), [(1, 1), (70, 100), (33, 1344)])
def test_int8_is_within_rounding_noise_and_ignores_the_batch(target, outputs, width):
    x, weight = normal(0, 111, width), normal(1, outputs, width)
    plan = linear_plan(target, weight)
    whole = np.asarray(plan(x))
    assert relative_errors(whole, x, weight).max() < 0.07 / max(
        width, ROTATION_UNIT
    ) ** 0.5 + 0.004 * (width == 1)
    for rows in [*range(9), 47, 48, 49]:
        np.testing.assert_array_equal(plan(x[5 : 5 + rows]), whole[5 : 5 + rows])


@every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_stored_precision_is_exact_on_small_integers(target, dtype):
    random = np.random.default_rng(0)
    x = random.integers(-8, 9, (53, 700)).astype(np.float32)
    weight = random.integers(-8, 9, (70, 700)).astype(dtype)
    got = linear_plan(target, weight, "none")(x)
    np.testing.assert_array_equal(got, x @ weight.astype(np.float32).T)


@every_target
def test_outliers_neither_overflow_nor_spoil_the_rest(target):
    x, weight = normal(0, 5, 1344), normal(1, 33, 1344)
    x[0, 64:96] = 3000
    x[1, 7] = 1e7
    x[2] *= 1e-25
    x[3] *= 1e25
    assert relative_errors(linear_plan(target, weight)(x), x, weight).max() < 0.003


@every_target
def test_rows_that_the_rotation_concentrates_do_not_saturate(target):
    """The worst case for int16 lanes: all the energy of both sides in the same few codes."""
    patterns = np.zeros((33, 1344), np.float32)
    patterns[0], patterns[1] = 1, -1
    patterns[2, :16], patterns[3, :2], patterns[4, :16:2] = 1, -1, 1
    patterns[5:] = np.sign(normal(0, 28, 1344))
    rows = (patterns @ rotation_matrix(1344).T).astype(np.float32)
    assert relative_errors(linear_plan(target, rows)(rows), rows, rows).max() < 0.02


@every_target
def test_zero_and_nan_rows_stay_to_themselves(target):
    x, weight = normal(0, 4, 100), normal(1, 70, 100)
    plan = linear_plan(target, weight)
    clean = np.asarray(plan(x))
    x[1], x[2, 50] = 0, np.nan
    got = np.asarray(plan(x))
    assert not got[1].any() and np.isnan(got[2]).all()
    np.testing.assert_array_equal(got[[0, 3]], clean[[0, 3]])


@every_target
@pytest.mark.parametrize(("quant", "tolerance"), [("none", 0.02), ("int8", 0.06)])
def test_a_fused_block_matches_the_reference(target, quant, tolerance):
    g = GraphBuilder("mlp", ["x", "norm", "gate", "gb", "up", "ub", "down"], ["y"])
    g.add(ops.RMSNorm(), ["x", "norm"], ["h"])
    g.add(ops.Linear(), ["h", "gate", "gb"], ["a"])
    g.add(ops.Linear(), ["h", "up", "ub"], ["b"])
    g.add(ops.Silu(), ["a"], ["s"])
    g.add(ops.Multiply(), ["s", "b"], ["m"])
    g.add(ops.Linear(), ["m", "down"], ["d"])
    g.add(ops.Add(), ["x", "d"], ["y"])
    shapes = {"gate": (75, 90), "up": (75, 90), "down": (90, 75), "gb": (75,), "ub": (75,)}
    constants = {
        name: (normal(i, *s) / 9).astype(bfloat16) for i, (name, s) in enumerate(shapes.items())
    }
    constants["norm"] = normal(9, 90)
    x = normal(10, 50, 90)
    got = oploom.compile(g.build(), CpuDevice(2, target), constants, quant)(x)
    expected = oploom.compile(g.build(), "reference", constants)(x)
    np.testing.assert_allclose(got, expected, atol=tolerance)


def test_targets_with_a_true_dot_product_give_the_same_bits():
    x, weight = normal(0, 20, 100), normal(1, 70, 100)
    targets = [t for t in ALL_TARGETS if not t.byte_pairs and "fma" in t.features]
    results = [np.asarray(linear_plan(target, weight)(x)) for target in targets]
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])


@pytest.mark.parametrize("width", [64, 576, 960, 1344, 2048])
def test_the_rotation_is_orthogonal_and_spreads_every_element(width):
    matrix = rotation_matrix(width)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-5)
    assert np.abs(matrix).max() < 2 / width**0.5
