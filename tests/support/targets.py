"""Every CPU target: those that this CPU has, and the others with their instructions emulated."""

from dataclasses import replace

import pytest

from oploom.devices.cpu.targets import TARGETS, supported_targets


def _emulated(target):
    """The target's tiles and memory layouts, in plain vector code."""
    host = TARGETS["avx2"] if TARGETS["avx2"] in supported_targets() else TARGETS["generic"]
    return replace(
        host,
        name=f"{target.name}-emulated",
        vectors=target.vectors,
        byte_pairs=target.byte_pairs,
        bfloat16_pairs=target.bfloat16_pairs,
        signed_bytes=target.signed_bytes,
    )


ALL_TARGETS = [t if t in supported_targets() else _emulated(t) for t in TARGETS.values()]
every_target = pytest.mark.parametrize("target", ALL_TARGETS, ids=lambda target: target.name)
