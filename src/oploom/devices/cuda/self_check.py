"""Before a device's first plan, a small graph must give what the reference device gives."""

import numpy as np

from oploom import ops
from oploom.errors import DeviceError, OploomError
from oploom.graph import GraphBuilder
from oploom.runtime import Device, Executor, Plan
from oploom.runtime.numpy_device import NumpyDevice
from oploom.tensor import BFLOAT16, FLOAT32, Dim

_TOLERANCE = 0.02


def self_check(device: Device) -> None:
    try:
        error = _largest_error(device)
    except OploomError:
        raise
    except Exception as cause:  # Triton and PyTorch share no narrower base class.
        reason = str(cause).strip().partition("\n")[0]
        raise DeviceError(
            f"{device.name} cannot run a kernel ({type(cause).__name__}: {reason}). Check the "
            'driver, and that Triton finds a C compiler and Python.h, or use device="cpu".'
        ) from cause
    if not error < _TOLERANCE:
        raise DeviceError(
            f"{device.name} gives wrong results: a test graph is {error:.1%} off the reference. "
            'Use device="cpu", or try other versions of the driver, PyTorch and Triton.'
        )


def _largest_error(device: Device) -> float:
    g = GraphBuilder("self-check", ["x", "norm", "weight"], ["y"])
    g.add(ops.RMSNorm(), ["x", "norm"], ["h"])
    g.add(ops.Linear(), ["h", "weight"], ["sums"])
    g.add(ops.Swiglu(), ["sums"], ["y"])
    random = np.random.default_rng(0)
    constants = {
        "norm": random.standard_normal(128, FLOAT32),
        "weight": (random.standard_normal((64, 128)) / 11).astype(BFLOAT16),
    }
    ours, reference = (
        Plan(g.build(), Executor([each]), constants=constants, dims={"x": Dim("rows", 8)})
        for each in (device, NumpyDevice())
    )
    errors = []
    with ours, reference:
        for rows in 1, 5, 6:  # Both products, and then a replay.
            x = random.standard_normal((rows, 128), FLOAT32)
            got, expected = ours(x).numpy(), reference(x).numpy()
            errors.append(np.linalg.norm(got - expected) / np.linalg.norm(expected))
    return float(np.max(errors))
