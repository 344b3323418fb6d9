"""A device that cross-compiles its kernels for Arm, and runs them under qemu.

Each call of a segment is one process. The memory that the slots point to is copied to a file, which
a small traced program maps. That program runs the thread pool's own loops, and what they wrote is
copied back.
"""

import ctypes
import itertools
import os
import shutil
import subprocess
import tempfile
from dataclasses import replace
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import xxhash
from llvmlite import ir

from oploom.devices.cpu import CpuDevice
from oploom.devices.cpu.device import _arguments, _is_native
from oploom.devices.cpu.dispatch import APART, Board, Stage, _Thread
from oploom.devices.cpu.jit import loader
from oploom.devices.cpu.jit.flow import loop, when
from oploom.devices.cpu.jit.maths import round_up
from oploom.devices.cpu.jit.memory import Pointer
from oploom.devices.cpu.jit.values import I64, Value, builder, intrinsic, ir_type, maximum, traced
from oploom.devices.cpu.kernel import emitter, signature_of
from oploom.devices.cpu.targets import TARGETS
from oploom.errors import TensorError
from oploom.runtime import Device
from oploom.runtime.numpy_device import run_numpy
from oploom.tensor import Tensor

TRIPLE = "aarch64-unknown-linux-gnu"
# The oldest cores that each target is for: qemu refuses the instructions that they lack.
CORES = {"neon": "cortex-a76", "generic": "cortex-a53"}

_QEMU, _LINKER, _SYMBOLS = "qemu-aarch64", "aarch64-linux-gnu-ld", "aarch64-linux-gnu-nm"
_ROOT = Path("/usr/aarch64-linux-gnu")
_LIBC = _ROOT / "lib/libc.so.6"

_IS_INSTALLED = shutil.which(_QEMU) and shutil.which(_LINKER) and _LIBC.exists()

needs_qemu = pytest.mark.skipif(
    not _IS_INSTALLED and not os.environ.get("CI"),
    reason="needs Debian's qemu-user, binutils-aarch64-linux-gnu and libc6-arm64-cross",
)

_BASE = 1 << 36  # Where the program maps the file.
_PAGE = 4096
_SECONDS_PER_TICK = 16e-9  # qemu's counter runs at 62.5 MHz on these cores.
_READ_AND_WRITE, _SHARED_AND_FIXED, _SEEK_END = 0x3, 0x11, 2


class _Header(IntEnum):
    """The first words of the file."""

    BOARD = 0
    RECORDS = 1
    STAGES = 2
    CLOCK = 3
    RAN = 4


class QemuDevice(CpuDevice):
    """`target` is "neon" or "generic"."""

    def __init__(self, threads=1, target="neon"):
        super().__init__(threads, replace(TARGETS[target], name=f"{target}-qemu", triple=TRIPLE))
        self.core = CORES[target]

    def bind(self, contexts):
        parts = [
            (_Segment if is_native else Device.bind)(self, list(run))
            for is_native, run in itertools.groupby(contexts, _is_native)
        ]

        def run_all(seconds):
            for part in parts:
                part(seconds)

        return run_all


class _Segment:
    def __init__(self, device, contexts):
        self._device, self._contexts = device, contexts
        kernels = [
            (node.operator, signature_of([*node.inputs, *node.outputs]))
            for node in (context.node for context in contexts)
        ]
        objects = [_compile(*kernel, device.target) for kernel in kernels]
        distinct = tuple(dict.fromkeys(objects))
        self._kernel_numbers = [distinct.index(each) for each in objects]
        self._program = _link(distinct, device.target)

    def __call__(self, seconds):
        device, stages = self._device, len(self._contexts)
        image = _Image(_arrays_of(self._contexts))
        board = np.zeros(Board.RANGES + device.threads * APART, np.int64)
        board[[Board.THREADS, Board.ACTIVE]] = device.threads, 1
        records = np.zeros((stages, len(Stage)), np.int64)
        records[:, Stage.COUNT] = self._kernel_numbers  # The program puts the addresses there.
        leader, batch = None, None
        for record, context in zip(records, self._contexts, strict=True):
            if context.node.batch is None or context.node.batch is not batch:
                leader, batch = record, context.node.batch
            leader[Stage.SIZE] += 1
            words = [ctypes.c_int64.from_address(slot).value for slot in _arguments(context)]
            slots = image.add([image.translate(word) for word in words])
            record[Stage.ARGUMENTS] = image.add(slots + 8 * np.arange(len(words)))
        clock = image.add([0] * (stages + 1))
        image.header[: _Header.RAN] = image.add(board), image.add(records), stages, clock

        image.run([_QEMU, "-cpu", device.core, "-L", _ROOT, self._program])
        if (ran := image.header[_Header.RAN]) < stages:
            run_numpy(self._contexts[ran])
            raise TensorError(f"{self._contexts[ran].kernel} refused its inputs.")
        if seconds is not None:
            ticks = np.diff(image.words(clock, stages + 1))
            seconds += (ticks * _SECONDS_PER_TICK).tolist()


def _arrays_of(contexts):
    slots = {slot for context in contexts for slot in (*context.inputs, *context.outputs)}
    tensors = [Tensor(s.value) if isinstance(s.value, np.ndarray) else s.value for s in slots]
    return [each.host_bytes() for each in tensors if isinstance(each, Tensor)]


class _Image:
    """The program's memory. Arrays that overlap here overlap there, and keep their alignment."""

    def __init__(self, arrays):
        self._arrays = [array for array in arrays if array.size]
        self._bytes = bytearray(8 * len(_Header))
        self.header = np.zeros(len(_Header), np.int64)
        stretches = []
        for start, size in sorted((array.ctypes.data, array.size) for array in self._arrays):
            if not stretches or start > stretches[-1][1]:
                stretches.append([start, start])
            stretches[-1][1] = max(stretches[-1][1], start + size)
        self._moves = [
            (start, stop, self._append(ctypes.string_at(start, stop - start), start % _PAGE, _PAGE))
            for start, stop in stretches
        ]

    def translate(self, word):
        """Where an address in one of the arrays has gone. Any other word stays as it is."""
        return next((to + word - a for a, b, to in self._moves if a <= word < b), word)

    def add(self, words):
        return self._append(np.asarray(words, np.int64).tobytes(), 0, 8 * APART)

    def words(self, address, count):
        return np.frombuffer(self._bytes, np.int64, count, address - _BASE)

    def run(self, command):
        self._bytes[: self.header.nbytes] = self.header.tobytes()
        with tempfile.TemporaryFile() as file:
            file.write(self._bytes)
            file.seek(0)
            subprocess.run(command, stdin=file, check=True, timeout=120)
            file.seek(0)
            self._bytes = file.read()
        self.header = self.words(_BASE, len(_Header))
        for array in self._arrays:
            if array.flags.writeable:
                offset = self.translate(array.ctypes.data) - _BASE
                array[:] = np.frombuffer(self._bytes, np.uint8, array.size, offset)

    def _append(self, data, remainder, unit):
        self._bytes += bytes((remainder - len(self._bytes)) % unit) + data
        return _BASE + len(self._bytes) - len(data)


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="oploom-qemu-")


def _object_file(description, target, emit):
    """The file's stem is the prefix of its functions."""
    prefix = f"oploom_{xxhash.xxh3_64_hexdigest(f'{description} {target}'.encode())}_"
    path = Path(_folder().name, f"{prefix}.o")
    path.write_bytes(loader.object_code(target, emit, prefix))
    return path


def _self_contained(path):
    needed = subprocess.check_output([_SYMBOLS, "--undefined-only", path], text=True)
    assert not needed, f"The code calls a library: {needed}"
    return path


@cache
def _compile(kernel, signature, target):
    description = f"{type(kernel)} {kernel} {signature}"
    return _self_contained(_object_file(description, target, emitter(kernel, signature, target)))


@cache
def _loops(target):
    return _self_contained(_object_file("loops", target, loops_emitter(target)))


def loops_emitter(target):
    def emit(module):
        module.define("lead", 4, lambda board, *rest: _Thread(target, board, 0).lead(*rest))
        module.define("work", 2, lambda board, thread: _Thread(target, board, thread).work())

    return emit


@cache
def _link(kernels, target):
    loops = _loops(target)
    main = _object_file(kernels, target, lambda module: _emit_program(module, kernels, loops.stem))
    program, interpreter = main.with_suffix(""), "/lib/ld-linux-aarch64.so.1"
    options = ["-o", program, "-e", f"{main.stem}start", "-dynamic-linker", interpreter]
    subprocess.run([_LINKER, *options, main, loops, *kernels, _LIBC], check=True)
    return program


def _emit_program(module, kernels, loops):
    def header():
        return Pointer.at(traced(_BASE), I64)

    def address(name, arity):
        kind = ir.FunctionType(ir_type(I64), [ir_type(I64)] * arity)
        function = module.ir.globals.get(name) or ir.Function(module.ir, kind, name)
        return Value(builder().ptrtoint(function, ir_type(I64)), I64)

    def start():
        size = _call("lseek", 0, 0, _SEEK_END)
        _call("mmap", _BASE, size, _READ_AND_WRITE, _SHARED_AND_FIXED, 0, 0)
        board, records, stages, clock = (header()[word] for word in range(_Header.RAN))
        scratch_bytes = traced(_PAGE)
        for kernel in kernels:
            scratch_bytes = maximum(scratch_bytes, _call(f"{kernel.stem}scratch_bytes"))
        with loop(stages) as stage:
            record = Pointer.at(records, I64) + stage * len(Stage)
            number = record[Stage.COUNT]
            for i, kernel in enumerate(kernels):
                with when(number.eq(i)):
                    record[Stage.COUNT] = address(f"{kernel.stem}count", 1)
                    record[Stage.TASK] = address(f"{kernel.stem}task", 3)

        words = Pointer.at(board, I64)
        threads, scratch_bytes = words[Board.THREADS], round_up(scratch_bytes, _PAGE)
        words[Board.SCRATCH] = _call("aligned_alloc", _PAGE, threads * scratch_bytes)
        words[Board.SCRATCH_BYTES] = scratch_bytes
        words[Board.YIELD] = address(give_way.name, 0)
        with loop(1, threads) as thread:
            _call("pthread_create", _call("malloc", 8), 0, address(work.name, 1), thread)
        header()[_Header.RAN] = _call(f"{loops}lead", board, records, stages, clock)
        _call("_exit", 0)

    module.define("give_way", 0, lambda: _call("sched_yield"))
    module.define("work", 1, lambda thread: _call(f"{loops}work", header()[_Header.BOARD], thread))
    give_way, work = (function for function in module.ir.functions if not function.is_declaration)
    module.define("start", 0, start)


def _call(name, *arguments):
    return intrinsic(name, I64, 1, *map(traced, arguments))
