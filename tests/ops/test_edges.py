"""Inputs that are valid but unusual, on the CPU and on the reference device."""

import copy

import numpy as np
import pytest
import torch
from support.torch_operators import IN_TORCH, to_torch

import oploom
from oploom import Dim, Tensor, TensorList, ops
from oploom.graph.flatten import leaves
from oploom.tensor import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from oploom.testing import OPERATORS, assert_close
from oploom.testing.cases import CASES, Draw

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
every_device = pytest.mark.parametrize("device", ["cpu", "reference"])
INF, NAN = np.inf, np.nan


def f(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(FLOAT32)


def ids(*shape):
    return np.zeros(shape, np.int64)


def uses(*table):
    return pytest.mark.parametrize("use", table, ids=[use[0].name for use in table])


def mapped(change, nested):
    if isinstance(nested, list):
        return [mapped(change, each) for each in nested]
    return change(nested) if isinstance(nested, np.ndarray) else nested


def assert_like_pytorch(op, inputs, device):
    truths = [each.numpy() for each in leaves(IN_TORCH[op.name](op, *to_torch(inputs)))]
    dtype = FLOAT32 if op.name in ("Embedding", "RotaryAngles") else next(leaves(inputs)).dtype
    expected = [x.astype(dtype) if x.dtype == np.float64 else x for x in truths]
    assert_close(oploom.run(op, *inputs, device=device), expected, str(op))


@every_device
@uses(
    (ops.AddTo(), [f(0, 3), f(0, 3)], (0, 3)),
    (ops.AlibiMask(), [f(1, 2, 0, 3), f(2)], (1, 2, 0, 3)),
    (ops.AlibiMask(), [f(1, 0, 3, 3), f(0)], (1, 0, 3, 3)),
    (ops.ApplyLognAttn(), [f(1, 0, 2, 4), f(5), ids(1, 0)], (1, 0, 2, 4)),
    (ops.Attention(), [f(2, 0, 64), f(2, 3, 64), f(2, 3, 64)], (2, 0, 64)),
    (ops.Attention(), [f(2, 3, 64), f(2, 0, 64), f(2, 0, 64)], (2, 3, 64)),
    (ops.Attention(), [f(2, 3, 64), f(2, 0, 64), f(2, 0, 64), f(3, 0)], (2, 3, 64)),
    (ops.Attention(), [f(0, 3, 64), f(0, 2, 64), f(0, 2, 64), f(3, 2)], (0, 3, 64)),
    (ops.Attention(), [f(2, 3, 0), f(2, 2, 0), f(2, 2, 0)], (2, 3, 0)),
    (ops.AttentionMask(), [f(1, 2, 3, 0), f(1, 3, 0)], (1, 2, 3, 0)),
    (ops.CatDirect(), [f(2, 0), f(2, 0)], (2, 0)),
    (ops.Concat(), [f(0, 2), f(0, 3)], (0, 5)),
    (ops.CopyKVCache(0, 0, 0, 0), [f(0, 3, 4), f(1, 2, 4)], (0, 3, 4)),
    (ops.Embedding(), [f(5, 4), ids(0)], (0, 4)),
    (ops.GatherRows(), [f(5, 0), ids(2)], (2, 0)),
    (ops.LayerNorm(0), [f(3, 0), f(3), f(3)], (3, 0)),
    (ops.Linear(), [f(0, 4), f(3, 4), f(3)], (0, 3)),
    (ops.LlamaRotatePosition2D(), [f(1, 0, 2, 8), ids(1, 0), f(5, 4), f(5, 4)], (1, 0, 2, 8)),
    (ops.MatMul(), [f(2, 0), f(0, 3)], (2, 3)),
    (ops.MatMul(), [f(0, 2, 4), f(0, 4, 3)], (0, 2, 3)),
    (ops.MatMulTransB(), [f(2, 0), f(3, 0)], (2, 3)),
    (ops.MatMulTransB(), [f(2, 4), f(0, 4)], (2, 0)),
    (ops.NearlyRotatePosition2D(8), [f(2, 0, 2, 8), ids(0, 2), f(5, 4), f(5, 4)], (2, 0, 2, 8)),
    (ops.PermuteSelf([1, 0]), [f(0, 3)], (3, 0)),
    (ops.RMSNorm(), [f(0, 4), f(4)], (0, 4)),
    (ops.Rope(), [f(2, 0, 8), f(2, 2, 4)], (2, 0, 8)),
    (ops.RotaryAngles(), [ids(0), f(4)], (0, 2, 4)),
    (ops.SoftMax(), [f(3, 0)], (3, 0)),
    (ops.SoftMax(0), [f(3, 0)], (3, 0)),
    (ops.Split(2, 1), [f(2, 3)], (2, 0)),
    (ops.Split(7, 10**30), [f(2, 3)], (2, 0)),
    (ops.Split(0, -1), [f(2, 3)], (2, 0)),
    (ops.Swiglu(), [f(0, 4)], (0, 2)),
    (ops.TopK(2), [f(0, 4)], (0, 2)),
)
def test_an_empty_input_gives_no_elements_or_zeros(use, device):
    op, inputs, shape = use
    got = next(leaves(oploom.run(op, *inputs, device=device)))
    np.testing.assert_array_equal(got, np.zeros(shape, FLOAT32), strict=True)


@every_device
@uses(
    (ops.AttentionBatch(), [[], [], [], []]),
    (ops.CatDirectBatch(), [[], []]),
    (ops.MatMulBatch(), [TensorList(), TensorList()]),
    (ops.MulBatch(), [[]]),
    (ops.SplitBatch(), [f(2, 0)]),
)
def test_an_empty_batch_gives_an_empty_list(use, device):
    got = oploom.run(use[0], *use[1], device=device)
    assert (type(got), len(got)) == (TensorList, 0)


ODD = np.array([[1, -INF, 2], [INF, 1, 0], [-INF] * 3, [0, NAN, 1], [-200, 200, -0.0]], FLOAT32)


@every_device
@uses(
    (ops.AddTo(2), [f(), f()]),
    (ops.Copy(), [f()]),
    (ops.GeluNew(), [f()]),
    (ops.Mul(3), [f()]),
    (ops.MulBatch(3), [[f(), f(2)]]),
    (ops.PermuteSelf([]), [f()]),
    (ops.Silu(), [f()]),
    (ops.GatherRows(), [f(5), ids(3) + 4]),
    (ops.AlibiMask(), [f(1, 2, 5, 2), f(2)]),
    (ops.RotatePosition2D(), [f(2, 1, 2, 4), ids(2, 2) + 1, f(5, 1), f(6, 1)[1:]]),
    (ops.LlamaRotatePosition2D(2), [f(2, 1, 2, 5), ids(2, 1) + 1, f(5, 1), f(6, 1)[1:]]),
    (ops.NearlyRotatePosition2D(8), [f(1, 1, 2, 8), np.array([[1], [-7]]), f(5, 4), f(5, 4)]),
)
def test_the_smallest_shapes(use, device):
    assert_like_pytorch(*copy.deepcopy(use), device)


@every_device
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@uses(
    (ops.AttentionMask(-INF), [ODD[None, None], np.isnan(ODD)[None]]),
    (ops.GeluNew(), [ODD]),
    (ops.LayerNorm(), [ODD, f(3), f(3)]),
    (ops.MatMul(), [ODD, f(3, 2)]),
    (ops.MatMulTransB(), [ODD, f(2, 3)]),
    (ops.Mul(0), [ODD]),
    (ops.RMSNorm(), [ODD, f(3)]),
    (ops.Silu(), [ODD]),
    (ops.SoftMax(), [ODD]),
    (ops.SoftMax(0), [ODD]),
    (ops.TopK(3), [ODD]),
)
def test_nan_and_infinity_spread_as_in_pytorch(use, dtype, device):
    assert_like_pytorch(use[0], [x.astype(dtype) for x in use[1]], device)


@every_device
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("key", "value"), [(1e30, 1e30), (NAN, 1), (INF, -3e38)])
def test_a_hidden_key_has_no_weight_whatever_its_score(key, value, queries, device):
    q, k, v, mask = f(2, queries, 64), f(2, 9, 64), f(2, 9, 64) + 1, np.zeros((queries, 9), bool)
    mask[:, 4] = mask[1:2] = True
    expected = oploom.run(ops.Attention(scale=0.1), q, k, v, mask, device="reference")
    k[:, 4], v[:, 4] = key, value
    assert_close(oploom.run(ops.Attention(scale=0.1), q, k, v, mask, device=device), expected)


@every_device
def test_a_key_that_is_seen_counts_however_low_its_score(device):
    q, k, v = np.ones((1, 1, 64), FLOAT32), np.full((1, 2, 64), -1e6, FLOAT32), f(1, 2, 64)
    got = oploom.run(ops.Attention(), q, k, v, np.array([[True, False]]), device=device)
    assert_close(got, v[:, 1:])


@every_device
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float64", "longdouble"])
def test_a_mask_may_have_any_numeric_dtype(dtype, device):
    x, hidden = f(1, 2, 3, 20), f(1, 3, 20) > 0
    expected = np.where(hidden, FLOAT32.type(-10000), x)
    assert_close(oploom.run(ops.AttentionMask(), x, hidden.astype(dtype), device=device), expected)


@every_device
@pytest.mark.parametrize("dtype", ["bool", "S1", "int16", "int64", "float64", "longdouble"])
def test_elements_of_any_dtype_can_be_moved(dtype, device):
    x = (np.arange(9 * 20) % 7).astype(dtype).reshape(9, 20)
    moved = oploom.run(ops.PermuteSelf([1, 0]), x.copy(), device=device)
    np.testing.assert_array_equal(np.asarray(moved), x.T, strict=True)
    part = oploom.run(ops.Split(1, 19), x, device=device)
    np.testing.assert_array_equal(np.asarray(part), x[:, 1:19], strict=True)


def strided(array):
    return np.repeat(array, 2, -1)[..., ::2]


def read_only_and_misaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@every_device
@pytest.mark.parametrize("disguise", [strided, read_only_and_misaligned, torch.from_numpy])
@pytest.mark.parametrize("name", OPERATORS)
def test_what_is_only_read_may_be_any_array(name, disguise, device):
    op, inputs = CASES[name](Draw.seeded(0))
    expected = oploom.run(op, *copy.deepcopy(inputs), device="reference")
    disguised = inputs[: op.in_place] + mapped(disguise, inputs[op.in_place :])
    assert_close(oploom.run(op, *disguised, device=device), expected)


@every_device
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("name", OPERATORS)
def test_reserved_room_is_neither_read_nor_written(name, axis, device):
    op, inputs = CASES[name](Draw.seeded(0))
    expected, blocks = oploom.run(op, *copy.deepcopy(inputs), device="reference"), []

    def with_room(array):
        tensor = Tensor.copy(array).reserve(array.shape[axis] + 3, axis)
        block = tensor.carve(0, tensor.type).numpy()
        blocks.append(np.moveaxis(block, axis, 0)[-3:])
        blocks[-1][...] = 77
        return tensor

    assert_close(oploom.run(op, *mapped(with_room, inputs), device=device), expected)
    if name != "PermuteSelf":  # Its result is contiguous, so it may lie where the gaps were.
        assert all((room == room.dtype.type(77)).all() for room in blocks)


MOVERS = {"CatBatch", "CatDirect", "CatDirectBatch", "Concat", "CopyKVCache"}


@every_device
@pytest.mark.parametrize("name", sorted(set(OPERATORS) - MOVERS - {"Sample"}))
def test_floats_may_be_mixed_and_the_first_decides(name, device):
    op, (first, *others) = CASES[name](Draw.seeded(0))
    for at, dtype in zip(range(len(others)), [FLOAT16, BFLOAT16] * 2, strict=False):
        others[at] = mapped(
            lambda x, to=dtype: x.astype(to) if x.dtype in FLOATS else x, others[at]
        )
    assert_like_pytorch(op, [first, *others], device)


@every_device
@uses(
    (ops.AddTo(2), lambda x: [x, x]),
    (ops.AddTo(), lambda x: [x[1:], x[:-1]]),
    (ops.MulTo(), lambda x: [x[:-1], x[1:]]),
    (ops.MulTo(), lambda x: [x, x[::-1]]),
    (ops.CopyKVCache(1, 0, 5, 0), lambda x: [x, x]),
    (ops.AlibiMask(), lambda x: [x[None], x[0, 0, :6]]),
    (ops.CatDirect(1), lambda x: [Tensor.copy(x).reserve(80, 1)] * 2),
)
def test_an_input_that_overlaps_the_changed_one_is_read_first(use, device):
    assert_like_pytorch(use[0], use[1](f(6, 40, 50)), device)


@every_device
def test_appending_fills_an_empty_tensor_without_moving_it(device):
    cache, whole = Tensor().reserve((2, 7, 4), axis=1), f(2, 7, 4)
    address = cache.data_ptr
    for start, end in [(0, 3), (3, 3), (3, 4), (4, 7)]:
        assert oploom.run(ops.CatDirect(1), cache, whole[:, start:end], device=device) is cache
        np.testing.assert_array_equal(cache, whole[:, :end], strict=True)
        assert (cache.data_ptr, cache.capacity) == (address, (2, 7, 4))


@every_device
def test_a_permuted_tensor_is_contiguous_in_its_own_memory(device):
    x = Tensor.copy(f(2, 3, 4))
    address = x.data_ptr
    assert oploom.run(ops.PermuteSelf([2, 0, 1]), x, device=device) is x
    assert (x.data_ptr, np.asarray(x).flags.c_contiguous) == (address, True)
    np.testing.assert_array_equal(x, f(2, 3, 4).transpose(2, 0, 1))


@every_device
@uses(
    *((op, lambda n: {"x": f(n, 3, 20)}, {}) for op in (ops.GeluNew(), ops.Mul(2), ops.Silu())),
    *((op, lambda n: {"x": f(n, 3, 20)}, {}) for op in (ops.SoftMax(), ops.SoftMax(1))),
    *((op, lambda n: {"x": f(n, 3, 20)}, {}) for op in (ops.Split(1, 3, 1), ops.Split(2, 19))),
    *((op, lambda n: {"x": f(n, 3, 20)}, {}) for op in (ops.Swiglu(), ops.TopK(4))),
    *(
        (op, lambda n: {"a": f(n, 20), "b": f(n, 21)[:, 1:]}, {})
        for op in (ops.Add(), ops.AddTo(2), ops.Multiply(), ops.MulTo())
    ),
    (ops.Embedding(), lambda n: {"rows": np.arange(n) % 5}, {"x": f(5, 20)}),
    (ops.GatherRows(), lambda n: {"x": f(n, 20), "rows": np.arange(n)[::-1]}, {}),
    (ops.LayerNorm(1), lambda n: {"x": f(n, 3, 20)}, {"gamma": f(3), "beta": f(4)[1:]}),
    (ops.Linear(), lambda n: {"x": f(n, 2, 20)}, {"weight": f(7, 20), "bias": f(7)}),
    (ops.RMSNorm(), lambda n: {"x": f(n, 3, 20)}, {"weight": f(20)}),
    (ops.Rope(), lambda n: {"x": f(n, 3, 20), "angles": f(n, 2, 8)}, {}),
    (ops.RotaryAngles(), lambda n: {"positions": np.arange(n)}, {"frequencies": f(5)}),
)
def test_one_plan_serves_every_length_of_a_dim(use, device):
    op, varying, constants = use
    plan = oploom.compile(op, device, constants, dims=dict.fromkeys(varying(1), Dim("n", 70)))
    for length in (5, 70, 0, 1):
        expected = oploom.compile(op, "reference", constants)(*varying(length).values())
        assert_close(plan(*varying(length).values()), expected, f"Length {length}")
    assert plan.prepare(*varying(2).values()) is plan.prepare(*varying(3).values())
