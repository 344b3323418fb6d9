"""Runs a stretch of kernels: directly, or as one replay of a captured graph."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from oploom.devices.cuda.gpu import Gpu, Work
from oploom.devices.cuda.launching import Entry, Launcher, Use
from oploom.devices.cuda.memory import Memory, explained
from oploom.graph.workspace import aligned
from oploom.runtime import KernelContext, Slot
from oploom.runtime.transfers import Transfer
from oploom.tensor import INT32, Array, Dim, TensorType

# Beyond these, the card's work hides the cost of launching.
_MOST_REPLAYED_ROWS = 512
_MOST_REPLAYED_UPLOAD = 4 << 20
_KEPT_GRAPHS = 256

Operand = tuple[Slot, TensorType]


def bucket(length: int) -> int:
    """0 to 4, then 6, 8, 12, 16, 24, 32, 48 and so on."""
    unit = 1 << max(0, length.bit_length() - 2)
    return -(-length // unit) * unit


@dataclass
class _Recording:
    """The work for some sizes. Its lengths and host inputs pass through `staged`."""

    launcher: Launcher
    sizes: dict[Dim, int]
    staged: torch.Tensor
    lengths: Array
    uploads: list[Array]
    offsets: list[int]
    replay: Work | None = None
    await_last_call: Work | None = None


class Segment:
    """A call returns once its work is queued. Copies to the host wait for it."""

    def __init__(
        self,
        gpu: Gpu,
        memory: Memory,
        contexts: Sequence[KernelContext],
        entries: Mapping[int, Entry],
    ) -> None:
        self._gpu, self._memory, self._entries = gpu, memory, entries
        self._contexts = contexts
        self._uploads = [_operands(each) for each in contexts if _is_upload(each)]
        operands = [operand for each in contexts for operand in _on_card(each)]
        used = {kind.dim for _, kind in operands}
        self._lengths = {d: slot for d, slot in contexts[0].lengths.items() if isinstance(d, Dim)}
        self._lengths = {dim: slot for dim, slot in self._lengths.items() if dim in used}
        self._passed = list({slot: kind for slot, kind in operands if slot.value is None}.items())
        self._changing = {slot for each in contexts for slot in each.outputs}
        self._changing.update(slot for slot, _ in self._passed)
        self._views: dict[Operand, torch.Tensor] = {}
        self._recordings: OrderedDict[tuple[int, ...], _Recording] = OrderedDict()

    def __call__(self, seconds: list[float] | None) -> None:
        lengths = {dim: slot.value for dim, slot in self._lengths.items()}
        with explained(self._gpu):
            recording = self._replayable(lengths) if seconds is None else None
            if recording is None:
                recording = self._record(lengths)
            if recording.await_last_call:
                recording.await_last_call()  # It may not have read its inputs yet.
            recording.lengths[:] = list(lengths.values())
            for staged, ((source, kind), *_) in zip(recording.uploads, self._uploads, strict=True):
                size = _size(kind, lengths)
                staged[:size] = source.value.host_bytes()[:size]
            if not recording.await_last_call:  # Kernels compile now, which no capture allows.
                self._launch(recording, seconds)
            else:
                if recording.replay is None:
                    work = partial(self._launch, recording, None)
                    recording.replay = self._gpu.capture(
                        work, (recording.staged, recording.launcher)
                    )
                recording.replay()
            recording.await_last_call = self._gpu.mark()

    def _replayable(self, lengths: dict[Dim, int]) -> _Recording | None:
        sizes = {dim: min(bucket(length), dim.limit) for dim, length in lengths.items()}
        if any(kind.dim and slot.value.shape[0] < sizes[kind.dim] for slot, kind in self._passed):
            return None
        key = (*sizes.values(), *(slot.value.data_ptr for slot, _ in self._passed))
        if (recording := self._recordings.get(key)) is None:
            uploaded = sum(_size(kind, sizes) for (_, kind), *_ in self._uploads)
            rows = (sizes[k.dim] for c in self._contexts for _, k in _results(c) if k.dim)
            if uploaded > _MOST_REPLAYED_UPLOAD or max(rows, default=0) > _MOST_REPLAYED_ROWS:
                return None
            if len(self._recordings) == _KEPT_GRAPHS:
                self._recordings.popitem(last=False)
            recording = self._recordings[key] = self._record(sizes)
        self._recordings.move_to_end(key)
        return recording

    def _record(self, sizes: dict[Dim, int]) -> _Recording:
        parts = [len(sizes) * INT32.itemsize]
        parts += [_size(kind, sizes) for (_, kind), *_ in self._uploads]
        *offsets, total = itertools.accumulate(map(aligned, parts), initial=0)
        staged = self._gpu.pinned(total)
        lengths, *uploads = (
            staged.numpy()[at : at + n] for at, n in zip(offsets, parts, strict=True)
        )
        launcher = Launcher(self._gpu)
        return _Recording(launcher, sizes, staged, lengths.view(INT32), uploads, offsets[1:])

    def _launch(self, recording: _Recording, seconds: list[float] | None) -> None:
        launcher, staged = recording.launcher, recording.staged
        launcher.restart()
        lengths = launcher.scratch(len(recording.sizes), dtype=torch.int32)
        lengths.view(torch.uint8).copy_(staged[: recording.lengths.nbytes], non_blocking=True)
        length_of = dict(zip(recording.sizes, lengths.split(1), strict=False))
        offsets = iter(recording.offsets)

        def tensor(slot: Slot, kind: TensorType) -> torch.Tensor:
            found = self._view(slot, kind, recording.sizes)
            if kind.dim:
                launcher.lengths[id(found)] = length_of[kind.dim]
            elif slot not in self._changing:
                launcher.constants.add(id(found))
            return found

        stopwatches: list[Callable[[], float]] = []
        batches = list(_batches(self._contexts))
        for batch in batches:
            launcher.lengths.clear()
            launcher.constants.clear()
            with nullcontext() if seconds is None else self._gpu.timed(stopwatches):
                if _is_upload(batch[0]):
                    slot, kind = _operands(batch[0])[-1]
                    size, at = _size(kind, recording.sizes), next(offsets)
                    target = self._memory.bytes_at(slot.value.data_ptr, size)
                    target.copy_(staged[at : at + size], non_blocking=True)
                else:
                    uses = [
                        Use(c.node.operator, [tensor(*each) for each in _operands(c)])
                        for c in batch
                        if c.node
                    ]
                    self._entries[id(batch[0])].launch(launcher, uses)
        if seconds is not None:
            self._gpu.wait()
            for batch, stopwatch in zip(batches, stopwatches, strict=True):
                seconds += [stopwatch() / len(batch)] * len(batch)

    def _view(self, slot: Slot, kind: TensorType, sizes: Mapping[Dim, int]) -> torch.Tensor:
        if any(slot is passed for passed, _ in self._passed):
            now = kind.with_shape(sizes[kind.dim], *kind.fixed_shape) if kind.dim else kind
            return self._memory.view(slot.value.data_ptr, now)
        if (whole := self._views.get((slot, kind))) is None:
            whole = self._views[slot, kind] = self._memory.view(slot.value.data_ptr, kind)
        return whole[: sizes[kind.dim]] if kind.dim else whole


def _size(kind: TensorType, sizes: Mapping[Dim, int]) -> int:
    return kind.nbytes // kind.dim.limit * sizes[kind.dim] if kind.dim else kind.nbytes


def _is_upload(context: KernelContext) -> bool:
    return context.node is not None and isinstance(context.node.operator, Transfer)


def _operands(context: KernelContext) -> list[Operand]:
    assert context.node
    slots, kinds = (
        [*context.inputs, *context.outputs],
        [*context.node.inputs, *context.node.outputs],
    )
    return list(zip(slots, kinds, strict=True))


def _on_card(context: KernelContext) -> list[Operand]:
    return _operands(context)[_is_upload(context) :]


def _results(context: KernelContext) -> list[Operand]:
    return [] if _is_upload(context) else _operands(context)[context.num_inputs :]


def _batches(contexts: Sequence[KernelContext]) -> Iterator[list[KernelContext]]:
    def key(context: KernelContext) -> object:
        node = context.node
        return (node.batch, node.op_type) if node and node.batch else id(context)

    return (list(batch) for _, batch in itertools.groupby(contexts, key))
