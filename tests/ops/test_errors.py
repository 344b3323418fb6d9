"""A bad use raises an error that names the node, before any kernel runs."""

import copy

import numpy as np
import pytest

import oploom
from oploom import Dim, GraphBuilder, OploomError, Quantized, Tensor, TensorError, ops
from oploom.devices import find_device
from oploom.graph.flatten import leaves
from oploom.testing import OPERATORS, assert_close
from oploom.testing.cases import CASES, Draw

every_device = pytest.mark.parametrize("device", ["cpu", "reference"])


def f(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def i(*rows):
    return np.array(rows, np.int64)


def room(*shape, to):
    return Tensor.copy(f(*shape)).reserve(to)


Q, K, TABLE = f(4, 2, 8), f(4, 3, 8), f(5, 4)
CODES = np.ones((3, 4), np.int8)

BAD_USES = [
    (ops.AddTo(), [f(2, 3), f(3)], "one shape"),
    (ops.AddTo(), [f(3), f(3, dtype=np.float64)], "b in float32"),
    (ops.AlibiMask(), [f(1, 2, 3, 3), f(3)], "a slope for each head"),
    (ops.AlibiMask(), [f(2, 3, 3), f(3)], "4 axes"),
    (ops.ApplyLognAttn(), [f(1, 2, 1, 4), f(5), i([0, 5])], "holds 5"),
    (ops.ApplyLognAttn(), [f(1, 2, 1, 4), f(5), i([0, -1])], "holds -1"),
    (ops.ApplyLognAttn(), [f(1, 2, 1, 4), f(0), i([0, 0])], "holds 0"),
    (ops.ApplyLognAttn(), [f(1, 2, 1, 4), f(5), i([0], [1])], "an id for each token"),
    (ops.Attention(), [Q, f(2, 3, 8), f(2, 3, 8)], "group=1"),
    (ops.Attention(group=0), [Q, K, K], "group=0"),
    (ops.Attention(), [Q, f(4, 3, 7), K], "one size"),
    (ops.Attention(), [Q, K, f(4, 2, 8)], "a value for each key"),
    (ops.Attention(), [Q, K, K, f(3, 2)], "a mask of"),
    (ops.Attention(), [Q, K, K, f(3, 2, 3)], "divides 4 heads"),
    (ops.Attention(), [Q, K, K, f(0, 2, 3)], "divides 4 heads"),
    (ops.Attention(), [Q, K, K, f(1, 1, 2, 3)], "a mask of"),
    (ops.Attention(), [Q, None, K], "not lists or None"),
    (ops.AttentionBatch(), [[Q, Q], [K, K], [K, K], [None, f(2, 4)]], "Entry 1.*a mask"),
    (ops.AttentionBatch(), [[Q, Q], [K, K], [K, K], [None]], "equal length"),
    (ops.AttentionBatch(), [[Q, Q], [K, K], [K, None]], "Entry 1"),
    (ops.AttentionMask(), [f(2, 2, 3, 3), f(1, 3, 3)], "a mask of"),
    (ops.AttentionMask(), [f(1, 1, 1, 1), np.array([[[b"a"]]])], "numbers or booleans"),
    (ops.CatBatch(), [[]], "not empty"),
    (ops.CatBatch(), [[f(2, 1), f(2, 2)]], "a length of one"),
    (ops.CatBatch(), [[f(2, 1), f(3, 1)]], "differ only"),
    (ops.CatBatch(), [[f(2, 1), None]], "every entry"),
    (ops.CatBatch(), [f(2, 1)], "lists"),
    (ops.CatDirect(), [room(2, 3, to=4), f(2, 2)], "capacity of 5"),
    (ops.CatDirect(0), [room(2, 3, to=9), f(1, 3)], "capacity of 3"),
    (ops.CatDirect(), [f(2, 3), f(2, 1)], "reserve"),
    (ops.CatDirect(), [room(2, 3, to=9), f(3, 1)], "differ only"),
    (ops.CatDirect(), [room(2, 3, to=9), f(2, 1, dtype=np.float16)], "differ only"),
    (ops.CatDirectBatch(), [[room(2, to=9), room(2, to=3)], [f(2), f(2)]], "Entry 1.*capacity"),
    (ops.Concat(), [f(2, 3), f(3)], "differ only"),
    (ops.CopyKVCache(3, 0, 2, 0), [K, Q], "bounds"),
    (ops.CopyKVCache(0, 3, 2, 0), [K, Q], "bounds"),
    (ops.CopyKVCache(0, 0, 2, 2), [K, Q], "bounds"),
    (ops.CopyKVCache(-1, 0, 1, 0), [K, Q], "bounds"),
    (ops.CopyKVCache(0, 0, 1, 0), [K, f(4, 2, 7)], "head size"),
    (ops.Embedding(), [TABLE, i(0, 5)], "holds 5"),
    (ops.Embedding(), [TABLE, i(1 << 32)], "holds 4294967296"),
    (ops.GatherRows(), [TABLE, np.array([0] * 40 + [-1], np.int32)], "holds -1"),
    (ops.GatherRows(), [TABLE, f(2)], "int32 or int64"),
    (ops.GeluNew(), [i(1, 2)], "x in float32"),
    (ops.LayerNorm(0), [f(2, 3), f(3), f(3)], "gamma and beta"),
    (ops.LayerNorm(2), [f(2, 3), f(3), f(3)], "an axis"),
    (ops.LayerNorm(eps=np.nan), [f(2, 3), f(3), f(3)], "eps"),
    (ops.Linear(), [f(2, 3), f(3, 4)], "a weight of shape"),
    (ops.Linear(), [f(2, 4), f(3, 4), f(4)], "a bias"),
    (ops.Linear(), [f(2, 4), CODES], "Quantized"),
    (ops.Linear(), [f(2, 4), f()], "a weight of shape"),
    (ops.Linear(), [f(), f(3, 4)], "a last axis"),
    (ops.Linear(), [f(2, 0), f(3, 0)], "1 or more"),
    (ops.LlamaRotatePosition2D(), [f(1, 2, 1, 8), i([0, 5]), TABLE, TABLE], "holds 5"),
    (ops.LlamaRotatePosition2D(), [f(1, 2, 1, 8), f(1, 2), TABLE, TABLE], "int32 or int64"),
    (ops.LlamaRotatePosition2D(), [f(1, 2, 1, 10), i([0, 1]), TABLE, TABLE], "at least 5 wide"),
    (ops.LlamaRotatePosition2D(), [f(1, 2, 1, 8), i([0, 1]), TABLE, f(2, 4)], "one shape"),
    (ops.LlamaRotatePosition2D(3), [f(1, 2, 1, 8), i([0, 1]), TABLE, TABLE], "even rotary_dim"),
    (ops.MatMul(), [f(2, 3), f(2, 3)], "equal depth"),
    (ops.MatMul(), [f(3), f(3, 2)], "matrices"),
    (ops.MatMul(group=2), [f(3, 2, 3), f(2, 3, 2)], "group=2"),
    (ops.MatMulBatch(), [[f(2, 2), f(2, 3)], [f(2, 2), f(2, 3)]], "Entry 1.*depth"),
    (ops.MatMulTransB(), [f(2, 3), f(3, 2)], "equal depth"),
    (ops.MatMulTransBBatch(), [[f(2, 2), f(2, 2)], [f(2, 2)]], "equal length"),
    (ops.Mul(), [[f(2), f(2)]], "not lists"),
    (ops.MulBatch(), [[f(2), i(1)]], "Entry 1.*x in float32"),
    (ops.MulBatch(), [[f(2), None]], "Entry 1"),
    (ops.MulTo(), [f(2, 3), f(3, 2)], "one shape"),
    (ops.NearlyRotatePosition2D(), [f(1, 1, 1, 8), i([0], [0]), TABLE, TABLE], "got 64"),
    (ops.NearlyRotatePosition2D(8), [f(1, 1, 1, 8), i([5], [0]), TABLE, TABLE], "holds 5"),
    (ops.PermuteSelf([0, 0]), [f(2, 3)], "each axis"),
    (ops.PermuteSelf([1]), [f(2, 3)], "each axis"),
    (ops.PermuteSelf([2, 0]), [f(2, 3)], "an axis"),
    (ops.RMSNorm(), [f(2, 3), f(2)], "a weight of shape"),
    (ops.RMSNorm(-1), [f(2, 3), f(3)], "eps"),
    (ops.Rope(), [Q, f(4, 2, 5)], "at most 4"),
    (ops.RotaryAngles(), [i(0), f(2, 2)], "1-D frequencies"),
    (ops.RotatePosition2D(), [f(1, 1, 1, 8), i([0], [5]), TABLE, TABLE], "holds 5"),
    (ops.RotatePosition2D(), [f(1, 1, 1, 8), i([0]), TABLE, TABLE], "ids of"),
    (ops.RotatePosition2D(), [f(1, 1, 1, 6), i([0], [0]), TABLE, TABLE], "4 divides"),
    (ops.Silu(), [f(3, dtype=np.float64)], "x in float32"),
    (ops.SoftMax(), [f()], "an axis"),
    (ops.SoftmaxBatch(1), [[f(2, 3), f(3)]], "Entry 1.*an axis"),
    (ops.Split(0, 1, -3), [f(2, 3)], "an axis"),
    (ops.SplitBatch(), [[f(2)]], "one tensor"),
    (ops.Swiglu(), [f(2, 3)], "even length"),
    (ops.TopK(0), [f(2, 3)], "k from 1"),
    (ops.TopK(4), [f(2, 3)], "k from 1"),
]


def assert_refused(op, inputs, cause, device):
    """As the last node of a graph, whose first would change `witness`."""
    names = [f"in{n}" for n in range(len(inputs))]
    outputs = names[:1] if op.in_place else [f"out{n}" for n in range(op.output_count)]
    g = GraphBuilder("g", ["witness", *names], ["witness", *outputs])
    g.add(ops.AddTo(), ["witness", "witness"], ["witness"])
    g.add(op, names, outputs)
    inputs = [f(3), *inputs]
    before = copy.deepcopy(inputs)
    with pytest.raises(TensorError, match=f"At node '{','.join(outputs)}'.*{cause}"):
        oploom.run(g.build(), *inputs, device=device)
    for now, then in zip(leaves(inputs), leaves(before), strict=True):
        assert (now.shape, np.asarray(now).tobytes()) == (then.shape, np.asarray(then).tobytes())


@every_device
@pytest.mark.parametrize(("op", "inputs", "cause"), BAD_USES, ids=[op.name for op, *_ in BAD_USES])
def test_a_bad_use_changes_nothing(op, inputs, cause, device):
    assert_refused(op, inputs, cause, device)


@every_device
@pytest.mark.parametrize("op", [ops.CacheWrite(), ops.PagedAttention()], ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("addresses", "cause"),
    [
        ([i(0, 64), i(0, 0), i([1])], "holds 64"),
        ([i(0, 1), i(0, 1), i([1])], "holds 1"),
        ([i(0, 1), i(0, 0), i([2])], "holds 2"),
        ([i(0), i(0, 0), i([1])], "for each row"),
    ],
)
def test_a_bad_address_leaves_the_cache_alone(op, addresses, cause, device):
    cache = find_device(device).allocate(find_device(device).cache_type(2, 2, 16))
    assert_refused(op, [cache, *[f(2, 2, 16)] * (1 + op.in_place), *addresses], cause, device)


@every_device
@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (Quantized(CODES, f(3, 2), 4, 4), "scales of"),
        (Quantized(CODES, f(3, 1), 8, 8), "codes for 8"),
        (Quantized(CODES.astype(np.int16), f(3, 1), 4, 4), "codes for 4"),
        (Quantized(CODES, f(3, 1), 4, 0), "positive"),
    ],
)
def test_an_inconsistent_quantized_weight_is_refused(weight, cause, device):
    with pytest.raises(TensorError, match=cause):
        oploom.run(ops.Linear(), f(2, 4), weight, device=device)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.Mul("2"),
        lambda: ops.Mul(None),
        lambda: ops.Mul(10**400),
        lambda: ops.TopK(1.5),
        lambda: ops.SoftmaxBatch(None),
        lambda: ops.PermuteSelf(1),
        lambda: ops.PermuteSelf([0.5]),
        lambda: ops.LlamaRotatePosition2D("all"),
    ],
)
def test_a_parameter_of_the_wrong_kind_is_refused_at_once(make):
    with pytest.raises(TensorError, match="needs"):
        make()


@pytest.mark.parametrize("name", OPERATORS)
def test_a_wrong_number_of_inputs_is_refused(name):
    op, inputs = CASES[name](Draw.seeded(0))
    for wrong in [[]] if name == "Concat" else [[], [*inputs, *inputs[:1] * 3]]:
        with pytest.raises(OploomError, match=name):
            oploom.run(op, *wrong, device="reference")


def spoiled(array):
    array = np.asarray(array)
    yield from (array[None], array[:0], array[..., :0], array[..., 1:], array[1:], array.ravel())
    yield from (f(), array.astype(np.float64), np.zeros(array.shape, np.int32), None, [array])


@pytest.mark.parametrize("name", OPERATORS)
def test_inference_either_refuses_an_odd_input_or_knows_the_result(name):
    op, inputs = CASES[name](Draw.seeded(3))
    plan, refusals = oploom.compile(op, "reference"), 0
    for at, given in enumerate(inputs):
        last = given[-1] if isinstance(given, list) else given
        for odd in spoiled(last) if hasattr(last, "shape") else []:
            tried = [*inputs[:at], odd if last is given else [*given[:-1], odd], *inputs[at + 1 :]]
            try:
                promised = plan.infer_shape(*tried)
                got = plan(*copy.deepcopy(tried))
            except OploomError:
                refusals += 1
                continue
            assert [each.type for each in leaves(got)] == list(leaves(promised))
    assert refusals


@every_device
@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: np.broadcast_to(a, a.shape)])
def test_a_strided_or_read_only_array_is_not_changed_in_place(view, device):
    a = f(3, 3)
    with pytest.raises(TensorError, match="'a' is changed in place, so it must be writable"):
        oploom.run(ops.AddTo(), view(a), f(3, 3), device=device)
    assert_close(a, f(3, 3))


@every_device
def test_one_tensor_cannot_be_two_entries_that_are_changed(device):
    cache = room(2, to=9)
    with pytest.raises(TensorError, match="share memory"):
        oploom.run(ops.CatDirectBatch(), [cache, cache], [f(1), f(1)], device=device)
    assert cache.shape == (2,)


@pytest.mark.parametrize(
    ("op", "inputs", "varying"),
    [
        (ops.Attention(), [Q, K, K], "q"),
        (ops.SoftMax(0), [f(2, 3)], "x"),
        (ops.Split(0, 1, 0), [f(2, 3)], "x"),
        (ops.RMSNorm(), [f(3), f(3)], "x"),
        (ops.Linear(), [f(2, 4), f(3, 4)], "weight"),
        (ops.MatMul(), [f(2, 2), f(2, 2)], "a"),
        (ops.PermuteSelf([1, 0]), [f(2, 3)], "x"),
        (ops.Add(), [f(2, 3), f(2, 3)], "a"),
    ],
)
def test_a_dim_is_refused_where_the_length_must_be_known(op, inputs, varying):
    with pytest.raises(TensorError, match=rf"{op.name} needs .*\[n"):
        oploom.compile(op, "cpu", dims={varying: Dim("n", 9)})(*inputs)
