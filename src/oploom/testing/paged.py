"""Checks the paged operators. Each device has its own cache, so they are checked as a pair."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oploom import ops
from oploom.devices import find_device
from oploom.graph import GraphBuilder
from oploom.runtime import Device, Executor, Plan
from oploom.runtime.numpy_device import NumpyDevice
from oploom.tensor import FLOAT32, Tensor
from oploom.testing.cases import Draw

TOLERANCE = 4e-3
"""For inputs of about one. It allows for a cache of 16-bit numbers."""

_PAGES = 6
_ADDRESSES = ["positions", "sequences", "page_table"]


def check_paged(device: Device | str, seeds: Iterable[int] = range(4)) -> int:
    """Raise AssertionError where the device differs. Give the number of uses that it accepted."""
    accepted = 0
    for seed in seeds:
        if (got := _two_steps(find_device(device), seed)) is not None:
            accepted += 1
            expected: Any = _two_steps(NumpyDevice(), seed)
            what = f"CacheWrite and PagedAttention, seed {seed}"
            np.testing.assert_allclose(got, expected, atol=TOLERANCE, err_msg=what)
    return accepted


def _two_steps(device: Device, seed: int) -> Any:
    """The prompts of two sequences in one batch, then a token more of each."""
    d = Draw(np.random.default_rng(seed), FLOAT32)
    kv_heads, group, size = d.between(1, 2), d.between(1, 3), d.choice(42, 64)
    g = GraphBuilder("paged", ["cache", "q", "k", "v", *_ADDRESSES], ["out"])
    g.add(ops.CacheWrite(), ["cache", "k", "v", *_ADDRESSES], ["cache"])
    g.add(ops.PagedAttention(size**-0.5), ["cache", "q", *_ADDRESSES], ["out"])
    graph, executor = g.build(), Executor([device])
    cache = device.allocate(device.cache_type(2 * _PAGES, kv_heads, size))
    table, lengths = d.random.permutation(2 * _PAGES).reshape(2, _PAGES), [d.size(), d.size()]
    prompts = np.concatenate([np.arange(length) for length in lengths]), np.repeat([0, 1], lengths)
    results = []
    for positions, sequences in prompts, (np.array(lengths), np.arange(2)):
        rows = [d.floats(len(positions), n, size) for n in (kv_heads * group, kv_heads, kv_heads)]
        inputs = [cache, *rows, positions, sequences, table]
        if not executor.can_run(graph, *inputs):
            return None
        out: Tensor = Plan(graph, executor)(*inputs)
        results.append(out.copied_to(None).numpy())
    return np.concatenate(results)
