"""The device that runs each operator's NumPy definition."""

import time
from collections.abc import Sequence

import numpy as np

from oploom.errors import TensorError
from oploom.graph import Node
from oploom.ops import Operator
from oploom.runtime.context import KernelContext
from oploom.runtime.device import Device, Segment


class NumpyDevice(Device):
    """The truth that other devices are tested against, and the home of operators they lack."""

    type = "reference"

    def can_run(self, node: Node) -> bool:
        return type(node.op).run is not Operator.run and node.op.can_run(*node.input_types)

    def bind(self, contexts: Sequence[KernelContext]) -> Segment:
        def run_all(seconds: list[float] | None) -> None:
            for context in contexts:
                start = time.perf_counter()
                run_numpy(context)
                if seconds is not None:
                    seconds.append(time.perf_counter() - start)

        return run_all


def run_numpy(context: KernelContext) -> None:
    node = context.node
    assert node is not None
    computed = node.operator.run(*map(context.array, context.inputs, node.inputs))
    results = computed if isinstance(computed, tuple) else (computed,)
    outputs = list(map(context.array, context.outputs, node.outputs))
    promised, given = [out.shape for out in outputs], [np.shape(each) for each in results]
    if given != promised:
        raise TensorError(
            f"At node {node.name!r}: {node.op_type} promised shapes {promised}, but gave {given}."
        )
    for output, result in zip(outputs, results, strict=True):
        output[...] = result  # NumPy skips this for the result of an in-place operator.
