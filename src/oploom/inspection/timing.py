"""Times one call of a plan, kernel by kernel."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from oploom.graph import Uses
from oploom.inspection.findings import Call, Cost, KernelTime, Work
from oploom.inspection.outline import Group
from oploom.inspection.work import WorkCounter
from oploom.runtime.arguments import collect
from oploom.runtime.plan import Specialized
from oploom.tensor import Tensor


def time_call(
    name: str, ready: Specialized, groups: list[Group], inputs: Sequence[Any], rounds: int
) -> Call:
    program = ready.lowered.program
    tensors: list[Tensor] = []
    for data in inputs:
        collect(data, tensors)
    given = dict(zip(program.inputs, tensors, strict=True))
    counter, changed = WorkCounter(given, ready.lowered.fused), Uses(program).mutated

    def run() -> list[float]:
        """The seconds of each kernel, then of the whole."""
        # Every round must start from the same values, and the caller keeps theirs.
        fresh = [t.copied_to(t.device) if value in changed else t for value, t in given.items()]
        seconds: list[float] = []
        start = time.perf_counter()
        ready.executable.run(fresh, counter.lengths, seconds)
        return [*seconds, time.perf_counter() - start]

    run()  # The first pays for paging memory in, and for calibrating the clock.
    *medians, whole = np.median([run() for _ in range(rounds)], axis=0).tolist()
    seconds_of = dict(zip(program.nodes, medians, strict=True))

    def cost(group: Group) -> Cost:
        by_name: defaultdict[str, float] = defaultdict(float)
        for kernel in group.kernels:
            by_name[kernel.op.name] += seconds_of[kernel]
        work = Work.total([counter.count(*each) for each in group.kernels_of.items()])
        return Cost(tuple(KernelTime(*each) for each in by_name.items()), work)

    sizes = {dim.name: length for dim, length in counter.lengths.items()}
    return Call(name, sizes, whole, [cost(group) for group in groups])
