"""One card and its stream, or the host standing in for one under Triton's interpreter.

Whatever only a real GPU can run is here.
"""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from oploom.devices.cuda import OLDEST_CAPABILITY
from oploom.errors import DeviceError
from oploom.host.resources import available_memory

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)

Work = Callable[[], None]


class Gpu:
    """The interpreter's card: host memory, and work that is done when its call returns."""

    name = "Triton's interpreter"
    place = torch.device("cpu")
    capability = OLDEST_CAPABILITY
    processors = 4
    shared_bytes = 99 << 10
    """The most shared memory that a program may have."""
    total_bytes = 0

    def __init__(self) -> None:
        self.constants: dict[Hashable, torch.Tensor] = {}

    def free_bytes(self) -> int:
        return available_memory()

    def active(self) -> AbstractContextManager[Any]:
        """Within it, PyTorch and Triton queue their work on this card's stream."""
        return nullcontext()

    def pinned(self, size: int) -> torch.Tensor:
        """Host bytes that the card can copy while the host goes on."""
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> None:
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **options)

    def product(self, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
        """out = x @ weight.T, by cuBLAS."""
        out.copy_(x.float() @ weight.float().T)

    def wait(self) -> None:
        """Until all that is queued has run."""

    def mark(self) -> Work:
        """A call that waits for what is queued by now."""
        return self.wait

    def capture(self, work: Work, pinned: object) -> Work:
        """A quick call that queues the same work again. `pinned` holds the host memory it reads."""
        return work

    @contextmanager
    def timed(self, stopwatches: list[Callable[[], float]]) -> Iterator[None]:
        """Add a function that gives, after `wait`, the seconds of what is queued meanwhile."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        stopwatches.append(lambda: seconds)


class RealGpu(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__()
        if index >= (count := torch.cuda.device_count()):
            reason = "" if torch.version.cuda else " This build of PyTorch has no CUDA."
            raise DeviceError(f"There is no cuda:{index}: PyTorch sees {count} GPUs.{reason}")
        card = torch.cuda.get_device_properties(index)
        self.place, self.capability = torch.device("cuda", index), (card.major, card.minor)
        if self.capability < OLDEST_CAPABILITY:
            raise DeviceError(f"The {card.name} is too old: oploom needs compute capability 8.0.")
        self.processors, self.total_bytes = card.multi_processor_count, card.total_memory
        self.name = card.name
        self.shared_bytes = card.shared_memory_per_block_optin
        self._stream, self._capturing = (torch.cuda.Stream(self.place) for _ in range(2))
        self._capture_lock = threading.Lock()
        self._graphs: list[tuple[weakref.ref[Any], torch.cuda.CUDAGraph, object]] = []

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.place)[0]

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options)

    def product(self, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
        if out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)

    def wait(self) -> None:
        self._stream.synchronize()

    def mark(self) -> Work:
        return self._stream.record_event().synchronize

    def capture(self, work: Work, pinned: object) -> Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.current_blas_handle()  # Each thread has its own, which no capture can create.
        with self._capture_lock:
            # Freeing a graph or its memory would spoil a capture, so that is done only here.
            if not all(each[0]() for each in self._graphs[1:]):
                self.wait()
                self._graphs[1:] = [each for each in self._graphs[1:] if each[0]()]
            # Graphs run one at a time, so they share their scratch, which the first keeps alive.
            pool = self._graphs[0][1].pool() if self._graphs else None
            # On a stream of its own, since other threads may be queueing on the main one.
            with torch.cuda.stream(self._capturing):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work()
                except BaseException:
                    with suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
            self._graphs.append((weakref.ref(replay := partial(graph.replay)), graph, pinned))
        return replay

    @contextmanager
    def timed(self, stopwatches: list[Callable[[], float]]) -> Iterator[None]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        stopwatches.append(lambda: start.elapsed_time(end) / 1e3)


def open_gpu(index: int) -> Gpu:
    return Gpu() if IS_INTERPRETED else RealGpu(index)
