"""Time all that a decoding step does besides running the model's kernels.

python benchmarks/overhead.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
from itertools import pairwise
from statistics import median
from time import perf_counter
from unittest.mock import patch

from command_line import add_model, new_parser, positive, run
from engines import load_oploom
from questions import shuffled_questions
from tables import markdown

from oploom import Model
from oploom.devices.cpu.pool import Pool

SETTINGS = {
    "Greedy": {"temperature": 0},
    "Top-p and penalties": {
        "temperature": 0.8,
        "top_k": 0,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.2,
    },
}


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--streams", type=positive, nargs="+", default=[1, 16], help="default: 1 16")
    add("--steps", type=positive, default=200, help="default: 200")
    add("--rounds", type=positive, default=5, help="default: 5")
    return parser.parse_args()


def time_steps(model: Model, questions: list[str], **options: object) -> tuple[float, float]:
    """The median seconds of a step, and of its part outside the model's native call."""
    calls, native = [], Pool.run

    def timed(pool: Pool, records: int, stages: int, *rest: int) -> int:
        started = perf_counter()
        ran = native(pool, records, stages, *rest)
        calls.append((stages, started, perf_counter()))
        return ran

    conversations = [[{"role": "user", "content": question}] for question in questions]
    with patch.object(Pool, "run", timed):
        model.generate_many(conversations, ignore_eos=True, speculate=False, **options)
    longest = max(stages for stages, _, _ in calls)
    passes = [times for stages, *times in calls if stages == longest]
    pairs = list(pairwise(passes))
    return (
        median(after[0] - before[0] for before, after in pairs),
        median(after[0] - before[1] for before, after in pairs),
    )


def main() -> None:
    options = parse_arguments()
    questions = iter(shuffled_questions() * options.rounds)
    cases = [(name, streams) for streams in options.streams for name in SETTINGS]
    samples: dict[tuple[str, int], list[tuple[float, float]]] = {case: [] for case in cases}
    with load_oploom(options.model, options.quant, options.threads) as model:
        for name, streams in cases * options.rounds:
            asked = [next(questions) for _ in range(streams)]
            times = time_steps(model, asked, max_tokens=options.steps, **SETTINGS[name])
            samples[name, streams].append(times)

    rows = []
    for (name, streams), times in samples.items():
        step, outside = map(median, zip(*times, strict=True))
        figures = f"{step * 1e6:,.0f}", f"{outside * 1e6:,.0f}", f"{outside / step:.1%}"
        rows.append([f"{name}, {streams} at once", *figures])
    print(f"{options.model}, quant {options.quant}; {options.threads} thread(s)", end="\n\n")
    print(markdown(["Sampling", "Step, µs", "Outside the model, µs", "Share"], rows))


if __name__ == "__main__":
    run(main)
