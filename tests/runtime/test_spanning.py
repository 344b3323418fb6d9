"""Plans and models that span devices."""

import numpy as np
import pytest
from support.checkpoints import VOCAB_SIZE, transformers_logits
from support.extensions import CountingSimulator

import oploom
from oploom import Dim, Executor, GraphBuilder, Quantized, Tensor, ops
from oploom.devices import find_device
from oploom.errors import DeviceError, TensorError
from oploom.testing import OPERATORS, assert_close, check_device

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(4, 6), (6, 6)])
TOKENS = RANDOM.integers(VOCAB_SIZE, size=70).tolist()


def graph(inputs, outputs, *steps):
    """Each step is an operator and a string: "a b > c"."""
    g = GraphBuilder("g", inputs.split(), outputs.split())
    for op, names in steps:
        g.add(op, *(side.split() for side in names.split(">")))
    return g.build()


def truth(operation, *inputs):
    return oploom.run(operation, *inputs, device="reference")


# The simulator has all but GeluNew and SoftMax.
SANDWICH = graph(
    "x w",
    "y",
    (ops.Linear(), "x w > a"),
    (ops.Silu(), "a > b"),
    (ops.GeluNew(), "b > c"),
    (ops.SoftMax(), "c > d"),
    (ops.Add(), "d b > e"),
    (ops.Add(), "e d > f"),
    (ops.Linear(), "f w > g"),
    (ops.Add(), "g x > y"),
)


def test_copies_happen_only_at_the_borders_and_constants_go_up_once(sim):
    plan = oploom.compile(SANDWICH, sim, {"w": W})
    plan.prepare(X)
    assert (sim.uploads, sim.downloads) == ([W.nbytes], [])
    for x in (X, X + 1, X[:1]):
        sim.forget()
        assert_close(plan(x), truth(SANDWICH, x, W))
        assert sim.uploads == sim.downloads == [x.nbytes] * 2  # x and d go up; b and y come down.


def test_results_stay_with_the_first_input(sim):
    chain = graph("x", "y", (ops.Silu(), "x > h"), (ops.Mul(2), "h > y"))
    x = Tensor.copy(X).to(sim)
    sim.forget()
    y = oploom.run(chain, x, device=sim)
    assert y.device is sim and not sim.uploads and not sim.downloads
    assert_close(y, truth(chain, X))
    assert_close(oploom.run(chain, x, device="cpu"), y)
    assert x.device is sim


def test_a_constant_on_a_device_serves_the_host_too(sim):
    plan = oploom.compile(ops.Linear(), "cpu", {"weight": Tensor.copy(W).to(sim)})
    assert_close(plan(X), X @ W.T)
    assert_close(plan(X[:1]), X[:1] @ W.T)
    assert sim.downloads == [W.nbytes]


def test_a_constant_computed_on_one_device_goes_to_another_once(sim):
    weight = Quantized.from_floats(W)
    plan = oploom.compile(ops.Linear(), sim, {"weight": weight})
    for x in (X, X[:1]):
        assert_close(plan(x), truth(ops.Linear(), x, weight))
    assert sim.uploads == [W.nbytes, X.nbytes, X[:1].nbytes]


@pytest.mark.parametrize("on_device", [False, True])
def test_an_input_changed_on_both_sides_ends_where_it_began(sim, on_device):
    changes = graph(
        "a b",
        "a y",
        (ops.AddTo(), "a b > a"),
        (ops.MulTo(), "a b > a"),
        (ops.Silu(), "a > y"),
        (ops.AddTo(), "a y > a"),
        (ops.PermuteSelf((1, 0)), "a > a"),
    )
    plan = oploom.compile(changes, sim)
    for _ in range(2):
        a = Tensor.copy(X).to(sim if on_device else "cpu")
        address, (changed, y) = a.data_ptr, plan(a, X)
        assert changed is a and (a.data_ptr, a.shape) == (address, (6, 4))
        assert_close((a, y), truth(changes, X.copy(), X))


def test_a_change_through_a_view_reaches_the_caller(sim):
    g = GraphBuilder("g", ["x", "b"], ["halves"])
    g.reshape("x", lambda s: (-1,), "flat")
    g.add(ops.AddTo(), ["flat", "b"], ["flat"])
    g.reshape("x", lambda s: (2, -1), "wide")
    g.add(ops.SoftMax(), ["wide"], ["soft"])
    g.add(ops.Mul(2), ["soft"], ["doubled"])
    g.reshape("doubled", lambda s: (2, 2, -1), "halves")
    x, b = X.copy(), np.arange(24, dtype=np.float32)
    assert_close(oploom.run(g.build(), x, b, device=sim), truth(g.build(), X.copy(), b))
    assert_close(x, X + b.reshape(4, 6))


def test_a_bound_tensor_changed_in_place_is_current_after_each_call(sim):
    total = np.zeros_like(X)
    plan = oploom.compile(ops.AddTo(), sim, {"a": total})
    for count in (1, 2, 3):
        plan(X)
        assert_close(total, count * X)


def test_a_dim_copies_only_the_rows_in_use(sim):
    plan = oploom.compile(SANDWICH, sim, {"w": W}, dims={"x": Dim("rows", 64)})
    ready = plan.prepare(X)
    for x in (X, X[:1], X[:0], X[1:]):
        sim.forget()
        assert_close(plan(x), truth(SANDWICH, x, W))
        assert sim.uploads == sim.downloads == [x.nbytes] * 2
    assert_close(plan(Tensor.copy(X).to(sim)), plan(X))
    assert plan.prepare(X[:2]) is ready


def test_indices_on_a_device_are_checked_before_it_uses_them(sim):
    with pytest.raises(TensorError, match="holds 6"):
        Executor([sim]).run(ops.Embedding(), Tensor.copy(W), Tensor.copy(np.array([0, 6])))
    assert not sim.launches


def test_device_memory_is_steady_and_all_comes_back(sim):
    plan = oploom.compile(SANDWICH, sim, {"w": W})
    plan(X)
    held = set(sim.blocks)
    plan(X)
    assert set(sim.blocks) == held and len(held) == 2  # The weight and the workspace.
    plan.close()
    assert not sim.blocks
    oploom.compile(SANDWICH, sim, {"w": Quantized.from_floats(Tensor.copy(W))})(X)
    assert not sim.blocks


def random_steps(random):
    """Square tensors take any role, so borders meet aliases, views and changes in place."""
    choices = [(ops.Linear(), 2), (ops.Add(), 2), (ops.AddTo(), 2), (ops.MulTo(), 2), (None, 1)]
    choices += [(ops.Silu(), 1), (ops.SoftMax(), 1), (ops.PermuteSelf((1, 0)), 1)]
    names, steps = ["x", "y", "w"], []
    for number in range(10):
        op, count = choices[random.integers(len(choices))]
        inputs = [str(name) for name in random.choice(names, count)]
        names.append(inputs[0] if op and op.in_place else f"t{number}")
        steps.append((op, inputs, names[-1]))
    return steps


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_over_three_memories_equals_one_on_the_host(sim, seed):
    random = np.random.default_rng(seed)
    steps = random_steps(random)
    g = GraphBuilder("g", ["x", "y", "w"], list({name: None for _, _, name in steps[-3:]}))
    for op, inputs, name in steps:
        if op is None:
            g.reshape(inputs[0], lambda s: s, name)
        else:
            g.add(op, inputs, [name], layer=int(random.integers(3)))
    other = CountingSimulator("MulTo", "PermuteSelf")
    other.ids = [1]
    arrays = list(random.uniform(-0.5, 0.5, (3, 4, 4)).astype(np.float32))
    x, y, w = (Tensor.copy(each).to([sim, other, "cpu"][random.integers(3)]) for each in arrays)
    executor = Executor([sim, other, "cpu"], {"sim:0": 1, "sim:1": 1, "cpu": 1})
    with oploom.compile(g.build(), executor, {"w": w}) as plan:
        for _ in range(2):
            assert_close(plan(x, y), truth(g.build(), *arrays))
            assert_close([x, y, w], arrays)
    del plan, x, y, w
    assert not sim.blocks and not other.blocks


def test_every_operator_conforms_in_device_memory():
    accepted = check_device(CountingSimulator(*OPERATORS, "Concat", "Dequantize"), range(4))
    assert set(accepted.values()) == {4}


@pytest.mark.parametrize(
    "shares",
    [
        {"sim": 1, "cpu": 1},
        {"cpu": 1, "sim": 1},
        {"reference": 1, "cpu": 1},
        {"sim:0": 1, "sim:1": 1},
        "sim",
        {},
    ],
    ids=str,
)
def test_a_split_model_gives_the_logits_of_a_whole_one(tiny_llama, shares):
    oploom.register_device(CountingSimulator)
    with oploom.load(tiny_llama, device=shares, quant="none") as model:
        logits = model.logits(TOKENS)
        reply = model.generate(TOKENS, max_tokens=5, temperature=0).token_ids
    np.testing.assert_allclose(logits, transformers_logits(tiny_llama, TOKENS), atol=5e-3)
    with oploom.load(tiny_llama, device="cpu", quant="none") as model:
        np.testing.assert_allclose(logits, model.logits(TOKENS), atol=5e-3)
        assert reply == model.generate(TOKENS, max_tokens=5, temperature=0).token_ids
    assert not find_device("sim").blocks


def test_a_split_model_crosses_once_and_quantizes_where_it_can(tiny_llama, sim):
    oploom.register_device(sim)
    with oploom.load(tiny_llama, device={"sim": 1, "cpu": 1}, quant="int8") as model:
        sim.forget()
        logits = model.logits(TOKENS)
        assert sim.launches["Linear"] == 7 and sim.launches["PagedAttention"] == 1
    hidden, angles = 4 * 96 * len(TOKENS), 4 * 16 * len(TOKENS)
    assert sorted(sim.downloads) == [angles, hidden]
    assert len(sim.uploads) == 4  # The tokens, their positions and sequences, and the page table.
    assert np.abs(logits - transformers_logits(tiny_llama, TOKENS)).mean() < 0.03
    assert not sim.blocks
    with pytest.raises(DeviceError, match="quant is 'none', not 'int8'"):
        oploom.load(tiny_llama, device=Executor([sim]), quant="int8")


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_bound_plan_reads_its_inputs_anew_and_shares_the_plan(device):
    x = np.zeros((8, 4), np.float32)
    plan = oploom.compile(ops.Mul(2), device, dims={"x": Dim("rows", 8)})
    run, (y,) = plan.bind(x)
    for rows in 8, 3, 0, 5:
        x += 1
        before = y.numpy().copy()
        run(rows)
        np.testing.assert_array_equal(y.numpy(), [*2 * x[:rows], *before[rows:]])
        np.testing.assert_array_equal(plan(-x[:2]), -2 * x[:2])
    for rows in -1, 9:
        with pytest.raises(oploom.OploomError, match="do not fit"):
            run(rows)
    with pytest.raises(oploom.OploomError, match="changes none"):
        oploom.compile(ops.AddTo(), device).bind(x, x.copy())
