"""Runs the CPU's kernels on tensors that touch a page which cannot be read or written.

It is a program of its own, since a stray access ends the process. Arguments: target, seeds.
"""

import ctypes
import math
import mmap
import resource
import sys
from dataclasses import replace

import numpy as np
from support.targets import ALL_TARGETS

from oploom import Quantized, Tensor, compile, ops
from oploom.devices.cpu import CpuDevice
from oploom.testing import assert_close
from oploom.testing.cases import CASES, Draw

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
PAGE = mmap.PAGESIZE
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced_array(shape, dtype, at_end):
    size = math.prod(shape) * dtype.itemsize
    inside = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * PAGE), np.uint8)
    for fence in (0, PAGE + inside):
        assert mprotect(memory.ctypes.data + fence, PAGE, 0) == 0
    start = PAGE + (inside - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def fenced(data, at_end):
    if isinstance(data, list):
        return [fenced(each, at_end) for each in data]
    if isinstance(data, Quantized):
        return replace(data, codes=fenced(data.codes, at_end), scales=fenced(data.scales, at_end))
    if data is None:
        return None
    source = data if isinstance(data, Tensor) else Tensor.copy(data)
    tensor = Tensor(fenced_array(source.capacity, source.dtype, at_end), described=source.type)
    tensor.fill_from(source)
    return tensor


def check(plan, inputs, at_end):
    fenced_inputs, ordinary = fenced(inputs, at_end), Tensor.empty
    expected = plan(*inputs)
    # That is where a plan gets its outputs.
    Tensor.empty = lambda *arguments: fenced(ordinary(*arguments), at_end)
    assert_close(plan(*fenced_inputs), expected)
    Tensor.empty = ordinary


def uses(device, seeds):
    for seed in seeds:
        for case in CASES.values():
            op, inputs = case(Draw.seeded(seed))
            yield seed, compile(op, device), inputs
            op, (first, *others) = case(Draw.seeded(seed))
            if isinstance(first, np.ndarray):  # Room makes it larger than the other operands.
                roomy = Tensor.copy(first).reserve(len(first) + 3, axis=0)
                yield seed, compile(op, device), [roomy, *others]
    for seed in seeds:
        d = Draw.seeded(seed)
        weights = fenced([d.floats(37, 100), d.floats(37)], at_end=True)
        constants = dict(zip(["weight", "bias"], weights, strict=True))
        quant = ("none", "int8")[seed % 2]
        yield seed, compile(ops.Linear(), device, constants, quant), [d.floats(d.size(), 100)]
        cache, x = device.allocate(device.cache_type(2, 1, 42)), d.floats(70, 1, 42)
        addresses = [np.arange(58, 128), np.zeros(70, np.int32), np.array([[0, 1]])]
        yield seed, compile(ops.CacheWrite(), device), [cache, x, x, *addresses]
        yield seed, compile(ops.PagedAttention(), device), [cache, x, *addresses]


if __name__ == "__main__":
    target = next((each for each in ALL_TARGETS if each.name == sys.argv[1]), None)
    for seed, plan, inputs in uses(CpuDevice(2, target), [int(n) for n in sys.argv[2:]]):
        print(plan.operation, "seed", seed, flush=True)
        check(plan, inputs, at_end=seed % 4 != 3)
    print("All within bounds.")
