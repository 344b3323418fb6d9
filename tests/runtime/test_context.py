"""Slots and kernel contexts, on their own and as the kernels of a plan receive them."""

import contextlib
import ctypes
import io
from dataclasses import dataclass

import numpy as np
import pytest

import oploom
from oploom import Dim, Executor, GraphBuilder, KernelContext, Operator, Slot, Tensor, ops
from oploom.errors import TensorError

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def word(slot, kind=ctypes.c_int64):
    return kind.from_address(slot.address).value


def fail(value):
    raise RuntimeError(value)


def test_small_values_are_in_the_word_and_larger_ones_are_not_copied():
    assert [Slot.is_inline_size(n) for n in (0, 1, 8, 9)] == [True, True, True, False]
    assert (word(Slot(-7)), word(Slot(True)), word(Slot(0.5), ctypes.c_double)) == (-7, 1, 0.5)
    assert word(Slot(X)) == word(Slot(Tensor.share(X))) == X.ctypes.data
    for value in (-7, True, 0.5, 1 << 80, X, [1], "text"):
        assert Slot(value).value is value
    assert Slot().value is None


def test_set_first_runs_the_old_deleter_and_each_runs_once():
    deleted, slot = [], Slot()
    slot.set("a", deleted.append)
    assert slot.has_deleter and not deleted
    slot.set("b", deleted.append)
    assert deleted == ["a"]
    slot.set("c")
    assert deleted == ["a", "b"] and not slot.has_deleter
    slot.set("d", deleted.append)
    slot.close()
    slot.close()
    assert deleted == ["a", "b", "d"] and slot.value is None


def test_a_deleter_that_raises_is_not_run_again_and_the_new_value_is_kept():
    slot = Slot("old", fail)
    with pytest.raises(RuntimeError, match="old"):
        slot.set("new")
    assert slot.value == "new" and not slot.has_deleter


def test_the_default_deleter_is_the_object_s_own_release():
    file, view, slot = io.BytesIO(), memoryview(b"abc"), Slot()
    for value in (file, view, [1]):
        slot.set_owned(value)
        assert slot.has_deleter
    slot.close()
    assert file.closed
    with pytest.raises(ValueError, match="released"):
        view.tobytes()


def test_teardown_goes_in_reverse_order_of_setting_past_a_deleter_that_raises():
    deleted, (a, b, c, d) = [], (Slot() for _ in range(4))
    with pytest.raises(RuntimeError, match="c"), KernelContext([a, b, a], [c, d]):
        b.set("b", deleted.append)
        d.set("d", deleted.append)
        c.set("c", fail)
        a.set("a", deleted.append)
    assert deleted == ["a", "d", "b"]


def test_a_context_gives_slots_and_values_by_index():
    x, shared = X.copy(), Slot()
    context = KernelContext([Slot(x), Slot(3)], [shared])
    assert (context.num_inputs, context.num_outputs) == (2, 1)
    assert context.node is context.kernel is None
    for index in (-1, 2):
        assert context.input(index) is context.input_value(index) is None
        assert context.output(index) is context.output_value(index) is None
        assert context.input_string(index) is None
    assert context.input_value(1) == 3
    with pytest.raises(ValueError, match="read-only"):
        context.input_value(0)[0] = 1
    assert context.input_value(0, mutable=True) is x
    context.output(0).set(x)
    assert KernelContext([shared], []).input(0).value is x


def test_string_inputs(sim):
    chars = [Tensor.copy("né".encode(), dtype="char") for _ in range(2)]
    texts = ["né", "né".encode(), bytearray("né".encode()), chars[0], chars[1].to(sim)]
    context = KernelContext([Slot(each) for each in texts], [])
    assert [context.input_string(i) for i in range(len(texts))] == ["né"] * len(texts)
    for value in (3, b"\xff", np.zeros(2, np.float32)):
        with pytest.raises(TensorError, match="Input 0 does not hold UTF-8"):
            KernelContext([Slot(value)], []).input_string(0)


@dataclass(frozen=True, slots=True)
class Probe(Operator):
    tag: str


def probing(kernel, outputs=("c",)):
    """x -> a -> b -> c, where each node adds one and then calls `kernel`."""

    def add_one(context):
        context.output_value(0)[...] = context.input_value(0) + 1
        kernel(context)

    oploom.register_operator(Probe, kernels={"cpu": add_one})
    g = GraphBuilder("probes", ["x"], outputs)
    for layer, (source, name) in enumerate(["xa", "ab", "bc"]):
        g.add(Probe(name), [source], [name], layer)
    return g.build()


def test_kernels_share_slots_and_know_their_nodes():
    seen = []
    np.testing.assert_array_equal(oploom.run(probing(seen.append), X), X + 3)
    a, b, c = seen
    assert a.output(0) is b.input(0) and b.output(0) is c.input(0)
    assert (b.node.name, b.node.op_type, b.node.layer) == ("b", "Probe", 1)
    assert b.node.attributes == {"tag": "b"}
    assert b.node.inputs == b.node.outputs == [Tensor.share(X).type]
    assert (b.kernel.name, b.kernel.type) == ("Probe", "cpu")


def test_native_and_python_kernels_share_slots():
    g = GraphBuilder("g", ["x"], ["y"])
    g.add(ops.Mul(2), ["x"], ["h"])
    g.add(probing(lambda context: None), ["h"], ["p"])
    g.add(ops.Mul(2), ["p"], ["y"])
    plan = oploom.compile(g.build())
    np.testing.assert_array_equal(plan(X), 2 * (2 * X + 3))
    first, probe, *_ = plan.prepare(X).executable.contexts
    assert first.output(0) is probe.input(0) and first.kernel.name == "MapElements"


def test_a_kernel_sees_the_caller_s_memory_and_lengths_inline():
    seen, rows = [], Dim("rows", 8)

    def look(context):
        value = context.input_value(0)
        seen.append((word(context.input(0)), word(context.lengths[rows]), value.shape))
        assert not value.flags.writeable

    plan = oploom.compile(probing(look), dims={"x": rows})
    plan(X), plan(X[1:])
    assert seen[::3] == [(X.ctypes.data, 2, (2, 3)), (X[1:].ctypes.data, 1, (1, 3))]


def keeping(deleted, failing=None):
    def keep(context):
        tag = context.node.operator.tag
        if context.state.value is None:
            context.state.set(tag, deleted.append)
        if tag == failing:
            fail(tag)

    return keep


@pytest.mark.parametrize(("failing", "expected"), [(None, "cba"), ("b", "ba")])
def test_state_lasts_until_the_plan_closes_even_if_a_kernel_raised(failing, expected):
    deleted = []
    with oploom.compile(probing(keeping(deleted, failing))) as plan:
        for _ in range(2):
            with pytest.raises(RuntimeError) if failing else contextlib.nullcontext():
                plan(X)
        assert not deleted
    plan.close()
    assert "".join(deleted) == expected


def test_dropping_a_plan_tears_it_down(sim):
    deleted = []
    plan = oploom.compile(probing(keeping(deleted)))
    plan(X)
    del plan
    assert "".join(deleted) == "cba"


def test_the_executor_tears_down_before_the_error_arrives():
    deleted = []
    with pytest.raises(RuntimeError) as raised:
        Executor(["cpu"]).run(probing(keeping(deleted, "b")), X)
    assert "".join(deleted) == "ba" and raised.traceback


@pytest.mark.parametrize("outputs", [["c"], ["a", "b", "c"], ["c", "b", "a"]], ids="".join)
def test_deleters_on_tensor_slots_run_once_and_in_reverse(outputs):
    deleted = []

    def own(context):
        slot, tag = context.output(0), context.node.operator.tag
        slot.set(slot.value, lambda value: deleted.append(tag))

    with oploom.compile(probing(own, outputs)) as plan:
        plan(X)
    assert "".join(deleted) == "cba"
