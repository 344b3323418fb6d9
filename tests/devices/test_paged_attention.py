"""The CPU's int16 cache and attention, against the float32 definition."""

import itertools

import numpy as np
import pytest
from support.targets import every_target

import oploom
from oploom import Dim, GraphBuilder, ops
from oploom.devices.cpu import CpuDevice
from oploom.errors import TensorError
from oploom.runtime.numpy_device import NumpyDevice

TOKENS = Dim("tokens", 1024)
ADDRESSES = ["positions", "sequences", "page_table"]


class Layer:
    """Two sequences of up to 768 tokens, in shuffled pages."""

    def __init__(self, device, heads, kv_heads, size, pairs=None):
        g = GraphBuilder("layer", ["q", "k", "v", *ADDRESSES, "cache", "frequencies"], ["out"])
        g.add(ops.RotaryAngles(), ["positions", "frequencies"], ["angles"])
        g.add(ops.Rope(), ["q", "angles"], ["turned_q"])
        g.add(ops.Rope(), ["k", "angles"], ["turned_k"])
        g.add(ops.CacheWrite(), ["cache", "turned_k", "v", *ADDRESSES], ["cache"])
        g.add(ops.PagedAttention(size**-0.5), ["cache", "turned_q", *ADDRESSES], ["out"])
        self.cache = np.zeros((kind := device.cache_type(24, kv_heads, size)).shape, kind.dtype)
        frequencies = np.geomspace(1, 1e-4, pairs or size // 2, dtype=np.float32)
        dims = dict.fromkeys(["q", "k", "v", "positions", "sequences"], TOKENS)
        constants = {"cache": self.cache, "frequencies": frequencies}
        self.plan = oploom.compile(g.build(), device, constants, dims=dims)
        random = np.random.default_rng(0)
        self.table = random.permutation(24).reshape(2, 12).astype(np.int32)
        shapes = [(2, 768, count, size) for count in (heads, kv_heads, kv_heads)]
        self.q, self.k, self.v = (random.standard_normal(s, np.float32) for s in shapes)

    def step(self, *chunks):
        """Each chunk is (sequence, start, stop)."""
        sequences = np.concatenate([np.full(b - a, s, np.int32) for s, a, b in chunks])
        positions = np.concatenate([np.arange(a, b, dtype=np.int32) for _, a, b in chunks])
        q, k, v = (x[sequences, positions] for x in (self.q, self.k, self.v))
        return np.asarray(self.plan(q, k, v, positions, sequences, self.table))


@every_target
@pytest.mark.parametrize("shape", [(6, 2, 64), (2, 2, 42, 9)], ids=str)
def test_matches_the_reference_with_the_same_bits_in_any_chunks(target, shape):
    chunks = (0, 0, 700), (1, 0, 70)
    whole = Layer(CpuDevice(2, target), *shape).step(*chunks)
    np.testing.assert_allclose(whole, Layer(NumpyDevice(), *shape).step(*chunks), atol=2e-3)

    layer = Layer(CpuDevice(3, target), *shape)
    layer.cache[...] = 0xFF  # What an earlier request left must not matter, even if it is NaN.
    cuts = [0, 1, 8, 41, 250, 255, 256, 257, 270, 507, 519, 520, 699, 700]
    for turn, (start, stop) in enumerate(itertools.pairwise(cuts)):
        got = layer.step((1, turn, turn + 1), (0, start, stop))
        np.testing.assert_array_equal(got[0], whole[700 + turn])
        np.testing.assert_array_equal(got[1:], whole[start:stop])


def test_more_query_heads_than_a_task_holds():
    shape, chunk = (32, 1, 16), (0, 0, 300)
    got = Layer(CpuDevice(2), *shape).step(chunk)
    np.testing.assert_allclose(got, Layer(NumpyDevice(), *shape).step(chunk), atol=2e-3)


def test_huge_and_tiny_values_keep_their_precision():
    layers = [Layer(device, 6, 2, 64) for device in (CpuDevice(2), NumpyDevice())]
    for layer in layers:
        layer.k *= 1e6
        layer.q *= 1e-6
        layer.v *= 1e7
    got, expected = (layer.step((0, 0, 300)) for layer in layers)
    np.testing.assert_allclose(got, expected, atol=2e4)


@pytest.mark.parametrize(
    ("position", "sequence", "page", "named"),
    [(768, 0, 0, "positions"), (-1, 0, 0, "positions"), (0, 2, 0, "sequences"), (0, 0, 24, "page")],
)
def test_addresses_are_checked_before_anything_is_written(position, sequence, page, named):
    layer = Layer(CpuDevice(2), 6, 2, 64)
    layer.table[0, 0] = page
    rows = [x[0, :1] for x in (layer.q, layer.k, layer.v)]
    with pytest.raises(TensorError, match=named):
        layer.plan(*rows, np.int32([position]), np.int32([sequence]), layer.table)
    assert not layer.cache.any()
