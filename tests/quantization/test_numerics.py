"""Rounding, Cholesky's method and the sharing of bits, against plain float64 algorithms."""

import numpy as np
import pytest

from oploom.ops.encoded import decode_rows
from oploom.ops.rotation import rotate
from oploom.quantization.allocation import SCALE_BITS, allocate
from oploom.quantization.rounding import round_rows
from oploom.quantization.triangles import cholesky, solve
from oploom.tensor.encodings import ENCODINGS


def skewed_hessian(width):
    x = rotate(np.random.default_rng(0).normal(size=(4 * width, width)) / np.arange(1, width + 1))
    hessian = x.T @ x
    return hessian + np.eye(width, dtype=np.float32) * hessian.diagonal().mean() / 100


def gaussian(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def rounded(rows, factor, bits=4, candidates=8):
    encoding = ENCODINGS[f"rot{bits}"]
    return decode_rows(encoding, round_rows(rows, factor, encoding, candidates))[:, : len(factor)]


@pytest.mark.parametrize("width", [64, 576])
def test_factors_and_solutions_are_those_of_float64(width):
    hessian, rows = skewed_hessian(width), gaussian(5, width)
    factor, exact = cholesky(hessian.copy()), hessian.astype(float)
    np.testing.assert_allclose(factor, np.linalg.cholesky(exact), atol=1e-3)
    expected = np.linalg.solve(exact, rows.T).T
    np.testing.assert_allclose(solve(factor, rows), expected, atol=abs(expected).max() / 500)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_loss_is_what_perfect_compensation_leaves(bits):
    factor, rows = cholesky(skewed_hessian(576)), gaussian(64, 576)
    plain = rounded(rows, np.eye(576, dtype=np.float32), bits) - rows
    # llama.cpp's Q4_0 has 0.0073 on such rows.
    assert np.square(plain).mean() < 0.0068 / 4 ** (bits - 4)

    loss = np.square((rounded(rows, factor, bits) - rows) @ factor).sum()
    assert loss < 1.15 * np.square(plain * factor.diagonal()).sum()
    assert loss < np.square(plain @ factor).sum() / 10


def test_more_candidates_lose_less():
    factor, rows = cholesky(skewed_hessian(320)), gaussian(64, 320)
    one, many = (np.square((rounded(rows, factor, 4, n) - rows) @ factor).sum() for n in (1, 8))
    assert many < 0.95 * one


def test_rows_of_any_size_keep_their_precision():
    sizes = np.array([[0], [1e-20], [1], [1e7]], np.float32)
    rows = gaussian(4, 320) * sizes
    errors = rounded(rows, np.eye(320, dtype=np.float32)) - rows
    assert (abs(errors) <= sizes / 2).all()


def test_bits_go_where_they_save_most_for_their_bytes():
    losses = {("small",): 1.0, ("large",): 1.0, ("gate", "up"): 0.5, ("idle",): 0.0}
    sizes = {"small": 10, "large": 700, "gate": 100, "up": 100, "idle": 90}
    expected = {"small": 8, "large": 4, "gate": 5, "up": 5, "idle": 4}
    assert allocate(losses, sizes, 4.25 + SCALE_BITS) == expected
    assert set(allocate(losses, sizes, 8.32).values()) == {8}
    for mean in np.linspace(4.32, 8.32, 30):
        bits = allocate(losses, sizes, mean)
        assert sum(bits[name] * size for name, size in sizes.items()) / 1000 + SCALE_BITS <= mean
