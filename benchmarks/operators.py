"""Time each operator inside a plan, beside PyTorch on the same threads, in float32.

python benchmarks/operators.py [--only SoftMax MatMul]

It needs the `test` extra.
"""

import time
from collections.abc import Callable
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch
from command_line import new_parser, positive, progress, run
from operator_cases import SIZES, Case, cases
from tables import markdown

import oploom
from oploom.graph.flatten import leaves
from oploom.host.resources import default_threads

# Long enough for the idle workers of one side to stop spinning before the other is timed.
PAUSE_SECONDS = 0.02
TURN_SECONDS = 0.02


def to_torch(data: Any) -> Any:
    if isinstance(data, list):
        return [to_torch(each) for each in data]
    return torch.from_numpy(np.array(data))


def turn(time_one_call: Callable[[], float]) -> float:
    time.sleep(PAUSE_SECONDS)
    times, end = [], time.perf_counter() + TURN_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        times.append(time_one_call())
    return median(times)


def measure(case: Case, threads: int, rounds: int) -> tuple[float, float]:
    """The median seconds of oploom and of PyTorch, once they are seen to agree."""
    plan = oploom.compile(case.op, "cpu", case.constants, threads=threads)
    copies = to_torch([*case.inputs, *case.constants.values()])
    results = plan(*case.rewind(case.inputs)), case.peer(*copies)
    for ours, theirs in zip(*map(leaves, results), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3, err_msg=case.op.name)

    def in_plan() -> float:
        seconds: list[float] = []
        plan(*case.rewind(case.inputs), seconds=seconds)
        return sum(seconds)

    def in_torch() -> float:
        start = time.perf_counter()
        result = case.peer(*copies)
        seconds = time.perf_counter() - start
        del result  # Freeing is left out on both sides.
        return seconds

    ours, theirs = zip(*((turn(in_plan), turn(in_torch)) for _ in range(rounds)), strict=True)
    return median(ours), median(theirs)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--threads", type=positive, default=default_threads())
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--only", nargs="+", metavar="OPERATOR")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    rows: dict[str, list[str]] = {}
    means, header = ["Geometric mean"], ["Operator"]
    for label, size in SIZES.items():
        ratios = []
        for case in cases(*size):
            if not options.only or case.op.name in options.only:
                progress(f"{label}: {case.op.name}")
                with torch.inference_mode():
                    ours, theirs = measure(case, options.threads, options.rounds)
                ratios.append(theirs / ours)
                cells = [f"{ours * 1e6:,.1f}", f"{theirs / ours:.2f}x"]
                rows.setdefault(case.op.name, [case.op.name]).extend(cells)
        header += [f"{label.capitalize()}, µs", "Against PyTorch"]
        means += ["", f"{geometric_mean(ratios or [1]):.2f}x"]
    print(markdown(header, [*sorted(rows.values()), means]))


if __name__ == "__main__":
    run(main)
