"""The device that runs each operator's NumPy definition."""

import numpy as np

from oploom.errors import TensorError
from oploom.graph import Node
from oploom.ops import Operator
from oploom.runtime.context import KernelContext
from oploom.runtime.device import Device, Implementation


class NumpyDevice(Device):
    """The truth that other devices are tested against, and the home of operators they lack."""

    type = "reference"

    def implementation(self, op: Operator) -> Implementation | None:
        return None if op.__class__.run is Operator.run else NUMPY_BODY


def run_numpy(context: KernelContext) -> None:
    node = context.node
    assert node is not None
    op = node.operator
    inputs = [context.input_value(i, op.in_place and i == 0) for i in range(context.num_inputs)]
    computed = op.run(*inputs)
    results = computed if isinstance(computed, tuple) else (computed,)
    outputs = [context.output_value(i) for i in range(context.num_outputs)]
    promised, given = [out.shape for out in outputs], [np.shape(each) for each in results]
    if given != promised:
        raise TensorError(
            f"At node {node.name!r}: {node.op_type} promised shapes {promised}, but gave {given}."
        )
    for output, result in zip(outputs, results, strict=True):
        output[...] = result  # NumPy skips this if an in-place operator has done it.


def _accepts(node: Node) -> bool:
    return node.op.can_run(*(each.dense for each in node.input_types))


NUMPY_BODY = Implementation(run_numpy, _accepts, takes_strides=lambda node, position: True)
