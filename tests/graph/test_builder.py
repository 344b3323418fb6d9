"""Building, nesting and viewing, and every way to get a graph wrong."""

from collections import namedtuple

import numpy as np
import pytest
from support.extensions import private_registries

import oploom
from oploom import GraphBuilder, ops
from oploom.errors import GraphError, TensorError
from oploom.testing import assert_close

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def scaling(factor, **options):
    g = GraphBuilder("scale", ["x"], ["y"], **options)
    g.add(ops.Mul(factor), ["x"], ["half"])
    g.add(ops.Add(), ["half", "half"], ["y"])
    return g.build()


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_graphs_nest_and_take_new_shapes(device):
    g = GraphBuilder("outer", ["x"], ["y", "half"])
    g.add(scaling(1), ["x"], ["half"])
    g.add(scaling(3), ["half"], ["y"])
    plan = oploom.compile(g.build(), device)
    for x in (X, X[0], X.reshape(2, 2, 6), X[:0], X.T):
        y, half = plan(x)
        np.testing.assert_array_equal(y, 12 * x)
        np.testing.assert_array_equal(half, 2 * x)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_views_compose_and_share_memory(device):
    g = GraphBuilder("views", ["x", "b"], ["flat"])
    g.reshape("x", lambda s: (s[0], 2, s[1] // 2), "heads")
    g.reshape("heads", lambda s: (np.prod(s),), "flat")
    g.add(ops.AddTo(), ["flat", "b"], ["flat"])
    x = X.copy()
    flat = oploom.run(g.build(), x, np.ones(24, np.float32), device=device)
    np.testing.assert_array_equal(x, X + 1)
    assert flat.shape == (24,) and flat.data_ptr == x.ctypes.data


def test_a_nested_graph_may_change_its_input_in_place():
    inner = GraphBuilder("square", ["a"], ["a"])
    inner.add(ops.MulTo(), ["a", "a"], ["a"])
    g = GraphBuilder("outer", ["x"], ["y"])
    g.add(ops.Mul(2), ["x"], ["y"])
    g.add(inner.build(), ["y"], ["y"])
    np.testing.assert_array_equal(oploom.run(g.build(), X), 4 * X * X)


@pytest.mark.parametrize(
    ("operation", "inputs", "outputs", "message"),
    [
        (ops.Silu(), ["nope"], ["t"], "'nope' is read"),
        (ops.Silu(), ["y"], ["t"], "'y' is read"),
        (ops.Silu(), ["x"], ["h"], "'h' is already"),
        (ops.Silu(), ["h"], ["x"], "'x' is already"),
        (ops.Silu(), ["h"], ["h"], "'h' is already"),
        (ops.Silu(), ["x", "h"], ["t"], r"Silu takes the inputs \(x\), got 2"),
        (ops.Linear(), ["x"], ["t"], "Linear takes"),
        (ops.Silu(), ["x"], ["t", "u"], "1 output"),
        (ops.AddTo(), ["h", "x"], ["t"], "in place"),
        (scaling(1), ["x", "h"], ["t"], "scale has 1 inputs"),
        (object(), ["x"], ["t"], "object"),
        (ops.Silu(), "x", ["t"], "list of names"),
    ],
)
def test_a_failed_add_names_the_cause_and_changes_nothing(operation, inputs, outputs, message):
    g = GraphBuilder("g", ["x"], ["y"])
    g.add(ops.Mul(2), ["x"], ["h"])
    with pytest.raises(GraphError, match=message):
        g.add(operation, inputs, outputs)
    g.add(ops.Mul(2), ["h"], ["t"])
    g.add(ops.Mul(2), ["t"], ["y"])
    np.testing.assert_array_equal(oploom.run(g.build(), X, device="reference"), 8 * X)


def test_names_are_declared_once_and_outputs_are_written():
    with pytest.raises(GraphError, match="'x' is declared twice"):
        GraphBuilder("g", ["x", "x"], ["y"])
    with pytest.raises(GraphError, match="'y' is never written"):
        GraphBuilder("g", ["x"], ["y"]).build()


def test_a_view_must_keep_the_element_count():
    g = GraphBuilder("g", ["x"], ["v"])
    g.reshape("x", lambda s: (s[0], 5), "v")
    with pytest.raises(GraphError, match="'v' changes the number of elements"):
        oploom.run(g.build(), X)


def test_a_shape_function_must_agree_with_the_nodes():
    assert oploom.run(scaling(1, infer_shape=lambda x: x), X).shape == X.shape
    with pytest.raises(GraphError, match="shape function of scale"):
        oploom.run(scaling(1, infer_shape=lambda x: x.with_shape(3)), X)


def test_a_wrong_shape_names_its_node():
    g = GraphBuilder("g", ["x", "w"], ["projected"])
    g.add(ops.Linear(), ["x", "w"], ["projected"])
    with pytest.raises(TensorError, match=r"'projected'.*Linear.*\[4, 6\].*\[6, 4\]"):
        oploom.run(g.build(), X, X.T)


@pytest.mark.parametrize(
    ("operation", "count"),
    [(ops.MulBatch(), 2), (ops.MatMulBatch(), 1), (ops.AttentionBatch(), 5), (ops.CatBatch(), 2)],
)
def test_a_batch_operator_checks_its_input_count_when_added(operation, count):
    with pytest.raises(GraphError, match=f"{operation.name} takes the inputs.*got {count}"):
        GraphBuilder("g", ["x"], ["y"]).add(operation, ["x"] * count, ["y"])


def test_without_infer_shape_the_body_names_the_inputs():
    class Shift(oploom.Operator):
        def run(self, x, offset):
            return x + offset

    np.testing.assert_array_equal(oploom.compile(Shift(), constants={"offset": X})(X), 2 * X)
    with pytest.raises(GraphError, match=r"Shift takes the inputs \(x, offset\), got 1"):
        GraphBuilder("g", ["x"], ["y"]).add(Shift(), ["x"], ["y"])


def test_the_type_of_a_parameter_object_selects_the_operator():
    Scale, Slice = namedtuple("Scale", "v"), namedtuple("Slice", "start end")
    g = GraphBuilder("g", ["x"], ["y"])
    with private_registries():
        oploom.register_operator(ops.Mul, parameters=Scale)
        g.add(Scale(3), ["x"], ["h"])
        with pytest.raises(GraphError, match="Slice, is not registered"):
            g.add(Slice(1, 3), ["h"], ["y"])
        oploom.register_operator(ops.Split, parameters=Slice)
        g.add(Slice(1, 3), ["h"], ["y"])
    np.testing.assert_array_equal(oploom.run(g.build(), X), 3 * X[:, 1:3])


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_lists_pass_between_nodes_and_through_nested_graphs(device):
    inner = GraphBuilder("each", ["xs"], ["ys"], infer_shape=lambda xs: xs)
    inner.add(ops.MulBatch(2), ["xs"], ["ys"])
    g = GraphBuilder("g", ["x", "ragged"], ["y", "doubled"])
    g.add(ops.SplitBatch(0), ["x"], ["rows"])
    g.add(inner.build(), ["rows"], ["twice"])
    g.add(ops.CatBatch(0), ["twice"], ["y"])
    g.add(inner.build(), ["ragged"], ["doubled"])
    plan = oploom.compile(g.build(), device)
    for ragged in ([X, X[0], X[:1]], [X], []):
        y, doubled = plan(X, ragged)
        assert isinstance(doubled, oploom.TensorList)
        assert_close([y, doubled], [2 * X, [2 * each for each in ragged]])
    with pytest.raises(TensorError, match="MulBatch needs lists"):
        plan(X, X)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_nested_graph_grows_a_cache_that_is_not_among_its_outputs(device):
    step = GraphBuilder("step", ["cache", "new"], ["seen"])
    step.add(ops.CatDirect(0), ["cache", "new"], ["cache"])
    step.add(ops.Mul(), ["cache"], ["seen"])
    g = GraphBuilder("twice", ["cache", "a", "b"], ["first", "second"])
    g.add(step.build(), ["cache", "a"], ["first"])
    g.add(step.build(), ["cache", "b"], ["second"])
    cache = oploom.Tensor.copy(X[:1]).reserve(5, axis=0)
    results = oploom.run(g.build(), cache, X[1:2], X[2:], device=device)
    assert_close([results, cache], [X[:2], X, X])


def test_nested_graphs_share_one_workspace_whose_size_is_known_before_running():
    g = GraphBuilder("outer", ["t0"], ["t8"])
    for i in range(8):
        g.add(scaling(1), [f"t{i}"], [f"t{i + 1}"])
    plan, x = oploom.compile(g.build()), np.ones((16, 16), np.float32)
    assert plan.workspace_size(x) == 2 * x.nbytes
    assert plan.workspace_size(x[:1, :1]) == 2 * 64
    assert oploom.compile(ops.Silu()).workspace_size(x) == 0
    np.testing.assert_array_equal(plan(x), 256 * x)


def test_a_read_through_a_view_keeps_an_intermediate_alive():
    g = GraphBuilder("g", ["x"], ["y"])
    g.add(ops.Mul(2), ["x"], ["early"])
    g.reshape("early", lambda s: s, "view")
    g.add(scaling(5), ["x"], ["late"])
    g.add(ops.Add(), ["view", "late"], ["y"])
    plan, x = oploom.compile(g.build()), np.ones((16, 16), np.float32)
    assert plan.workspace_size(x) == 3 * x.nbytes
    np.testing.assert_array_equal(plan(x), 12 * x)
