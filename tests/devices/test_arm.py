"""Arm: its kernels run under qemu, and their assembly is read for each operating system."""

import ctypes
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from devices.test_blocks import floats
from devices.test_jit import Apply
from devices.test_linear import ROWS, normal, relative_errors
from devices.test_paged_attention import Layer
from devices.test_pool import CountVisits
from llvmlite import binding
from ml_dtypes import bfloat16
from support.blocks import random_matrix
from support.checkpoints import VOCAB_SIZE, transformers_logits
from support.qemu import CORES, TRIPLE, QemuDevice, loops_emitter, needs_qemu
from support.targets import ALL_TARGETS

import oploom
from oploom import GraphBuilder, ops
from oploom.devices.cpu import CpuDevice
from oploom.devices.cpu.jit import loader
from oploom.devices.cpu.kernel import emitter, signature_of
from oploom.devices.cpu.targets import TARGETS, supported_targets
from oploom.errors import TensorError
from oploom.runtime.numpy_device import NumpyDevice

NEON = replace(TARGETS["neon"], triple=TRIPLE)
# llvmlite's JIT uses ELF on Windows.
OTHER_SYSTEMS = ["arm64-apple-darwin", "aarch64-pc-windows-msvc-elf"]

arm_targets = pytest.mark.parametrize("target", CORES)


def assert_same_bits_as_x86(got, compute):
    """Arm always fuses multiply-adds, so x86 agrees to the bit where it does too."""
    twin = next(
        target
        for target in ALL_TARGETS
        if target.name.startswith("avx512") and not target.bfloat16_pairs
    )
    expected = compute(CpuDevice(2, twin))
    if "fma" in twin.features:
        np.testing.assert_array_equal(got, expected)
    else:
        np.testing.assert_allclose(got, expected, atol=0.05)


def linear(device, x, weight, quant):
    return np.asarray(oploom.compile(ops.Linear(), device, {"weight": weight}, quant, dims=ROWS)(x))


@needs_qemu
@arm_targets
def test_int8_linear_is_within_rounding_noise_in_every_tile(target):
    x, weight = normal(0, 53, 1344), normal(1, 70, 1344)
    x[0, 7], x[1] = 1e7, -1
    plan = oploom.compile(
        ops.Linear(), QemuDevice(1, target), {"weight": weight}, "int8", dims=ROWS
    )
    whole = np.asarray(plan(x))
    assert relative_errors(whole, x, weight).max() < 0.002
    assert_same_bits_as_x86(whole, lambda device: linear(device, x, weight, "int8"))
    for rows in range(8):
        np.testing.assert_array_equal(plan(x[:rows]), whole[:rows])


@needs_qemu
@pytest.mark.parametrize("name", ["Q8_0", "IQ4_XS", "Q5_K"])
def test_blocks_are_within_rounding_noise_in_every_tile(name):
    x, weight = normal(0, 11, 512), random_matrix(name, 70, 512)
    whole = linear(QemuDevice(), x, weight, "stored")
    assert relative_errors(whole, x, floats(weight)).max() < 0.002
    for rows in range(1, 6):
        np.testing.assert_array_equal(
            linear(QemuDevice(), x[:rows], weight, "stored"), whole[:rows]
        )


@needs_qemu
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_stored_precision_is_exact_on_small_integers(dtype):
    random = np.random.default_rng(0)
    x = random.integers(-8, 9, (53, 300)).astype(np.float32)
    weight = random.integers(-8, 9, (70, 300)).astype(dtype)
    got = linear(QemuDevice(), x, weight, "none")
    np.testing.assert_array_equal(got, x @ weight.astype(np.float32).T)


@needs_qemu
@pytest.mark.parametrize("half", [np.float16, bfloat16])
@np.errstate(all="ignore")
def test_halves_convert_as_numpy_does(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half).reshape(-1, 16)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(oploom.run(Apply("same"), every, device=QemuDevice()), wide)
    ties = wide / 2 + np.roll(wide, 1) / 2
    got = np.asarray(oploom.run(Apply("same", half), ties, device=QemuDevice()))
    np.testing.assert_array_equal(got.astype(np.float32), ties.astype(half).astype(np.float32))


@needs_qemu
@pytest.mark.parametrize(("target", "shape"), [("neon", (6, 2, 64)), ("generic", (2, 2, 42, 9))])
def test_attention_matches_the_reference_with_the_same_bits_in_any_chunks(target, shape):
    chunks = (0, 0, 270), (1, 0, 9)
    whole = Layer(QemuDevice(1, target), *shape).step(*chunks)
    np.testing.assert_allclose(whole, Layer(NumpyDevice(), *shape).step(*chunks), atol=2e-3)
    assert_same_bits_as_x86(whole, lambda device: Layer(device, *shape).step(*chunks))

    layer = Layer(QemuDevice(2, target), *shape)
    for start, stop in (0, 1), (1, 262), (262, 269), (269, 270):
        np.testing.assert_array_equal(layer.step((0, start, stop)), whole[start:stop])


@needs_qemu
def test_a_bad_address_stops_the_plan():
    layer = Layer(QemuDevice(), 6, 2, 64)
    layer.table[0, 0] = 24
    with pytest.raises(TensorError, match="page"):
        layer.step((0, 0, 1))
    assert not layer.cache.any()


@needs_qemu
@pytest.mark.parametrize(("quant", "mean_error"), [("int8", 0.03), ("none", 1e-3)])
def test_llama_matches_transformers_and_x86(tiny_llama, quant, mean_error):
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=70).tolist()

    def logits(device):
        with oploom.load(tiny_llama, device=device, quant=quant, context=128) as model:
            return model.logits(tokens)

    got = logits(QemuDevice(2))
    assert np.abs(got - transformers_logits(tiny_llama, tokens)).mean() < mean_error
    assert_same_bits_as_x86(got, logits)


@needs_qemu
@pytest.mark.parametrize("threads", [1, 3])
def test_the_pool_runs_every_task_once(threads):
    g = GraphBuilder("count", ["counts"], ["counts"])
    for _ in range(100):
        g.add(CountVisits(), ["counts"], ["counts"])
    counts = np.zeros((1000, 1), np.int64)
    oploom.run(g.build(), counts, device=QemuDevice(threads, "generic"))
    assert (counts == 100).all()


class Listing(CpuDevice):
    """Runs nothing, but notes each kernel that it is given."""

    def __init__(self, target):
        super().__init__(1, target)
        self.kernels = {}

    def bind(self, contexts):
        for node in (context.node for context in contexts):
            self.kernels[node.operator, signature_of([*node.inputs, *node.outputs])] = None
        return lambda seconds: None

    def assembly(self):
        emitters = (emitter(*kernel, self.target) for kernel in self.kernels)
        return "".join(loader.assembly(self.target, emit) for emit in emitters)


def inner_loops(text, instruction):
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:b\.\w+\t|cbnz\t\w+, )\1$", text, re.M)
    return [body for _, body in loops if f"\t{instruction}" in body]


@pytest.mark.parametrize(
    ("work", "instruction", "count"),
    [
        (
            lambda device: linear(device, normal(0, 1, 2048), normal(1, 64, 2048), "int8"),
            "sdot",
            24,
        ),
        (
            lambda device: linear(
                device, normal(0, 1, 512), normal(1, 64, 512, dtype=bfloat16), "none"
            ),
            "fmla",
            24,
        ),
        (lambda device: Layer(device, 6, 2, 64).step((0, 0, 1)), "smlal", 48),
    ],
    ids=["int8", "bfloat16", "attention"],
)
def test_register_tiles_multiply_by_element_and_fit_the_registers(work, instruction, count):
    work(device := Listing(NEON))
    by_element = re.compile(rf"\t{instruction}2?\t.*\]$", re.M)
    tiles = [
        body for body in inner_loops(device.assembly(), instruction) if by_element.search(body)
    ]
    assert max(len(by_element.findall(body)) for body in tiles) == count
    assert not any("[sp" in body for body in tiles)


@pytest.mark.parametrize(
    "target",
    [
        *(replace(NEON, triple=triple) for triple in OTHER_SYSTEMS),
        replace(TARGETS["avx2"], triple="x86_64-pc-windows-msvc-elf"),
    ],
    ids=lambda target: target.triple,
)
def test_a_model_calls_no_library(tiny_llama, target, monkeypatch):
    """Such as memset, or the stack probe that Windows wants for a large frame."""
    monkeypatch.setenv("OPLOOM_CACHE_GB", "0")  # No weights are really packed.
    device = Listing(replace(target, name="listing"))
    oploom.load(tiny_llama, device=device).close()
    assert len(device.kernels) > 10
    assert not re.findall(r"^\t(?:bl|blr|callq?)\t.*", device.assembly(), re.M)


@pytest.mark.parametrize("triple", [TRIPLE, *OTHER_SYSTEMS])
def test_the_pool_reads_a_counter_that_needs_no_privilege(triple):
    target = replace(TARGETS["generic"], triple=triple)
    text = loader.assembly(target, loops_emitter(target))
    assert set(re.findall(r"\tmrs\t\w+, (\w+)", text)) == {"CNTVCT_EL0"}
    assert "\tbl\t" not in text  # Atomics are in line.


@pytest.mark.parametrize(
    ("system", "triple", "library", "best"),
    [
        ("darwin", "arm64-apple-darwin", {}, "neon"),
        ("linux", TRIPLE, {"getauxval": lambda kind: 0x10119FFF * (kind.value == 16)}, "neon"),
        ("linux", TRIPLE, {"getauxval": lambda kind: 0x887}, "generic"),
        ("win32", "aarch64-pc-windows-msvc", {"IsProcessorFeaturePresent": (43).__eq__}, "neon"),
        ("win32", "aarch64-pc-windows-msvc", {"IsProcessorFeaturePresent": (0).__eq__}, "generic"),
        ("freebsd14", "aarch64-unknown-freebsd", {}, "generic"),
    ],
)
def test_the_system_is_asked_for_the_dot_product(system, triple, library, best):
    functions = SimpleNamespace(**library)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(binding, "get_process_triple", lambda: triple)
        patch.setattr(ctypes, "CDLL", lambda name: functions)
        patch.setattr(ctypes, "windll", SimpleNamespace(kernel32=functions), raising=False)
        names = [target.name for target in supported_targets.__wrapped__()]
    assert names == list(dict.fromkeys([best, "generic"]))
