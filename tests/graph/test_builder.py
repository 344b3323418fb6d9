"""Building, nesting and viewing, and every way to get a graph wrong."""

import numpy as np
import pytest

import oploom
from oploom import GraphBuilder, ops
from oploom.errors import GraphError, TensorError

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
