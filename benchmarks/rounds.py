"""Interleaved rounds, so that a machine that speeds up or slows down does so for everyone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median

from command_line import progress
from contenders import Contender, EngineProcess
from workloads import Workload

OPLOOM = "oploom"
# First-use costs and noise distort a quick run, and repeating it is cheap. A slow one runs once.
QUICK_SECONDS = 2
QUICK_REPEATS = 3


@dataclass
class Round:
    """Tokens/s by workload and contender, and the machine's limits at the time."""

    speeds: dict[str, dict[str, float]] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)


def rotated(labels: Iterable[str], turn: int) -> list[str]:
    """The order of one turn, so that no contender always goes first."""
    order = list(labels)
    first = turn % len(order)
    return order[first:] + order[:first]


def run_rounds(
    contenders: dict[str, Contender], workloads: list[Workload], count: int
) -> list[Round]:
    rounds: list[Round] = []
    for _ in range(count):
        rounds.append(_run_round(contenders, workloads, rounds))
    return rounds


def _run_round(
    contenders: dict[str, Contender], workloads: list[Workload], earlier: list[Round]
) -> Round:
    result = Round()
    if isinstance(oploom := contenders.get(OPLOOM), EngineProcess):
        result.limits = oploom.call("limits")
    for workload in workloads:
        speeds = result.speeds[str(workload)] = dict.fromkeys(contenders, 0.0)
        for label in rotated(contenders, len(earlier)):
            last_speed = earlier[-1].speeds[str(workload)][label] if earlier else None
            speeds[label] = speed = _measure(contenders[label], workload, last_speed)
            progress(f"round {len(earlier) + 1}, {workload}, {label}: {speed:,.1f} tokens/s")
    return result


def _measure(contender: Contender, workload: Workload, last_speed: float | None) -> float:
    speed = last_speed or workload.total_tokens / contender.seconds(workload, 1)[0]
    quick = workload.total_tokens / speed < QUICK_SECONDS
    if last_speed is None and not quick:
        return speed
    return workload.total_tokens / median(
        contender.seconds(workload, QUICK_REPEATS if quick else 1)
    )
