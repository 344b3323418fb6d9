"""Compiles traced modules, keeps their object code on disk, and loads it into this process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import llvmlite
import xxhash
from llvmlite import binding

from oploom import ops
from oploom.devices.cpu.jit.flow import Module
from oploom.devices.cpu.targets import Target
from oploom.errors import DeviceError
from oploom.host import disk_cache
from oploom.host.locks import ForkSafeLock

_lock = ForkSafeLock()
_loaded: set[str] = set()
_users: list[int] = []
"""The id of the process whose thread is inside LLVM, once for each nested use."""


@contextmanager
def _using_llvm() -> Iterator[None]:
    with _lock:
        if _users and _users[0] != os.getpid():
            raise DeviceError(
                "This process was forked while another thread was compiling kernels, so it cannot "
                "compile or load any. Fork before or after loading, or spawn processes instead."
            )
        try:
            _users.append(os.getpid())
            yield
        finally:
            _users.pop()


def load(
    description: str, target: Target, emit: Callable[[Module], None], label: str
) -> Callable[[str], int]:
    """A map from the names that `emit` defines to their addresses. The code is never unloaded.

    `description` must hold all that `emit` depends on, apart from oploom's own source.
    """
    with _using_llvm():
        versions = llvmlite.__version__, binding.llvm_version_info, binding.get_process_triple()
    key = f"{description} {target} {source_digest()} {versions}"
    prefix = f"oploom_{xxhash.xxh3_128_hexdigest(key.encode())}_"

    def produce() -> list[bytes]:
        return [object_code(target, emit, prefix)]

    def address(name: str) -> int:
        with _using_llvm():
            return int(_engine().get_function_address(prefix + name))

    with _using_llvm():
        if prefix not in _loaded:
            code = disk_cache.fetch("kernels", key, f"{label} for {target.name}", produce)
            _engine().add_object_file(binding.ObjectFileRef.from_data(bytes(code)))
            _engine().finalize_object()
            _loaded.add(prefix)
    return address


def object_code(target: Target, emit: Callable[[Module], None], prefix: str) -> bytes:
    """An object file for any target, whether or not this CPU could run it."""
    with _using_llvm():
        return bytes(_machine(target).emit_object(optimized(target, emit, prefix)))


def assembly(target: Target, emit: Callable[[Module], None]) -> str:
    """The same code as text."""
    with _using_llvm():
        return str(_machine(target).emit_assembly(optimized(target, emit, "")))


def optimized(target: Target, emit: Callable[[Module], None], prefix: str) -> binding.ModuleRef:
    traced = Module(prefix, target.converts_half)
    emit(traced)
    machine = _machine(target)
    if not (target.architecture == "x86_64" and "linux" in machine.triple):
        # LLVM turns loops into calls of memset and its like, which the JIT may fail to find.
        for function in traced.ir.functions:
            set.add(function.attributes, '"no-builtins"')  # llvmlite's own `add` refuses it.
    module = binding.parse_assembly(str(traced.ir))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are vectorized and unrolled as they are written.
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


@cache
def source_digest() -> str:
    """Changes with any edit to the CPU device, or to the operators whose constants it uses."""
    folders = Path(__file__).parents[1], Path(ops.__file__).parent
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in paths))


@cache
def _machine(target: Target) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = ",".join([*(f"+{name}" for name in target.features), *target.tuning])
    kind = binding.Target.from_triple(target.triple or binding.get_process_triple())
    return kind.create_target_machine(target.cpu, features, opt=3, jit=True)


@cache
def _engine() -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        jit=True
    )
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
