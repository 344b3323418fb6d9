"""Every kernel must compile for the x86 targets, which this CPU may be unable to run."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.blocks import random_matrix
from support.checkpoints import save_tiny_llama

import oploom
from oploom import ops
from oploom.devices.cpu import CpuDevice
from oploom.devices.cpu.jit import loader
from oploom.devices.cpu.kernel import emitter, signature_of
from oploom.devices.cpu.targets import TARGETS
from oploom.testing import OPERATORS
from oploom.testing.cases import CASES, Draw


class CompileOnly(CpuDevice):
    def __init__(self, target):
        super().__init__(1, replace(target, triple="x86_64-unknown-linux-gnu"))
        self.assembly = {}

    def bind(self, contexts):
        for node in (context.node for context in contexts):
            key = node.operator, signature_of([*node.inputs, *node.outputs])
            if key not in self.assembly:
                self.assembly[key] = loader.assembly(self.target, emitter(*key, self.target))
        return lambda seconds: None


@pytest.mark.parametrize(
    ("name", "instructions"),
    [("avx512bf16", ["vpdpbusd", "vpdpwssd", "vdpbf16ps"]), ("avxvnni", ["vpdpbusd", "vpdpwssd"])],
)
def test_all_kernels_compile_and_call_only_the_c_library(name, instructions, tmp_path, monkeypatch):
    monkeypatch.setenv("OPLOOM_CACHE_GB", "0")  # The weights that it "packs" are not real.
    device = CompileOnly(TARGETS[name])
    for seed, operator in enumerate(OPERATORS):
        op, inputs = CASES[operator](Draw.seeded(seed))
        oploom.compile(op, device).prepare(*inputs)
    folder = save_tiny_llama(tmp_path, dtype="bfloat16", num_hidden_layers=1)
    for quant in ("int8", "none"):
        oploom.load(folder, device=device, quant=quant).close()
    x = np.ones((1, 256), np.float32)
    for weight in np.ones((8, 256), np.float32), random_matrix("IQ4_NL", 8, 256):
        oploom.compile(ops.Linear(), device, {"weight": weight}, "int4").prepare(x)

    text = "\n".join(device.assembly.values())
    assert all(instruction in text for instruction in instructions)
    assert set(re.findall(r"\$([a-z_]\w+)", text)) <= {"memset", "memcpy", "memmove"}
