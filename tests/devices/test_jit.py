"""The tracing layer's maths, the targets' instructions and the cache of object code."""

import re
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.targets import every_target

import oploom
from oploom import ops
from oploom.devices.cpu import CpuDevice
from oploom.devices.cpu.jit import loader, maths
from oploom.devices.cpu.kernel import Kernel, emitter
from oploom.devices.cpu.kernels.block_matmul import BlockMatmul
from oploom.devices.cpu.kernels.linear_layout import Columns
from oploom.devices.cpu.kernels.matmul import PackedMatmul
from oploom.devices.cpu.lowering import Settings
from oploom.devices.cpu.lowering.linear import choose_strip
from oploom.devices.cpu.targets import TARGETS
from oploom.errors import DeviceError
from oploom.tensor import BFLOAT16, FLOAT32, UINT8, TensorType
from oploom.tensor.encodings import ENCODINGS

FUNCTIONS = {
    "same": lambda x: x,
    "exp2": maths.exp2,
    "cos": lambda x: maths.cos_sin(x)[0],
    "sin": lambda x: maths.cos_sin(x)[1],
}


@dataclass(frozen=True)
class Apply(Kernel):
    function: str
    dtype: type = np.float32

    def infer_shape(self, x):
        return TensorType(x.shape, np.dtype(self.dtype))

    def task_count(self, x, out):
        return x.length

    def task(self, index, scratch, target, x, out):
        out.row(index).store(0, FUNCTIONS[self.function](x.row(index).load()))


def apply(target, kernel, x):
    return np.asarray(oploom.run(kernel, x.reshape(-1, 16), device=CpuDevice(1, target))).ravel()


@every_target
@pytest.mark.parametrize("half", [np.float16, bfloat16])
@np.errstate(all="ignore")
def test_halves_convert_as_numpy_does(target, half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(apply(target, Apply("same"), every), wide)
    ties = wide / 2 + np.roll(wide, 1) / 2
    noise = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32).view(np.float32)
    x = np.concatenate([wide, ties, noise, np.full(16, 65520, np.float32)])
    got = apply(target, Apply("same", half), x)
    np.testing.assert_array_equal(got.astype(np.float32), x.astype(half).astype(np.float32))


@every_target
def test_exp2_cos_and_sin_have_float32_precision(target):
    x = np.linspace(-120, 120, 4096, dtype=np.float32)
    np.testing.assert_allclose(apply(target, Apply("exp2"), x), np.exp2(x), rtol=5e-7)
    edges = np.float32([-np.inf, -500, 0, 500, np.inf, np.nan, 1, 2] * 2)
    expected = [0, 0, 1, np.inf, np.inf, np.nan, 2, 4] * 2
    np.testing.assert_array_equal(apply(target, Apply("exp2"), edges), expected)
    angles = np.concatenate([x, x * 1e5])
    for name in ("cos", "sin"):
        exact = getattr(np, name)(angles.astype(np.float64))
        np.testing.assert_allclose(apply(target, Apply(name), angles), exact, atol=2e-7)


def inner_loops(target, weights, instruction):
    """`weights` is a quant or an encoding."""
    encoding = weights if weights in ENCODINGS else None
    settings = Settings(target, "stored" if encoding else weights)
    strip = choose_strip(settings, TensorType((2048, 2048), BFLOAT16), encoding, biased=False)
    depth, kind = strip.depth, BlockMatmul if encoding else PackedMatmul
    kernel = kind(strip, Columns((2048,), gated=False), residual=False)
    signature = (
        (UINT8, depth.activations_type(1).shape[1:]),
        (UINT8, strip.weights_type(32).shape[1:]),
        (FLOAT32, (2048,)),
    )
    text = loader.assembly(target, emitter(kernel, signature, target))
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", text, re.MULTILINE)
    return [body for _, body in blocks if instruction in body]


@pytest.mark.parametrize(
    ("name", "weights", "instruction", "count", "spills"),
    [
        ("avx512", "int8", "vpdpbusd", 24, 0),
        ("avx512bf16", "none", "vdpbf16ps", 24, 0),
        ("avx512", "none", "vfmadd231ps", 24, 0),
        ("avxvnni", "int8", "vpdpbusd", 12, 0),
        ("avx512", "Q4_K", "vpdpbusd", 128, 0),
        ("avxvnni", "IQ4_XS", "vpdpbusd", 64, 0),
        ("avx2", "Q4_0", "vpmaddubsw", 64, 0),
        ("avx2", "int8", "vpmaddubsw", 24, 1),  # Measured faster than a smaller tile with none.
    ],
)
def test_register_tiles_compile_to_their_instruction_and_fit_the_registers(
    name, weights, instruction, count, spills
):
    target = replace(TARGETS[name], triple="x86_64-unknown-linux-gnu")
    widest = [b for b in inner_loops(target, weights, instruction) if b.count(instruction) == count]
    assert widest
    for body in widest:
        assert len(re.findall(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", body)) <= spills


def test_the_target_can_be_chosen_by_the_environment(monkeypatch):
    monkeypatch.setenv("OPLOOM_CPU_TARGET", "generic")
    assert CpuDevice().target.name == "generic"
    monkeypatch.setenv("OPLOOM_CPU_TARGET", "z80")
    with pytest.raises(DeviceError, match=r"z80.*generic"):
        oploom.run(ops.Silu(), np.zeros(3, np.float32))


def test_object_code_is_reused_and_rebuilt_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("OPLOOM_CACHE", str(tmp_path))
    program = (
        "import numpy, oploom, sys; from oploom.devices.cpu.jit import loader\n"
        "if sys.argv[1:]: loader.optimized = None\n"
        "print(numpy.asarray(oploom.run(oploom.ops.Mul(3), numpy.float32([2]))))"
    )

    def run(*compiler_is_off):
        return subprocess.check_output([sys.executable, "-c", program, *compiler_is_off], text=True)

    assert run() == run("off") == "[6.]\n"
    for entry in tmp_path.iterdir():
        entry.write_bytes(b"\xcc" * 100 + entry.read_bytes()[100:])
    assert run() == "[6.]\n"
