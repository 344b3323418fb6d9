"""Time many decodes at once, for oploom and its peers, in interleaved rounds.

python benchmarks/batching.py HuggingFaceTB/SmolLM2-360M-Instruct --gguf 360M-Q8_0.gguf \\
    --llama-batched-bench llama.cpp "llama.cpp/build/bin/llama-batched-bench -fa 1" --openvino
"""

import argparse
from contextlib import ExitStack, closing
from functools import partial

from command_line import (
    add_model,
    add_openvino,
    add_program,
    check_peers,
    existing_file,
    new_parser,
    openvino_label,
    positive,
    progress,
    run,
)
from contenders import Contender, EngineProcess, LlamaBatchedBench
from engines import OpenVinoBatching, Oploom
from rounds import OPLOOM, run_rounds
from standings import report, standing
from workloads import Workload


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--streams", type=positive, nargs="+", default=[1, 4, 16, 64], help="default: 1 4 16 64")
    add("--prompt-tokens", type=positive, default=16, help="untimed (default: 16)")
    add("--steps", type=positive, default=32, help="tokens for each stream (default: 32)")
    add("--rounds", type=positive, default=3, help="default: 3")
    add("--gguf", type=existing_file, help="the peers' file")
    add_program(parser, "llama-batched-bench")
    add_openvino(parser)
    options = parser.parse_args()
    peers = [label for label, _ in options.llama_batched_bench]
    check_peers(parser, [OPLOOM], [*peers, *map(openvino_label, options.openvino)], options.gguf)
    return options


def main() -> None:
    options = parse_arguments()
    workloads = [
        Workload("batch", options.steps, streams, options.prompt_tokens)
        for streams in options.streams
    ]
    engines = {OPLOOM: partial(Oploom, options.model, options.quant, options.threads)}
    for properties in options.openvino:
        load = partial(OpenVinoBatching, options.gguf, options.threads, dict(properties))
        engines[openvino_label(properties)] = load
    contenders: dict[str, Contender] = {}
    with ExitStack() as stack:
        for label, load in engines.items():
            progress(f"loading {label}")
            contenders[label] = stack.enter_context(closing(EngineProcess(load)))
        for label, command in options.llama_batched_bench:
            contenders[label] = LlamaBatchedBench(command, options.gguf, options.threads)
        rounds = run_rounds(contenders, workloads, options.rounds)

    standings = [standing(workload, rounds) for workload in workloads]
    gains = (f"{each.speeds[OPLOOM] / standings[0].speeds[OPLOOM]:.2f}x" for each in standings)
    print(
        f"{options.model}, quant {options.quant}; {options.steps} steps after prompts of"
        f" {options.prompt_tokens} tokens; {options.threads} thread(s)",
        end="\n\n",
    )
    print(report(standings, rounds, [f"oploom against its {workloads[0]}", *gains]))


if __name__ == "__main__":
    run(main)
