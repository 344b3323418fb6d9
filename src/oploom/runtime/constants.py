"""Computes a plan's constants, such as packed weights, into one block of memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from oploom.graph import Node, Program, Value
from oploom.graph.workspace import aligned
from oploom.host.memory import gather
from oploom.runtime.compiler import Lowered
from oploom.runtime.device import Device
from oploom.runtime.executable import Executable
from oploom.runtime.transfers import insert_transfers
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


def compute_constants(lowered: Lowered, store: Store, uploaded: dict[Any, Tensor]) -> None:
    """Run the setup nodes, bind what the program needs of them, and fill the devices' replicas.

    `uploaded` keeps the replicas for the plan's next specialisation.
    """
    constants = computed_constants(lowered)
    makers = {value.storage: node for node in lowered.setup for value in node.outputs}

    def produce() -> Iterator[Array]:
        for value in constants:
            [result] = _run_once(_steps_to(value, makers), value, lowered.devices)
            yield result.numpy().reshape(-1).view(UINT8)
            yield np.zeros(aligned(result.nbytes) - result.nbytes, UINT8)

    if constants:
        size, offset = sum(aligned(value.type.nbytes) for value in constants), 0
        block = Tensor(np.asarray(store(_describe(lowered, constants), produce, size)))
        for value in constants:
            value.data = block.carve(offset, value.type)
            offset += aligned(value.type.nbytes)
    _upload(lowered.uploads, uploaded)


def computed_constants(lowered: Lowered) -> list[Value]:
    """The results of setup that the program reads."""
    read = {value.storage for node in lowered.program.nodes for value in node.inputs}
    read.update(lowered.uploads.values())
    return [v.storage for node in lowered.setup for v in node.outputs if v.storage in read]


def is_described_whole(lowered: Lowered) -> bool:
    """Whether a store may keep the constants: the description lacks other packages' code."""
    return all(type(node.op).__module__.startswith("oploom.") for node in lowered.setup)


def _steps_to(value: Value, makers: dict[Value, Node]) -> list[Node]:
    if (node := makers.get(value.storage)) is None:
        return []
    earlier = (step for each in node.inputs for step in _steps_to(each, makers))
    return [*dict.fromkeys(earlier), node]


def _run_once(nodes: list[Node], result: Value, devices: dict[Node, Device]) -> list[Tensor]:
    # On copies, since this gives the values homes.
    copies = {v.storage: replace(v.storage) for node in nodes for v in node.operands}

    def copied(values: list[Value]) -> list[Value]:
        return [copies[value.storage].view(value.type) for value in values]

    placed = {
        replace(n, inputs=copied(n.inputs), outputs=copied(n.outputs)): devices[n] for n in nodes
    }
    program = Program([], copied([result]), list(placed))
    _upload(insert_transfers(program, placed), {})
    return Executable(program, placed).run([], {})


def _upload(uploads: dict[Value, Value], uploaded: dict[Any, Tensor]) -> None:
    for replica, source in uploads.items():
        assert source.data is not None
        key = source.home, source.data.data_ptr, source.type, replica.home
        if key not in uploaded:
            # The source stays alive with its replica, so that its address is not used again.
            uploaded[key, "source"], uploaded[key] = (
                source.data,
                source.data.copied_to(replica.home),
            )
        replica.data = uploaded[key]


def _describe(lowered: Lowered, constants: list[Value]) -> str:
    """All that decides the block, apart from the values of the bound inputs."""
    steps = [
        f"{lowered.devices[node].signature} {node.op!r} "
        f"{[(value.storage.name, value.type) for value in node.operands]}"
        for node in lowered.setup
    ]
    return "\n".join([*steps, *(value.name for value in constants)])
