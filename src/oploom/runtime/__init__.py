"""From graphs to plans: nodes placed on devices, each a kernel with a context of slots."""

from oploom.runtime.context import KernelContext
from oploom.runtime.device import Device, Implementation, Segment
from oploom.runtime.executor import Executor
from oploom.runtime.plan import Plan
from oploom.runtime.slots import Slot

__all__ = ["Device", "Executor", "Implementation", "KernelContext", "Plan", "Segment", "Slot"]
