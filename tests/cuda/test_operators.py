"""The CUDA device's plain and batch operators, against their NumPy definitions."""

import copy
import functools
import os

import numpy as np
import pytest
from engine.test_sampling import inputs as choice_inputs
from engine.test_sampling import random_logits
from ops import test_edges
from ops.test_edges import INF, NAN, f, mapped, uses

import oploom
from oploom import Dim, Tensor, ops
from oploom.devices.cpu.lowering import LOWERINGS
from oploom.engine.options import Options
from oploom.engine.sampling import Sampler
from oploom.ops.sampling import FAILED, Choice
from oploom.runtime import Executor, Plan
from oploom.tensor import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INT32, UINT8, TensorType
from oploom.testing import OPERATORS, assert_close, check_operator
from oploom.testing.cases import CASES, Draw

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|All-NaN):RuntimeWarning")
ON_GPU = bool(os.environ.get("OPLOOM_TEST_GPU"))
NAMES = [name for name in OPERATORS if name != "Linear"]


@pytest.fixture
def device(cuda):
    return cuda


def on_cuda(test):
    """A test of the CPU and the reference, with the `device` fixture in their place."""
    twin = functools.wraps(test)(lambda **arguments: test(**arguments))
    twin.pytestmark = [mark for mark in test.pytestmark if mark != test_edges.every_device.mark]
    return twin


_EDGES = {name: test for name, test in vars(test_edges).items() if name.startswith("test_")}
del _EDGES["test_what_is_only_read_may_be_any_array"]  # No kernel here sees the caller's array.
globals().update({name: on_cuda(test) for name, test in _EDGES.items()})


def assert_like_reference(cuda, op, *inputs):
    """With no other device to fall back to."""
    expected = oploom.run(op, *copy.deepcopy(inputs), device="reference")
    assert_close(Plan(op, Executor([cuda]))(*copy.deepcopy(inputs)), expected, str(op))


def test_it_has_every_operator_of_the_cpu(cuda):
    assert set(LOWERINGS) - set(cuda.operators) <= {"CheckIndices"}


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 18), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("name", NAMES)
def test_an_operator_conforms(cuda, name, seeds):
    assert check_operator(cuda, name, seeds) == len(seeds)


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("Batch")])
def test_a_batch_operator_is_one_launch(cuda, name, monkeypatch):
    def entry_count(op, inputs):
        first = inputs[0]
        return len(first) if isinstance(first, list) else first.shape[op.axis]

    cases = (CASES[name](Draw.seeded(seed)) for seed in range(1, 50))
    op, inputs = next(case for case in cases if entry_count(*case) > 2)
    launches, launch = [], cuda.gpu.launch
    monkeypatch.setattr(cuda.gpu, "launch", lambda *a, **k: launches.append(launch(*a, **k)))
    twins = copy.deepcopy(inputs)
    got = Plan(op, Executor([cuda]))(*inputs)
    assert len(launches) == 1
    assert_close(got, oploom.run(op, *twins, device="reference"))


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@uses(
    (ops.Add(), [f(3, 2048), f(4, 2048)[1:]]),
    (ops.Attention(2, 0.1), [f(4, 40, 128), f(2, 96, 128), f(3, 96, 128)[1:], f(40, 96) > 0]),
    (ops.Attention(4, 0.1), [f(4, 1, 256), f(1, 70, 256), f(1, 70, 200)]),
    (ops.CatBatch(1), [[f(5 + i, 1, 64)[i:] for i in range(7)]]),
    (ops.Embedding(), [f(5, 4096), np.array([4, 0, 4])]),
    (ops.LayerNorm(0), [f(70, 72), f(70), f(71)[1:]]),
    (ops.LogSoftMax(), [f(2, 20000)]),
    (ops.MatMul(), [f(520, 72), f(72, 136)]),
    (ops.MatMulTransBBatch(), [[f(2, 8, 64), f(70, 136)], [f(2, 24, 64), f(72, 136)]]),
    (ops.MulBatch(3), [[f(8 * i) for i in (300, 0, 1, 256, 600)]]),
    (ops.PermuteSelf([1, 0]), [f(136, 72)]),
    (ops.PermuteSelf([4, 2, 0, 3, 1, 5]), [f(2, 3, 4, 5, 2, 8)]),
    (ops.RMSNorm(), [f(3, 4096), f(4096)]),
    (ops.Rope(), [f(3, 8, 128), f(3, 2, 64)]),
    (ops.SoftMax(0), [f(2100, 3)]),
    (ops.SoftmaxBatch(), [[f(3, 8), f(2, 2304), f(40, 64)]]),
    (ops.Swiglu(), [f(3, 5120)]),
    (ops.TopK(20), [np.round(f(2, 9000) * 9)]),
)
def test_sizes_of_whole_vectors_and_of_many_tiles(cuda, use, dtype):
    inputs = mapped(lambda x: x.astype(dtype) if x.dtype == FLOAT32 else x, use[1])
    assert_like_reference(cuda, use[0], *inputs)


@pytest.mark.slow
def test_the_largest_k_takes_several_rounds(cuda):
    assert_like_reference(cuda, ops.TopK(1024), np.round(f(1, 4100) * 300))


def test_the_entries_of_a_batch_may_differ_in_dtype(cuda):
    assert_like_reference(cuda, ops.MulBatch(3), [f(9).astype(each) for each in FLOATS * 2])


@pytest.mark.parametrize("dtype", [UINT8, INT32, np.int64], ids=str)
def test_rows_of_integers_are_gathered(cuda, dtype):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(9, 272), dtype=dtype)
    got = Plan(ops.GatherRows(), Executor([cuda]))(x, np.array([8, 0, 3], INT32))
    np.testing.assert_array_equal(got, x[[8, 0, 3]], strict=True)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(("width", "group"), [(7, None), (101, 5), (2112, 32)])
def test_codes_are_dequantized(cuda, kind, width, group):
    weight = ops.Quantized.from_floats(f(3, width), kind, group)
    assert_like_reference(cuda, ops.Dequantize(width, weight.group), weight.codes, weight.scales)


def test_angles_stay_exact_for_positions_in_the_millions(cuda):
    frequencies = (500_000 ** -np.linspace(0, 1, 64)).astype(FLOAT32)
    positions = np.array([0, 1, 131_071, 1_000_003, 10_485_759], INT32)
    assert_like_reference(cuda, ops.RotaryAngles(), positions, frequencies)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it(cuda, dtype):
    q, k, v = (x.astype(dtype) for x in (f(1, 20, 64), f(1, 70, 64), f(2, 70, 64)[1:]))
    v[0, 60, :3], hidden = (NAN, INF, -INF), ~np.tri(20, 70, 50, dtype=bool)
    assert_like_reference(cuda, ops.Attention(scale=0.1), q, k, v, hidden)


@pytest.mark.parametrize("dtype", [np.int16, np.uint32, FLOAT16, BFLOAT16, np.float64], ids=str)
def test_only_a_zero_of_either_sign_shows_a_key(cuda, dtype):
    is_integer = np.dtype(dtype).kind in "iu"
    marks = [0, 0, 256, 1 << 15, 1 << 31] if is_integer else [0, -0.0, 1, NAN, -INF]
    mask = np.array([marks]).astype(dtype)
    assert_like_reference(cuda, ops.Attention(), f(1, 1, 64), f(1, 5, 64) / 8, f(1, 5, 9), mask)
    assert_like_reference(cuda, ops.AttentionMask(), f(1, 2, 1, 5), mask[None])


def test_elements_past_the_range_of_int32_are_reached(cuda):
    rows, executor, row = (1 << 19) + 2, Executor([cuda]), np.arange(4096).astype(UINT8)[None, None]
    x = Tensor.empty(TensorType((rows, 1, 4096), UINT8), cuda)  # Only one row is ever touched.
    Plan(ops.CopyKVCache(rows - 1, 0, 1, 0), executor)(x, row)
    assert_close(Plan(ops.Split(rows - 1, rows, 0), executor)(x), row)
    assert_close(Plan(ops.GatherRows(), executor)(x, np.array([rows - 1], INT32)), row)


def choices_of(settings, count, prompt=(0,), masks=()):
    options = Options(**{"temperature": 1.0, "seed": 1} | settings)
    return choice_inputs(Sampler(options, prompt), count, masks)


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 5e-324, "top_p": 0.9},
    {"top_k": 1},
    {"top_k": 40, "temperature": 9},
    {"top_k": 3000, "temperature": 9},
    {"top_p": 0.0},
    {"top_p": 0.3, "temperature": 3},
    {"min_p": 0.05},
    {"temperature": 3, "top_k": 200, "top_p": 0.8, "min_p": 0.1},
]


@pytest.mark.parametrize(
    "size", [4500, *(pytest.param(n, marks=pytest.mark.slow) for n in (128_256, 262_145))]
)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_row_of_many_chunks_gives_the_tokens_of_the_reference(cuda, size, settings):
    """Half the choices are from logits with many ties."""
    logits = np.stack([random_logits(size), np.round(random_logits(size, 1))])
    table, words = choices_of(settings, 32 if ON_GPU else 4 if size < 10_000 else 2)
    table[1::2, Choice.ROW] = 1
    assert_like_reference(cuda, ops.Sample(), logits, table, words)


@pytest.mark.parametrize("k", [1, 2, 31, 140, 141, 193, 2500, 4499])
def test_the_top_k_end_at_the_kth_score(cuda, k):
    """Of two choices, the fastest token has the k-th score in one, and the next in the other."""
    table, words = choices_of({"temperature": 1e9}, 2)
    table[1], scores = table[0], np.sort(random_logits(4500))[::-1]
    [fastest] = oploom.run(ops.Sample(), scores[None], table[:1], words, device="reference").numpy()
    shuffled = [np.random.default_rng(k).permutation(np.delete(scores, at)) for at in (k - 1, k)]
    logits = np.stack([np.insert(x, fastest, scores[k - 1 + i]) for i, x in enumerate(shuffled)])
    table[:, Choice.TOP_K], table[1, Choice.ROW] = k, 1
    within, beyond = Plan(ops.Sample(), Executor([cuda]))(logits, table, words).numpy()
    assert within == fastest != beyond


@pytest.mark.parametrize("temperature", [0, 1])
def test_masks_biases_and_penalties_reach_every_chunk(cuda, temperature):
    logits, random = random_logits(4500, 1), np.random.default_rng(0)
    biases = {int(token): random.normal() for token in random.permutation(4500)[:2500]}
    settings = {"repetition_penalty": 1.5, "frequency_penalty": -0.3, "presence_penalty": 1}
    options = Options(temperature=temperature, top_k=9, seed=0, logit_bias=biases, **settings)
    sampler = Sampler(options, random.integers(4500, size=3000).tolist())
    for token in random.integers(4500, size=5000).tolist():
        sampler.record(token)
    arguments = choice_inputs(sampler, 6, [random.bytes(564) for _ in range(6)])
    assert_like_reference(cuda, ops.Sample(), logits[None], *arguments)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 50, "top_p": 0.9}], ids=str)
def test_only_the_rows_with_no_finite_best_fail(cuda, settings):
    logits = np.full((5, 2100), -INF, FLOAT32)
    logits[:3, 2050], logits[0, 7], logits[1, 2099], logits[4, 7] = 1, NAN, INF, 1
    without_7 = (0xFF ^ 1 << 7).to_bytes(1) + b"\xff" * 263
    table, words = choices_of(settings, 5, masks=[without_7] * 5)
    table[:, Choice.ROW] = range(5)
    tokens = Plan(ops.Sample(), Executor([cuda]))(logits, table, words).numpy().tolist()
    assert tokens == [FAILED, FAILED, 2050, FAILED, FAILED]


def test_a_replay_follows_the_choices_and_the_lengths_of_its_call(cuda):
    dims = {name: Dim(name, 64) for name in ("logits", "choices", "words")}
    plan = Plan(ops.Sample(), Executor([cuda]), dims=dims)
    for length, settings in [(6, SETTINGS[0]), (6, SETTINGS[4]), (5, SETTINGS[7]), (5, {})]:
        table, _ = choices_of(settings, length)
        table[:, Choice.ROW], table[:, Choice.HISTORY + 1] = np.arange(length) + 1, 64
        table[:, Choice.REPETITION_PENALTY] = 50
        inputs = abs(f(length, 6)), table, np.arange(length, dtype=INT32)
        assert_close(plan(*inputs), oploom.run(ops.Sample(), *inputs, device="reference"))
