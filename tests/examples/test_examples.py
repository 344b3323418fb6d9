"""Each example does what it says, and the calls that they use refuse bad input."""

import runpy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from support.extensions import EXAMPLES, example
from support.targets import every_target

import oploom
from oploom import Dim, Executor, GraphBuilder, Operator, ops
from oploom.devices.cpu import CpuDevice
from oploom.devices.cpu.pool import pool_of
from oploom.errors import DeviceError, GraphError, TensorError
from oploom.kernels import Kernel
from oploom.tensor import FLOATS
from oploom.testing import assert_close, check_device

capping, norming = example("numpy_operator.py"), example("cpu_kernel.py")
fusing, simulating = example("fusion_rule.py"), example("simulated_device.py")


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def fused_names(plan, *inputs):
    return [node.op.name for node in plan.prepare(*inputs).lowered.fused]


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("numpy_operator.py", "5.826"),
        ("cpu_kernel.py", "0.6 0.8"),
        ("fusion_rule.py", "['GeluNew', 'Multiply'] -> ['Geglu']"),
        ("simulated_device.py", "on sim:0"),
    ],
)
def test_each_runs_as_a_script(script, printed, capsys):
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_numpy_operator_joins_a_graph_by_its_parameter_object(device):
    capping.register()
    x, w = normal(3, 8), normal(5, 8, seed=1)
    got = oploom.run(capping.capped_head(2.0), x, w, device=device)
    np.testing.assert_allclose(got, 2 * np.tanh(x @ w.T / 2), atol=1e-5)
    with pytest.raises(TensorError, match=r"'capped'.*positive cap"):
        oploom.run(capping.capped_head(-1.0), x, w, device=device)


def test_a_numpy_operator_runs_unregistered_and_registering_gives_it_to_the_cpu():
    x, executor = normal(4), Executor(["cpu"])
    assert_close(oploom.run(capping.SoftCap(1), x), np.tanh(x))
    assert not executor.can_run(capping.SoftCap(), x)
    capping.register()
    assert_close(executor.run(capping.SoftCap(1), x), np.tanh(x))


def test_parameter_objects_of_any_kind_and_one_that_does_not_fit():
    x = normal(4)
    for kind in (namedtuple("Named", "cap"), dataclass(slots=True)(_class_with("cap"))):
        oploom.register_operator(capping.SoftCap, parameters=kind)
        assert_close(oploom.run(kind(1.0), x), np.tanh(x))
    oploom.register_operator(capping.SoftCap, parameters=(wrong := namedtuple("Wrong", "limit")))
    with pytest.raises(GraphError, match=r"does not configure SoftCap.*limit"):
        oploom.run(wrong(1.0), x)


def _class_with(field):
    return type("Slotted", (), {"__annotations__": {field: float}})


@every_target
def test_the_kernel_matches_pytorch(target):
    import torch

    norming.register()
    x = normal(700, 37)
    got = oploom.run(norming.L2Normalize(), x, device=CpuDevice(2, target))
    assert_close(got, torch.nn.functional.normalize(torch.from_numpy(x)).numpy())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1, 1), (7, 64)], ids=str)
def test_the_kernel_matches_its_numpy_body(shape, dtype):
    norming.register()
    op, x = norming.L2Normalize(), normal(*shape, dtype=dtype)
    assert_close(Executor(["cpu"]).run(op, x), op.run(x))


def test_the_kernel_joins_one_native_call(monkeypatch):
    norming.register()
    g = GraphBuilder("g", ["x", "w"], ["y"])
    g.add(ops.Linear(), ["x", "w"], ["h"])
    g.add(norming.L2Normalize(), ["h"], ["n"])
    g.add(ops.Mul(3), ["n"], ["y"])
    w = normal(20, 8, seed=1)
    plan = oploom.compile(g.build(), "cpu", {"w": w}, dims={"x": Dim("rows", 9)}, threads=1)
    kernels = len(plan.prepare(normal(1, 8)).lowered.program.nodes)
    pool, stages = type(pool_of(1)), []
    run = pool.run
    monkeypatch.setattr(pool, "run", lambda self, *a: stages.append(a[1]) or run(self, *a))
    for rows in (2, 9):
        h = (x := normal(rows, 8)) @ w.T
        assert_close(plan(x), 3 * h / np.linalg.norm(h, axis=1, keepdims=True))
    assert stages == [kernels, kernels]


def test_what_the_kernel_cannot_take_is_refused_before_it_runs():
    norming.register()
    for x, message in [(normal(4), "a matrix"), (np.ones((2, 2), np.int32), "float32")]:
        with pytest.raises(TensorError, match=message):
            oploom.run(norming.L2Normalize(), x)


def test_index_limits_guard_a_kernel():
    class Pick(Operator):
        def infer_shape(self, table, index):
            return table.with_shape(1)

        def index_limits(self, table, index):
            return {1: table.shape[0]}

    class PickOne(Kernel):
        def task_count(self, *operands):
            return 1

        def task(self, task, scratch, target, table, index, out):
            out.data[0] = table.data[index.index(0)]

    oploom.register_operator(Pick, cpu=lambda op: PickOne())
    plan, table = oploom.compile(Pick()), normal(5)
    assert_close(plan(table, np.array([4])), table[4:])
    for wrong in (5, -1):
        with pytest.raises(TensorError, match=f"'index' of Pick holds {wrong}"):
            plan(table, np.array([wrong]))


@pytest.mark.parametrize("name", ["L2Normalize", "Silu"])
def test_a_namesake_never_gets_the_kernel_of_another(name):
    norming.register()
    namesake, x = type(name, (Operator,), {"run": lambda self, x: -x}), normal(2, 3)
    assert_close(oploom.run(namesake(), x), -x)
    oploom.register_operator(namesake)
    assert_close(Executor(["cpu"]).run(namesake(), x), -x)
    assert_close(oploom.run(ops.Silu(), x), ops.Silu().run(x))


def test_the_rule_fuses_and_keeps_the_result():
    gate, up = normal(3, 5, 37), normal(3, 5, 37, seed=1)
    assert fused_names(oploom.compile(fusing.gating()), gate, up) == ["GeluNew", "Multiply"]
    fusing.register()
    fused, unfused = (oploom.compile(fusing.gating(), fusion=on) for on in (True, False))
    assert fused_names(fused, gate, up) == ["Geglu"]
    assert fused_names(unfused, gate, up) == ["GeluNew", "Multiply"]
    assert_close(fused(gate, up), unfused(gate, up))


def test_the_rule_spares_an_output_and_a_value_with_another_reader():
    fusing.register()
    x = normal(4)
    assert "Geglu" not in fused_names(oploom.compile(fusing.gating(["y", "activated"])), x, x)
    g = GraphBuilder("square", ["x"], ["y"])
    g.add(ops.GeluNew(), ["x"], ["h"])
    g.add(ops.Multiply(), ["h", "h"], ["y"])
    assert_close(oploom.run(g.build(), x), ops.GeluNew().run(x) ** 2)


def test_a_rule_may_decline_and_gets_the_parameters_of_its_chain():
    oploom.register_fusion([ops.Mul, ops.Mul], lambda a, b: ops.Mul(a.v * b.v) if b.v > 0 else None)
    g = GraphBuilder("g", ["x"], ["y"])
    for factor, source, name in [(2, "x", "a"), (-1, "a", "b"), (3, "b", "y")]:
        g.add(ops.Mul(factor), [source], [name])
    nodes = oploom.compile(g.build()).prepare(normal(4)).lowered.fused
    assert [node.op for node in nodes] == [ops.Mul(2), ops.Mul(-3)]


@pytest.mark.parametrize(
    ("fused", "message"),
    [(ops.Silu(), "Silu takes the inputs"), (ops.Concat(), "outputs of the chain"), (3, "not 3")],
)
def test_a_wrong_rule_is_an_error(fused, message):
    oploom.register_fusion([ops.GeluNew, ops.Multiply], lambda *chain: fused)
    with pytest.raises(GraphError, match=message):
        oploom.run(fusing.gating(), normal(4), normal(4))


def test_the_simulator_conforms_and_leaks_nothing():
    device = simulating.Simulator()
    accepted = check_device(device)
    assert accepted["RMSNorm"] == accepted["CatDirectBatch"] == accepted["MulBatch"] == 12
    assert 0 < accepted["Linear"] < 12 and accepted["TopK"] == 0
    assert not device.blocks


def test_the_suite_catches_a_wrong_kernel():
    device = simulating.Simulator()
    device.operators["Silu"] = lambda context: None
    with pytest.raises(AssertionError, match="Silu"):
        check_device(device, seeds=[0])


def test_an_operator_gets_a_kernel_on_another_package_s_device():
    simulating.register()
    x = oploom.Tensor.copy(normal(4)).to("sim")
    oploom.register_operator(capping.SoftCap, kernels={"sim": x.device.launch})
    y = Executor(["sim", "cpu"]).run(capping.SoftCap(1), x)
    assert y.device.name == "sim:0"
    assert_close(y, np.tanh(normal(4)))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: oploom.register_operator(ops.Silu()), GraphError),
        (lambda: oploom.register_operator(capping.SoftCap, kernels={"cpu": 3}), DeviceError),
        (lambda: oploom.register_operator(capping.SoftCap, kernels={"tpu": print}), DeviceError),
        (lambda: oploom.register_fusion([ops.Silu], print), GraphError),
        (lambda: oploom.register_fusion([ops.Silu(), ops.Mul()], print), GraphError),
        (lambda: oploom.register_fusion([ops.Silu, ops.AddTo], print), GraphError),
        (lambda: oploom.register_device(object), DeviceError),
        (lambda: oploom.register_device(oploom.Device), DeviceError),
        (lambda: oploom.register_device(CpuDevice), DeviceError),
        (lambda: oploom.register_model("qwen3", None), oploom.UnsupportedModelError),
    ],
)
def test_a_bad_registration_is_refused(call, error):
    with pytest.raises(error):
        call()


def test_the_cpu_function_must_give_a_kernel():
    oploom.register_operator(capping.SoftCap, cpu=lambda op: norming.L2NormalizeRows)
    with pytest.raises(DeviceError, match="must give a Kernel"):
        oploom.run(capping.SoftCap(), normal(4))
