"""Runs operators one at a time, each on the best device that has it."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from oploom.graph import Graph
from oploom.graph.flatten import leaves
from oploom.runtime.device import Device
from oploom.runtime.placement import Placer
from oploom.runtime.plan import Plan
from oploom.tensor import Tensor


class Executor(Placer):
    """It is also what `compile` and `load` take to spread a graph over several devices."""

    def __init__(
        self, devices: Iterable[Device | str], device_map: Mapping[Any, float] | None = None
    ) -> None:
        super().__init__(devices, device_map)
        self.profile: defaultdict[str, float] = defaultdict(float)
        """The seconds that `run` has spent in each operator, compiling aside."""

    def can_run(self, operation: Any, *inputs: Any) -> bool:
        """Whether `run` would find a device. Inputs that the operator refuses raise."""
        plan = Plan(operation, self)
        nodes = plan.program(*inputs).nodes
        groups = [[node] for node in nodes] if isinstance(plan.operation, Graph) else [nodes]
        return all(self.first_to_accept(group) for group in groups)

    def infer_shape(self, operation: Any, *inputs: Any) -> Any:
        """The TensorType of what `run` would give."""
        return Plan(operation, self).infer_shape(*inputs)

    def run(self, operation: Any, *inputs: Any) -> Any:
        """Move each Tensor to the first device that accepts the operator, and run it there.

        The result stays there too, if the first input is a Tensor. A graph is placed node by node.
        """
        plan = Plan(operation, self)
        if isinstance(plan.operation, Graph):
            return self._run_graph(plan, inputs)
        device = self.place(plan.program(*inputs).nodes)
        for tensor in leaves(inputs):
            if isinstance(tensor, Tensor):
                tensor.to(device)
        with Plan(plan.operation, Placer([device])) as placed:
            placed.prepare(*inputs)
            start = time.perf_counter()
            result = placed(*inputs)
            self.profile[plan.operation.name] += time.perf_counter() - start
        return result

    def _run_graph(self, plan: Plan, inputs: tuple[Any, ...]) -> Any:
        seconds: list[float] = []
        with plan:
            lowered = plan.prepare(*inputs).lowered
            result = plan(*inputs, seconds=seconds)
        for kernel, spent in zip(lowered.program.nodes, seconds, strict=True):
            self.profile[lowered.origins.get(kernel, kernel).op.name] += spent
        return result
