"""The conformance suite covers every operator, and notices a device that is wrong."""

import numpy as np
import pytest

from oploom import Device, GraphError, ops
from oploom.runtime.numpy_device import run_numpy
from oploom.testing import OPERATORS, assert_close, check_device, check_operator

DEFAULTS = {
    "AddTo": {"alpha": 1},
    "AlibiMask": {"value": -10000},
    "ApplyLognAttn": {},
    "Attention": {"group": 1, "scale": 1},
    "AttentionBatch": {"group": 1, "scale": 1},
    "AttentionMask": {"value": -10000},
    "CatBatch": {"axis": -1},
    "CatDirect": {"axis": -1},
    "CatDirectBatch": {"axis": -1},
    "CopyKVCache": {},
    "GeluNew": {},
    "LayerNorm": {"axis": -1, "eps": 1e-5},
    "Linear": {},
    "LlamaRotatePosition2D": {"rotary_dim": None},
    "MatMul": {"alpha": 1, "group": 1},
    "MatMulBatch": {"alpha": 1},
    "MatMulTransB": {"alpha": 1, "group": 1},
    "MatMulTransBBatch": {"alpha": 1},
    "Mul": {"v": 1},
    "MulBatch": {"v": 1},
    "MulTo": {},
    "NearlyRotatePosition2D": {"rotary_dim": 64},
    "PermuteSelf": {},
    "RMSNorm": {"eps": 1e-5},
    "RotatePosition2D": {"rotary_dim": None},
    "Silu": {},
    "SoftMax": {"axis": -1},
    "SoftmaxBatch": {"axis": -1},
    "Split": {"axis": -1},
    "SplitBatch": {"axis": -1},
    "Swiglu": {},
    "TopK": {"k": 1},
}
REQUIRED = {
    "CopyKVCache": {"dst_start": 0, "src_start": 0, "count": 1, "offset": 0},
    "PermuteSelf": {"axes": (1, 0)},
    "Split": {"start": 0, "end": 1},
}


class Toy(Device):
    type = "toy"

    def __init__(self, **operators):
        self.operators = operators


def test_the_32_core_operators_are_in_the_suite_with_their_defaults():
    assert len(DEFAULTS) == 32
    assert DEFAULTS.keys() <= set(OPERATORS)
    for name, defaults in DEFAULTS.items():
        required = REQUIRED.get(name, {})
        assert vars(getattr(ops, name)(**required)) == required | defaults


def test_a_device_is_counted_only_for_what_it_accepts():
    counts = check_device(Toy(Mul=run_numpy), range(3))
    assert counts == dict.fromkeys([*OPERATORS, "CacheWrite", "PagedAttention"], 0) | {
        "Mul": 3,
        "MulBatch": 3,
    }


def slightly_off(context):
    run_numpy(context)
    context.output_value(0)[...] *= 1.001


def wrong_tail(context):
    run_numpy(context)
    context.output_value(0).flat[-1:] = np.nan


def spoils_its_input(context):
    run_numpy(context)
    context.input_value(0, True)[...] = 0


def prefers_the_higher_index(context):
    x, k = context.input_value(0), context.node.operator.k
    indices = np.argsort(x.astype(np.float32), kind="stable")[..., ::-1][..., :k]
    context.output_value(0)[...] = np.take_along_axis(x, indices, -1)
    context.output_value(1)[...] = indices


def omits_the_slopes(context):
    x, slopes = context.input_value(0, True), context.input_value(1)
    context.node.operator.run(x, 0 * slopes)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *((name, slightly_off) for name in ("Attention", "Linear", "SoftMax", "AddTo", "Silu")),
        *((name, wrong_tail) for name in ("CatDirect", "RMSNorm", "Split")),
        ("GeluNew", spoils_its_input),
        ("MulTo", lambda context: None),
        ("TopK", prefers_the_higher_index),
        ("AlibiMask", omits_the_slopes),
    ],
)
def test_a_wrong_kernel_is_caught(name, kernel):
    assert check_operator(Toy(**{name: run_numpy}), name) > 0
    with pytest.raises(AssertionError, match=f"{name}.* seed"):
        check_operator(Toy(**{name: kernel}), name)


@pytest.mark.parametrize("got", [np.ones(3, np.float16), np.ones((1, 3), np.float32), []])
def test_equal_values_of_another_type_are_not_close(got):
    with pytest.raises(AssertionError, match=", not "):
        assert_close(got, np.ones(3, np.float32))


def test_an_unknown_operator_is_refused():
    with pytest.raises(GraphError, match="no operator 'Softmax'"):
        check_operator("cpu", "Softmax")
