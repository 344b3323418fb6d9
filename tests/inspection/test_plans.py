"""`oploom.inspect` on plans that are no models."""

import ctypes
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest

import oploom
from oploom import ops
from oploom.inspection.findings import Cost, KernelTime


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def inspect(limits):
    def run(operation, *inputs, **options):
        plan = oploom.compile(operation, threads=1, **options)
        return oploom.inspect(plan, *inputs, rounds=3, limits=limits)

    return run


def chain(*operators):
    names = [f"t{i}" for i in range(len(operators) + 1)]
    builder = oploom.GraphBuilder("chain", names[:1], names[-1:])
    for i, operator in enumerate(operators):
        builder.add(operator, [names[i]], [names[i + 1]])
    return builder.build()


@dataclass(frozen=True)
class Nap(oploom.Operator):
    def run(self, x):
        time.sleep(0.05)
        return x


def test_time_lands_on_the_node_that_took_it(inspect):
    report = inspect(chain(ops.Silu(), Nap(), ops.Silu()), ones(4, 8))
    assert [(node.operator, node.device, node.sources) for node in report.nodes] == [
        ("Silu", "cpu", ()),
        ("Nap", "reference", (0,)),
        ("Silu", "cpu", (1,)),
    ]
    before, nap, after = report.as_dict()["calls"][0]["costs"]
    assert nap["seconds"] >= 0.05 > before["seconds"] + after["seconds"]
    assert nap["share_of_limit"] is None and before["share_of_limit"] > 0


@pytest.mark.parametrize(
    ("quant", "rows", "shown"),
    [
        ("int8", 1000, "131.1 GOPS  66% of int8\n"),
        ("none", 1000, "131.1 GOPS  66% of int8*\n"),
        ("none", 1, "0.3 GB/s  1% of read\n"),
    ],
)
def test_a_node_is_set_beside_the_limit_that_bounds_it(inspect, quant, rows, shown):
    report = inspect(
        ops.Linear(),
        ones(rows, 256),
        constants={"weight": ones(256, 256)},
        quant=quant,
        dims={"x": oploom.Dim("rows", 1024)},
    )
    (call,) = report.calls
    in_a_millisecond = Cost((KernelTime("any", 1e-3),), call.costs[0].work)
    text = replace(report, calls=[replace(call, costs=[in_a_millisecond])]).text()
    assert shown in text
    assert ("wider than int8" in text) == ("*" in shown)


def test_a_batch_is_one_row_with_the_work_of_all(inspect):
    report = inspect(ops.MatMulBatch(), [ones(2, 8), ones(3, 8)], [ones(8, 5), ones(8, 7)])
    assert [node.operator for node in report.nodes] == ["2xMatMul"]
    assert report.calls[0].costs[0].work.operations == 2 * 8 * (2 * 5 + 3 * 7)


def test_masked_keys_are_not_counted(inspect):
    q, hidden = ones(2, 4, 16), ~np.tri(4, dtype=bool)
    report = inspect(ops.Attention(), q, q, q, hidden)
    assert report.calls[0].costs[0].work.operations == 2 * 10 * 4 * 16


def test_inputs_that_the_plan_changes_are_kept(inspect):
    x, cache = ones(2, 3, 4), oploom.Tensor(ones(2, 3, 4)).reserve(6, axis=1)
    inspect(ops.AddTo(), x, ones(2, 3, 4))
    report = inspect(ops.CatDirect(1), cache, x)
    assert (x == 1).all() and cache.shape == (2, 3, 4)
    assert report.calls[0].costs[0].work.bytes == 2 * x.nbytes


class Remote(oploom.Device):
    type = "remote"
    has_host_memory = False
    operators = {"Mul": lambda context: None}  # noqa: RUF012

    def __init__(self):
        self.blocks = {}

    def allocate_bytes(self, size):
        block = np.zeros(size + 64, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 64
        self.blocks[address] = block
        return address

    def free(self, address):
        del self.blocks[address]

    def copy_from_host(self, address, data):
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def copy_to_host(self, data, address):
        ctypes.memmove(data.ctypes.data, address, data.nbytes)


def test_transfers_show_at_the_borders(inspect):
    report = inspect(chain(ops.Silu(), ops.Mul(2), ops.Silu()), ones(4, 8), device=Remote())
    assert [node.device for node in report.nodes] == [
        "cpu",
        "transfer",
        "remote",
        "transfer",
        "cpu",
    ]
    assert [node.sources for node in report.nodes] == [(), (0,), (1,), (2,), (3,)]


def test_a_plan_with_no_nodes_has_every_form(inspect):
    builder = oploom.GraphBuilder("view", ["x"], ["y"])
    builder.reshape("x", lambda shape: [-1], "y")
    report = inspect(builder.build(), ones(2, 2))
    assert "0 as written" in report.text() and "<svg" in report.svg() and "digraph" in report.dot()
    assert report.trace()["traceEvents"][-1]["dur"] == 0


def test_limits_are_measured_only_for_the_cpu(monkeypatch, limits):
    monkeypatch.setattr("oploom.devices.cpu.limits.measure_limits", {2: limits}.__getitem__)
    assert oploom.inspect(oploom.compile(ops.Silu(), threads=2), ones(8)).limits is limits
    assert oploom.inspect(oploom.compile(ops.Silu(), "reference"), ones(8)).limits is None


def test_only_a_plan_is_taken():
    with pytest.raises(oploom.GraphError, match="takes a plan, not a Silu"):
        oploom.inspect(ops.Silu(), ones(8))
