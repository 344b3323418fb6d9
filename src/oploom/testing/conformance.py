"""Checks a device's operators against their NumPy definitions, on seeded random inputs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oploom.devices import find_device
from oploom.errors import GraphError
from oploom.graph.flatten import leaves
from oploom.runtime import Device, Executor, Plan
from oploom.runtime.numpy_device import NumpyDevice
from oploom.tensor import BFLOAT16, FLOAT16, FLOAT32, Tensor
from oploom.testing.cases import CASES, Draw
from oploom.testing.paged import check_paged

OPERATORS = tuple(CASES)

TOLERANCES = {FLOAT32: 2e-5, FLOAT16: 2e-3, BFLOAT16: 1.6e-2}
"""Of a value, plus the same of the tensor's median size. The halves get two units of rounding."""


def check_operator(device: Device | str, name: str, seeds: Iterable[int] = range(12)) -> int:
    """Raise AssertionError where the device differs. Give the number of uses that it accepted."""
    if name not in CASES:
        raise GraphError(f"The suite has no operator {name!r}, only {', '.join(OPERATORS)}.")
    executor, reference, accepted = Executor([find_device(device)]), Executor([NumpyDevice()]), 0
    for seed in seeds:
        op, inputs = CASES[name](Draw.seeded(seed))
        if not executor.can_run(op, *inputs):
            continue
        accepted += 1
        _, twins = CASES[name](Draw.seeded(seed))
        types = [getattr(each, "shape", each) for each in leaves(inputs)]
        where = f"{op} on {types} of {Draw.seeded(seed).dtype}, seed {seed}"
        got, expected = Plan(op, executor)(*inputs), Plan(op, reference)(*twins)
        assert_close(got, expected, f"The result of {where}")
        ours, theirs = (
            [x for x in leaves(each) if hasattr(x, "shape")] for each in (inputs, twins)
        )
        assert_close(ours, theirs, f"The inputs after {where}")
    return accepted


def check_device(device: Device | str, seeds: Iterable[int] = range(12)) -> dict[str, int]:
    """Check every operator. Give the number of uses that the device accepted of each."""
    chosen = list(seeds)
    accepted = {name: check_operator(device, name, chosen) for name in OPERATORS}
    return accepted | dict.fromkeys(["CacheWrite", "PagedAttention"], check_paged(device, chosen))


def assert_close(got: Any, expected: Any, what: str = "") -> None:
    """Compare tensors, or lists or tuples of them, within the rounding of their dtype."""
    ours, theirs = list(leaves(got)), list(leaves(expected))
    assert len(ours) == len(theirs), f"{what}: {len(ours)} tensors, not {len(theirs)}"
    for mine, truth in zip(map(_on_host, ours), map(_on_host, theirs), strict=True):
        described = [f"{each.dtype}{list(each.shape)}" for each in (mine, truth)]
        assert described[0] == described[1], f"{what}: {described[0]}, not {described[1]}"
        tolerance = TOLERANCES.get(truth.dtype, 0)
        mine, truth = mine.astype(np.float64), truth.astype(np.float64)
        sizes = np.abs(truth[np.isfinite(truth) & (truth != 0)])
        typical = max(float(np.median(sizes)), 1e-3) if sizes.size else 0
        np.testing.assert_allclose(mine, truth, tolerance, tolerance * typical, err_msg=what)


def _on_host(tensor: Any) -> Any:
    return tensor.copied_to(None).numpy() if isinstance(tensor, Tensor) else np.asarray(tensor)
