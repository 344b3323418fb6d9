"""The CPU device."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from oploom.devices.cpu.dispatch import Stage, seconds_per_tick
from oploom.devices.cpu.jit.loader import source_digest
from oploom.devices.cpu.jit.maths import round_up
from oploom.devices.cpu.kernel import Kernel, compile_kernel, signature_of
from oploom.devices.cpu.kernels.kv_pages import PageFormat
from oploom.devices.cpu.kernels.linear_layout import Columns
from oploom.devices.cpu.lowering import LOWERINGS, Lowering, Settings
from oploom.devices.cpu.lowering.linear import choose_strip
from oploom.devices.cpu.pool import pool_of
from oploom.devices.cpu.targets import Target, choose_target
from oploom.errors import DeviceError, TensorError
from oploom.graph import Node
from oploom.host.resources import default_threads
from oploom.ops import Operator
from oploom.runtime import Device, Implementation, KernelContext, Segment
from oploom.runtime.context import leading_size
from oploom.runtime.device import PythonKernel
from oploom.runtime.numpy_device import run_numpy
from oploom.tensor import INT64, Encoded, TensorType, Weight

MAX_THREADS = 1024
_PAGE_BYTES = 4096
_AS_IT_IS = Implementation()


class CpuDevice(Device):
    """Runs JIT-compiled kernels on a pool of threads. `target` names an instruction set."""

    type = "cpu"
    operators: Mapping[str, Implementation | PythonKernel] = LOWERINGS
    quants = ("int8", "int4", "stored", "none")

    def __init__(self, threads: int | None = None, target: str | Target | None = None) -> None:
        self.threads = default_threads() if threads is None else threads
        if type(self.threads) is not int or not 1 <= self.threads <= MAX_THREADS:
            raise DeviceError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}.")
        self.target = target if isinstance(target, Target) else choose_target(target)

    @property
    def signature(self) -> str:
        return f"cpu {self.target.name} {source_digest()}"

    def implementation(self, op: Operator) -> Implementation | None:
        return _AS_IT_IS if isinstance(op, Kernel) else super().implementation(op)

    def lower(self, node: Node, quant: str) -> list[Node]:
        entry = self.implementation(node.op)
        return (
            entry.lower(node, Settings(self.target, quant))
            if isinstance(entry, Lowering)
            else [node]
        )

    def bind(self, contexts: Sequence[KernelContext]) -> Segment:
        """One native call, unless kernels in Python split it."""
        in_python = super().bind
        parts = [
            _NativeSegment(list(run), self.target, self.threads)
            if is_native
            else in_python(list(run))
            for is_native, run in itertools.groupby(contexts, _is_native)
        ]
        return self.joined(parts)

    def weight_bytes(self, weight: Weight, quant: str) -> int:
        encoding = weight.encoding if isinstance(weight, Encoded) else None
        strip = choose_strip(Settings(self.target, quant), weight.type, encoding, biased=False)
        return strip.weights_type(Columns(weight.shape[:1], gated=False).panels).nbytes

    def cache_type(self, pages: int, kv_heads: int, head_size: int) -> TensorType:
        return PageFormat(head_size).cache_type(pages, kv_heads)


class _NativeSegment:
    """A record for each kernel, which the pool walks without returning to Python."""

    def __init__(self, contexts: Sequence[KernelContext], target: Target, threads: int) -> None:
        self._contexts = contexts  # They keep the slots alive.
        self._threads = threads
        arguments = [_arguments(context) for context in contexts]
        self._arguments = np.array([word for words in arguments for word in words], INT64)
        self._records = np.zeros((len(contexts), len(Stage)), INT64)
        self._address = self._records.ctypes.data
        self._scratch_bytes = 0

        next_argument, unannounced = self._arguments.ctypes.data, 0
        leader, batch = 0, None
        for stage, (context, words) in enumerate(zip(contexts, arguments, strict=True)):
            assert context.node and isinstance(context.node.operator, Kernel)
            kernel = context.node.operator
            types = [*context.node.inputs, *context.node.outputs]
            code = compile_kernel(kernel, signature_of(types), target)
            self._records[stage, : Stage.SIZE] = code.count, code.task, next_argument
            if context.node.batch is None or context.node.batch is not batch:
                leader, batch = stage, context.node.batch
            self._records[leader, Stage.SIZE] += 1
            next_argument += len(words) * INT64.itemsize
            self._scratch_bytes = max(
                self._scratch_bytes, round_up(code.scratch_bytes, _PAGE_BYTES)
            )
            if kernel.streams is not None and (weights := context.inputs[kernel.streams].value):
                ahead = weights.data_ptr, *weights.shape[1:]
                self._records[unannounced:stage, Stage.AHEAD :] = ahead
                unannounced = stage

    def __call__(self, seconds: list[float] | None) -> None:
        stages = len(self._contexts)
        clock = None if seconds is None else np.zeros(stages + 1, INT64)
        clock_address = 0 if clock is None else clock.ctypes.data
        ran = pool_of(self._threads).run(self._address, stages, self._scratch_bytes, clock_address)
        if ran < stages:
            run_numpy(self._contexts[ran])
            raise TensorError(f"{self._contexts[ran].kernel} refused its inputs.")
        if seconds is not None and clock is not None:
            seconds += (np.diff(clock) * seconds_per_tick()).tolist()


def _is_native(context: KernelContext) -> bool:
    return context.node is not None and isinstance(context.node.operator, Kernel)


def _arguments(context: KernelContext) -> list[int]:
    assert context.node
    slots, types = (
        [*context.inputs, *context.outputs],
        [*context.node.inputs, *context.node.outputs],
    )
    lengths = [context.lengths[leading_size(each)] for each in types]
    return [slot.address for pair in zip(slots, lengths, strict=True) for slot in pair]
