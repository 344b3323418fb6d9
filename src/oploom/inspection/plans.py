"""Inspects a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from oploom.devices.cpu import limits as cpu_limits
from oploom.devices.cpu.limits import Limits
from oploom.errors import GraphError, RequestError
from oploom.inspection.memory import count_memory
from oploom.inspection.outline import running_groups, running_vertices, written_vertices
from oploom.inspection.report import Report
from oploom.inspection.timing import time_call
from oploom.runtime import Plan

ROUNDS = 9


def inspect(plan: Plan, *inputs: Any, rounds: int = ROUNDS, limits: Limits | None = None) -> Report:
    """Run a plan on these inputs, and report its nodes, devices, memory and times.

    The inputs are left as they are. A constant that the plan changes in place is changed each time.

    Args:
        rounds: the calls to take medians of, after one to warm up.
        limits: those of an earlier report, to save the second that measuring them takes.
    """
    if not isinstance(plan, Plan):
        raise GraphError(
            f"inspect takes a plan, not a {type(plan).__name__}. Make one with oploom.compile, "
            "or pass a model to oploom.inspection.inspect_model."
        )
    return inspect_calls(plan, plan.operation.name, {"call": inputs}, rounds, limits)


def inspect_calls(
    plan: Plan, title: str, calls: Mapping[str, Sequence[Any]], rounds: int, limits: Limits | None
) -> Report:
    """The calls, which run in order, may differ only in their values and the lengths of Dims."""
    if type(rounds) is not int or rounds < 1:
        raise RequestError(f"rounds must be a whole number from 1 up, not {rounds!r}.")
    ready = plan.prepare(*next(iter(calls.values())))
    lowered = ready.lowered
    groups = running_groups(lowered)
    timed = [time_call(name, ready, groups, inputs, rounds) for name, inputs in calls.items()]
    devices = [lowered.devices[kernel] for kernel in lowered.program.nodes]
    if limits is None and (threads := [each.threads for each in devices if each.type == "cpu"]):
        limits = cpu_limits.measure_limits(max(threads))
    return Report(
        title=title,
        rounds=rounds,
        written=written_vertices(lowered),
        nodes=running_vertices(lowered, groups),
        setup_kernels=len(lowered.setup),
        memory=count_memory(lowered),
        limits=limits,
        calls=timed,
    )
