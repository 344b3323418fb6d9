"""The NumPy definitions, which every device is held to, against PyTorch and transformers."""

import math

import numpy as np
import pytest
import torch
from support.torch_operators import IN_TORCH, dequantize, to_torch
from transformers import LlamaConfig
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import oploom
from oploom import Quantized, TensorError, ops
from oploom.devices import find_device
from oploom.graph.flatten import leaves
from oploom.testing import OPERATORS, assert_close
from oploom.testing.cases import CASES, Draw


# PyTorch has no Sample; the engine's tests hold it to transformers.
@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "Sample"])
def test_the_definition_agrees_with_pytorch(name):
    for seed in range(18):
        draw = Draw.seeded(seed)
        op, inputs = CASES[name](draw)
        truths = leaves(IN_TORCH[name](op, *to_torch(inputs)))
        dtype = np.float32 if name in ("Embedding", "RotaryAngles") else draw.dtype
        expected = [t.numpy().astype(dtype if t.is_floating_point() else np.int64) for t in truths]
        assert_close(oploom.run(op, *inputs, device="reference"), expected, f"{op}, seed {seed}")
        if op.in_place and name != "PermuteSelf":  # An array cannot be given a new shape.
            assert_close(inputs[0], expected, f"The first input of {op}, seed {seed}")


# The CPU keeps its cache in 16-bit integers.
@pytest.mark.parametrize(("device", "tolerance"), [("reference", 2e-5), ("cpu", 2e-3)])
def test_paged_attention_is_causal_attention_within_each_sequence(device, tolerance):
    draw, lengths = Draw.seeded(0), [150, 1, 64]
    page_table = np.array([[4, 0, 2], [5, 0, 0], [1, 0, 0]], np.int32)
    sequences = np.repeat(np.arange(3), lengths)
    positions = np.concatenate([np.arange(length) for length in lengths])
    q, k, v = (draw.floats(sum(lengths), heads, 32) for heads in (6, 2, 2))
    cache = find_device(device).allocate(find_device(device).cache_type(6, 2, 32))

    got = np.empty_like(q)
    for rows in (np.flatnonzero(positions < 63), np.flatnonzero(positions >= 63)):
        addresses = positions[rows], sequences[rows], page_table
        oploom.run(ops.CacheWrite(), cache, k[rows], v[rows], *addresses, device=device)
        got[rows] = oploom.run(ops.PagedAttention(0.2), cache, q[rows], *addresses, device=device)

    for sequence in range(3):
        rows = sequences == sequence
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(to_torch(x[rows]).transpose(0, 1) for x in (q, k, v)),
            is_causal=True,
            scale=0.2,
            enable_gqa=True,
        )
        np.testing.assert_allclose(got[rows], expected.transpose(0, 1), atol=tolerance)


@pytest.mark.parametrize("heads", [1, 2, 3, 8, 12, np.int64(40), 112])
def test_alibi_slopes_are_blooms(heads):
    expected = build_alibi_tensor(torch.ones(1, 2), int(heads), torch.float32)[:, 0, 1]
    np.testing.assert_allclose(ops.alibi_slopes(heads), expected, rtol=1e-5)


@pytest.mark.parametrize("base", [(), (500000,)])
def test_rotary_tables_are_llamas(base):
    theta = {"rope_type": "default", "rope_theta": base[0] if base else 10000}
    rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=24, rope_parameters=theta))
    cos, sin = rotary(torch.zeros(1), torch.arange(100)[None])
    expected = sin[0, :, :12], cos[0, :, :12]
    np.testing.assert_allclose(ops.rotary_tables(100, 24, *base), expected, atol=1e-5)


def test_the_logn_table_is_one_up_to_the_training_length():
    expected = [math.log(count, 16) if count > 16 else 1 for count in range(1, 301)]
    np.testing.assert_allclose(ops.logn_table(300, 16), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("table", "arguments", "cause"),
    [
        (ops.alibi_slopes, [0], "heads"),
        (ops.alibi_slopes, [2.5], "heads"),
        (ops.logn_table, [8, 1], "training_length"),
        (ops.logn_table, [-1, 8], "positions"),
        (ops.rotary_tables, [8, 7], "even rotary_dim"),
        (ops.rotary_tables, [8, 0], "rotary_dim"),
        (ops.rotary_tables, [8, 8, -2], "positive base"),
    ],
)
def test_a_table_refuses_bad_sizes(table, arguments, cause):
    with pytest.raises(TensorError, match=cause):
        table(*arguments)


@pytest.mark.parametrize(("kind", "largest"), [("int8", 127), ("int4", 7)])
@pytest.mark.parametrize("group", [None, 5, 32, 200])
def test_quantizing_rounds_each_group_to_its_nearest_step(kind, largest, group):
    weight = Draw.seeded(0).floats(6, 75)
    weight[2] = 0
    quantized = Quantized.from_floats(weight, kind, group)
    assert quantized.codes.shape == (6, 75 if kind == "int8" else 38)

    restored = dequantize(quantized)
    groups = (x.split(group or 75, 1) for x in (restored, to_torch(weight)))
    for got, truth in zip(*groups, strict=True):
        half_step = truth.abs().amax(1, keepdim=True) / largest / 2
        assert ((got - truth).abs() <= half_step * 1.0001).all()
    for device in ("reference", "cpu"):
        assert_close(oploom.run(ops.Copy(), quantized, device=device), restored.float().numpy())


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantizing_keeps_the_signs_of_tiny_weights(kind):
    weight = np.array([[180, -180], [10, -10]], np.float32) * np.float32(2**-149)
    assert (dequantize(Quantized.from_floats(weight, kind)).numpy() * np.sign(weight) >= 0).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([np.ones((2, 4)), "int2"], "int8 or int4"),
        ([np.ones(4)], "only a matrix"),
        ([np.ones((0, 4))], "only a matrix"),
        ([np.ones((2, 4)), "int8", 0], "positive number"),
        ([np.array([[1, np.nan]])], "finite"),
        ([np.array([[1, np.inf]])], "finite"),
        (["weights"], "finite numbers"),
    ],
)
def test_quantizing_refuses(arguments, cause):
    with pytest.raises(TensorError, match=cause):
        Quantized.from_floats(*arguments)
