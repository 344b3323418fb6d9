"""Computes a plan's constants, such as packed weights, into one block of memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from oploom.graph import Program, Value
from oploom.graph.workspace import aligned
from oploom.host.memory import gather
from oploom.runtime.compiler import Lowered
from oploom.runtime.executable import Executable
from oploom.tensor import UINT8, Array, Tensor

Store: TypeAlias = Callable[[str, Callable[[], Iterable[Array]], int], memoryview]
"""Given a description, a producer and a size, the producer's bytes, perhaps from an earlier run."""


def remembering() -> Store:
    """A store in memory, so that the specialisations of one plan share their constants."""
    blocks: dict[str, memoryview] = {}

    def store(description: str, produce: Callable[[], Iterable[Array]], size: int) -> memoryview:
        if description not in blocks:
            blocks[description] = gather(produce(), size)
        return blocks[description]

    return store


def constant_bytes(lowered: Lowered) -> int:
    return sum(aligned(value.type.nbytes) for value in _constants(lowered))


def compute_constants(lowered: Lowered, store: Store) -> None:
    """Run the setup nodes, one at a time, and bind their outputs."""
    if not lowered.setup:
        return

    def produce() -> Iterator[Array]:
        for node in lowered.setup:
            step = Executable(Program([], node.outputs, [node]), lowered.devices)
            for result in step.run([], {}):
                yield np.asarray(result).reshape(-1).view(UINT8)
                yield np.zeros(aligned(result.nbytes) - result.nbytes, UINT8)

    memory = store(_describe(lowered), produce, constant_bytes(lowered))
    block, offset = np.asarray(memory), 0
    for value in _constants(lowered):
        value.data = np.asarray(Tensor.share(block[offset:], value.type.shape, value.type.dtype))
        offset += aligned(value.type.nbytes)


def _constants(lowered: Lowered) -> list[Value]:
    return [value for node in lowered.setup for value in node.outputs]


def _describe(lowered: Lowered) -> str:
    """All that decides the block, apart from the values of the bound inputs."""
    return "\n".join(
        f"{lowered.devices[node].signature} {node.op} "
        f"{[(value.storage.name, value.type) for value in node.inputs]}"
        for node in lowered.setup
    )
