"""Choosing devices, moving tensors to them, and the profile."""

import time

import numpy as np
import pytest
from support.extensions import CountingSimulator

import oploom
from oploom import Device, Executor, GraphBuilder, Operator, Tensor, TensorList, ops
from oploom.devices import executor_for, find_device
from oploom.errors import DeviceError, TensorError
from oploom.testing import assert_close

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def names(devices):
    return [device.name for device in devices]


def reserved(values, capacity, axis):
    return Tensor.copy(values).reserve(capacity, axis)


def test_the_first_device_that_accepts_runs_and_the_cpu_is_last(sim):
    second = CountingSimulator("GeluNew")
    second.ids = [1]
    executor = Executor(["cpu", sim, second])
    assert names(executor.devices) == ["sim:0", "sim:1", "cpu"]
    x = Tensor.copy(X)
    for op, device in [(ops.Silu(), sim), (ops.GeluNew(), second), (ops.SoftMax(), None)]:
        y = executor.run(op, x)
        assert x.device is y.device is device
        assert_close(y, op.run(X))
    assert (sim.launches, second.launches) == ({"Silu": 1}, {"GeluNew": 1})
    assert not sim.blocks and not second.blocks


def test_can_run_decides_for_each_shape_and_has_no_side_effects(sim):
    even, odd = Tensor.copy(X), Tensor.copy(X[:, :3])
    assert Executor([sim]).can_run(ops.Linear(), even, even)
    assert not Executor([sim]).can_run(ops.Linear(), odd, odd)
    executor = Executor([sim, "cpu"])
    assert executor.infer_shape(ops.Linear(), even, even).shape == (3, 3)
    assert not sim.blocks and not sim.launches and not executor.profile
    assert executor.run(ops.Linear(), even, even).device is sim
    assert_close(y := executor.run(ops.Linear(), odd, odd), X[:, :3] @ X[:, :3].T)
    assert y.device is None


def test_no_device_accepts(sim):
    x = Tensor.copy(X)
    with pytest.raises(DeviceError, match=r"no device \(sim:0\) can run TopK"):
        Executor([sim]).run(ops.TopK(), x)
    assert x.device is None

    class Bodiless(Operator):
        pass

    with pytest.raises(DeviceError, match="can run Bodiless"):
        oploom.run(Bodiless(), X)


def test_a_wrong_shape_moves_nothing(sim):
    a, b = Tensor.copy(X), Tensor.copy(X.T)
    with pytest.raises(TensorError, match="AddTo needs inputs of one shape"):
        Executor([sim, "cpu"]).run(ops.AddTo(), a, b)
    assert a.device is b.device is None and not sim.uploads


def test_a_move_keeps_values_and_capacity_and_frees_the_old_storage(sim):
    cache, executor = reserved(X, 9, axis=1), Executor([sim, "cpu"])
    assert executor.run(ops.CatDirect(), cache, X) is cache
    assert (cache.device, cache.shape, cache.capacity) == (sim, (3, 8), (3, 9))
    assert list(sim.blocks) == [address := cache.data_ptr]
    with pytest.raises(TensorError, match="capacity of 12"):
        executor.run(ops.CatDirect(), cache, X)
    assert (cache.data_ptr, cache.shape) == (address, (3, 8))
    cache.reserve(12)
    assert list(sim.blocks) == [cache.data_ptr] != [address]
    executor.run(ops.CatDirect(), cache.reserve(13), X)
    executor.run(ops.TopK(), cache)
    assert (cache.device, cache.capacity) == (None, (3, 13)) and not sim.blocks
    np.testing.assert_array_equal(cache, np.tile(X, 3))


def test_list_entries_move_too(sim):
    caches = TensorList([reserved(X[:1], 4, axis=0), reserved(X, 5, axis=0)])
    new = TensorList([Tensor.copy(X), Tensor.copy(X[:2])])
    Executor([sim, "cpu"]).run(ops.CatDirectBatch(axis=0), caches, new)
    assert all(each.device is sim for each in [*caches, *new]) and len(sim.blocks) == 4
    assert_close(caches, [np.vstack([X[:1], X]), np.vstack([X, X[:2]])])


def test_arrays_stay_on_the_host_and_see_changes_in_place(sim):
    a = X.copy()
    Executor([sim, "cpu"]).run(ops.AddTo(2), a, X)
    np.testing.assert_array_equal(a, 3 * X)
    assert sim.launches == {"AddTo": 1} and not sim.blocks


@pytest.mark.parametrize("extra", [(), ("Copy", "Overwrite")])
def test_a_kernel_that_takes_no_strides_is_never_given_gaps(extra):
    class Strict(CountingSimulator):
        def launch(self, context):
            assert all(each.is_contiguous for each in context.node.inputs)
            super().launch(context)

    x, sim = reserved(X, 7, axis=1), Strict(*extra)
    Executor([sim, "cpu"]).run(ops.AddTo(), x, X)
    assert (x.device, x.capacity) == (sim, (3, 7))
    assert_close(x, 2 * X)


def test_a_pinned_tensor_forces_the_cpu(sim):
    a, b = Tensor.copy(X).to(sim), Tensor.copy(X)
    b.pinned = True
    assert_close(Executor([sim, "cpu"]).run(ops.Add(), a, b), 2 * X)
    assert a.device is b.device is None and not sim.launches
    with pytest.raises(DeviceError, match=r"can run Add.*pinned"):
        Executor([sim]).run(ops.Add(), a, b)


def test_the_profile_adds_up_by_operator_even_inside_a_graph():
    class Slow(Operator):
        def run(self, x):
            time.sleep(0.02)
            return x

    g = GraphBuilder("g", ["x"], ["y"])
    g.add(Slow(), ["x"], ["h"])
    g.add(ops.Silu(), ["h"], ["y"])
    executor = Executor(["cpu", "reference"])
    executor.run(Slow(), X)
    assert (first := executor.profile["Slow"]) >= 0.02
    executor.run(g.build(), X)
    assert set(executor.profile) == {"Slow", "Silu"}
    assert executor.profile["Slow"] >= first + 0.02 and executor.profile["Silu"] > 0


def test_prefer_puts_a_device_first_with_its_ids(sim):
    executor = Executor([sim, "cpu"])
    executor.prefer("cpu")
    assert executor.run(ops.Silu(), Tensor.copy(X)).device is None
    executor.prefer("sim:1")
    assert executor.devices[0] is sim and sim.ids == [1]
    assert executor.run(ops.Silu(), Tensor.copy(X)).device is sim
    for name in ("tpu", "sim:x", "sim:"):
        with pytest.raises(DeviceError, match=name):
            executor.prefer(name)


def test_prefer_leaves_the_tensors_of_a_named_device_where_they_are():
    oploom.register_device(CountingSimulator)
    bystander, executor = Tensor.copy(X).to("sim"), Executor(["sim", "cpu"])
    executor.prefer("sim:1")
    assert names(executor.devices) == ["sim:1", "cpu"]
    assert executor.devices[0] is find_device("sim:1")
    assert bystander.device.name == "sim:0" and bystander.device is find_device("sim:0")


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({"sim": 3, "cpu": 1}, "sssssscc"),
        ({"cpu": 3, "sim": 1}, "ccccccss"),
        ({"sim": 1, "cpu": 1}, "scc"),
        ({"sim": 1, "cpu": 1}, "c"),
        ({"sim": 0, "cpu": 1}, "ccc"),
        ({"sim": 1, "cpu": 0}, "sss"),
        ({"sim": 0.1, "reference": 0.2, "cpu": 0.7}, "srrccccccc"),
        ({}, "ssss"),
    ],
)
def test_a_device_map_shares_out_layers_by_weight(sim, shares, expected):
    count = len(expected)
    g = GraphBuilder("stack", ["0"], [str(count)])
    for layer in range(count):
        g.add(ops.Mul(2), [str(layer)], [str(layer + 1)], layer)
    plan = oploom.compile(g.build(), Executor([sim, "cpu", "reference"], shares))
    assert "".join(each.type[0] for each in plan.prepare(X).lowered.fused.values()) == expected
    np.testing.assert_array_equal(plan(X), X * 2**count)


def test_a_map_may_name_two_of_one_type(sim):
    shares = {"sim:0": 1, "sim:1": 1}
    with pytest.raises(DeviceError, match="needs its own instance"):
        Executor([sim, "cpu"], shares)
    oploom.register_device(sim)
    with pytest.raises(DeviceError, match="twice"):
        executor_for(shares)
    oploom.register_device(CountingSimulator)
    for executor in (executor_for(shares), Executor(["sim", "cpu"], shares)):
        assert names(executor.for_layer(i, 2)[0] for i in range(2)) == ["sim:0", "sim:1"]


@pytest.mark.parametrize(
    "device",
    [{"cpu": w} for w in (0, -1, "1", True, float("nan"))] + [{"tpu": 1}, "tpu", ["cpu"], None],
    ids=str,
)
def test_a_bad_device_is_refused(device):
    with pytest.raises(DeviceError):
        oploom.run(ops.Silu(), X, device=device)


@pytest.mark.parametrize("name", ["cpu", "reference", "sim"])
def test_every_device_allocates_copies_and_frees(name):
    oploom.register_device(CountingSimulator)
    device, data, back = find_device(name), X.reshape(-1).view(np.uint8), np.zeros(48, np.uint8)
    address = device.allocate_bytes(100)
    assert address % 64 == 0
    device.copy_from_host(address + 8, data)
    device.copy_to_host(back, address + 8)
    device.free(address)
    np.testing.assert_array_equal(back, data)
    assert device.allocate(Tensor.share(X).type).shape == X.shape


def test_a_device_with_its_own_memory_must_define_its_calls():
    class Unfinished(Device):
        type, has_host_memory = "unfinished", False

    with pytest.raises(DeviceError, match="unfinished device does not define allocate_bytes"):
        Tensor.copy(X).to(Unfinished())
