"""Compiles, without a GPU, every kernel that the CUDA device would launch, and lists them as JSON.

    STREAMS="1 64" python cuda_compiler.py CAPABILITY WORK...

It is a program because Triton decides on import whether to interpret.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

import oploom
from oploom.devices.cuda import device as device_module
from oploom.devices.cuda.gpu import Gpu
from oploom.engine.options import Options
from oploom.engine.runner import Runner
from oploom.engine.sampling import Choices, Chooser, Sampler
from oploom.engine.scheduler import Chunk
from oploom.formats import Checkpoint
from oploom.runtime import Executor
from oploom.tensor import BFLOAT16, FLOAT32, UINT8, Encoded, Tensor, TensorType
from oploom.tensor.encodings import BLOCK_SIZES, row_bytes
from oploom.testing.cases import CASES, Draw
from oploom.testing.shapes import LLAMA_8B, weight_shapes

# The processors and the shared memory of an A100 and of an H100. 86 is what most cards have.
CARDS = {80: (108, 163 << 10), 86: (82, 99 << 10), 90: (132, 227 << 10)}

STREAMS = [int(count) for count in os.environ.get("STREAMS", "1 64").split()]


class Driver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiler(Gpu):
    total_bytes = 80 << 30

    def __init__(self, capability):
        super().__init__()
        self.capability = divmod(capability, 10)
        self.processors, self.shared_bytes = CARDS[capability]
        self.kernels = {}

    def launch(self, kernel, grid, *arguments, **options):
        assert all(size < 1 << 16 for size in grid[1:])
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        self.kernels[compiled.hash] = compiled

    def product(self, x, weight, out):
        pass


def describe(compiled, limit):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    sizes = {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared}
    constants = re.sub(r"constexpr|[][]", "", str([*compiled.src.constants.values()]))
    return {"name": compiled.name, "limit": limit, **sizes, "constants": constants}


def compile_model(device, work):
    """`work` is a quant, a float type or an encoding. Memory is reserved but never touched."""
    config = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 8192}
    is_quant = work in device.quants

    def weight(shape):
        if work not in BLOCK_SIZES or len(shape) == 1:
            return Tensor.empty(TensorType(shape, work if "float" in work else BFLOAT16), device)
        data = TensorType((shape[0], row_bytes(work, shape[1])), UINT8)
        return Encoded(Tensor.empty(data, device), work, shape[1])

    weights = {name: weight(shape) for name, shape in weight_shapes(config).items()}
    checkpoint = Checkpoint(work, Path(), config, {}, frozenset(), weights, work)
    quant = work if is_quant else "stored"
    runner = Runner(checkpoint, quant=quant, device=device, cache_tokens=4096, context=4096)
    pages = list(range(64))
    runner.step([Chunk([0] * 4096, 0, pages, 1)])
    for streams in STREAMS:
        runner.step([Chunk([0], 100, pages, 1)] * streams)
    choices = Choices()
    Sampler(Options(), [0]).add_choices(choices, 0)
    logits = Tensor.empty(TensorType((1, LLAMA_8B["vocab_size"]), FLOAT32), device)
    Chooser(Executor([device]), logits).choose(1, choices)


def compile_operators(device):
    for seed, case in enumerate(CASES.values()):
        op, inputs = case(Draw.seeded(seed))
        oploom.compile(op, device)(*inputs)


def main(capability, *works):
    gpu = Compiler(int(capability))
    triton.runtime.driver.set_active(Driver(int(capability)))
    device_module.open_gpu = lambda index: gpu
    device_module.self_check = lambda device: None
    device = device_module.CudaDevice()
    # Nothing is computed, so nothing is worth copying.
    device.copy_from_host = device.copy_to_host = lambda *arguments: None
    with np.errstate(all="ignore"):
        for work in works:
            compile_operators(device) if work == "operators" else compile_model(device, work)
    print(json.dumps([describe(each, gpu.shared_bytes) for each in gpu.kernels.values()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
