"""Forms of calls that people write without a second thought."""

import gc

import numpy as np
import psutil
import pytest

import oploom
from oploom import GraphBuilder, Tensor, ops
from oploom.errors import GraphError, TensorError


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("queries", [2, 9])
def test_what_a_mask_hides_may_be_anything(device, queries):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, n, 21), np.float32) for n in (queries, 300, 300))
    mask = random.random((queries, 300)) < 0.3
    mask[:, [3, 270]], mask[0], mask[1, 3] = True, True, False
    expected = np.array(oploom.run(ops.Attention(), q, k, v, mask, device=device))
    expected[:, 1] = np.nan  # It alone sees key 3.
    k[:, 270], v[:, 270], v[:, 3] = np.nan, np.inf, np.nan
    got = oploom.run(ops.Attention(), q, k, v, mask, device=device)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    assert not np.asarray(got)[:, 0].any()


def test_keywords_lists_of_floats_and_pairs_for_types():
    g = GraphBuilder("g", ["x"], ["y"], infer_shape=lambda x: [((1, *x.shape), "float32")])
    g.reshape(src="x", fn=lambda shape: (1, *shape), view="row")
    g.add(op=ops.Mul(v=2), inputs=["row"], outputs=["y"])
    np.testing.assert_array_equal(oploom.run(g.build(), [1.0, 2.0]), [[2, 4]])


def test_a_failing_shape_function_is_explained():
    g = GraphBuilder("g", ["x"], ["y"], infer_shape=lambda inputs: inputs[0])
    g.add(ops.Silu(), ["x"], ["y"])
    with pytest.raises(GraphError, match="a TensorType for each input"):
        oploom.run(g.build(), [1.0])


def test_integers_are_not_relabelled_as_floats():
    with pytest.raises(TensorError, match="garble int64 as float32"):
        Tensor.copy(np.arange(4, dtype=np.int64), (4,), "float32")


def test_appending_to_a_bare_tensor_says_to_reserve():
    with pytest.raises(TensorError, match="reserve"):
        oploom.run(ops.CatDirect(axis=1), Tensor(), np.ones((2, 1, 4), np.float32))


def test_run_keeps_no_large_workspace():
    def resident_after(sizes):
        for rows in sizes:
            oploom.run(ops.PermuteSelf((1, 0)), np.ones((rows, 4096), np.float32))
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after([2048])
    assert resident_after(range(2049, 2057)) - before < 100e6
