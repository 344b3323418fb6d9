"""Every operator on every CPU target, through the suite that device authors use."""

import pytest
from support.qemu import QemuDevice, needs_qemu
from support.targets import ALL_TARGETS, every_target

from oploom.devices.cpu import CpuDevice
from oploom.testing import OPERATORS, check_operator, check_paged

every_operator = pytest.mark.parametrize("name", OPERATORS)


@every_operator
def test_the_default_target_runs_every_use_natively(name):
    assert check_operator(CpuDevice(2), name, range(24)) == 24


@every_operator
@every_target
def test_every_target_conforms(target, name):
    first = 24 + 3 * ALL_TARGETS.index(target)
    assert check_operator(CpuDevice(3, target), name, range(first, first + 3)) == 3


def test_the_paged_operators_conform():
    assert check_paged("cpu") == 4


@needs_qemu
@every_operator
def test_arm_conforms_under_emulation(name):
    assert check_operator(QemuDevice(), name, range(3)) == 3


@pytest.mark.slow
@every_operator
@every_target
def test_many_more_seeds(target, name):
    assert check_operator(CpuDevice(2, target), name, range(100, 160)) == 60
