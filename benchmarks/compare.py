"""Time oploom and its peers in interleaved rounds, and print medians and ratios.

python benchmarks/compare.py HuggingFaceTB/SmolLM2-135M-Instruct \\
    --quant int8 none --gguf 135M-Q8_0.gguf 135M-BF16.gguf \\
    --llama-bench llama.cpp "llama.cpp/build/bin/llama-bench -fa 1" \\
    --llama-bench ik_llama.cpp "ik_llama.cpp/build/bin/llama-bench -rtr 1 -fa 1" --openvino
"""

import argparse
import json
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from command_line import (
    QUANTS,
    add_openvino,
    add_program,
    add_threads,
    check_labels,
    existing_file,
    new_parser,
    openvino_label,
    positive,
    progress,
    run,
)
from contenders import Contender, EngineProcess, LlamaBench
from engines import OpenVino, Oploom, UnsupportedFileError
from rounds import OPLOOM, run_rounds
from standings import report, standing
from workloads import Workload


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("model", nargs="?", help="what oploom loads; leave it out to time only the peers")
    add("--quant", nargs="+", choices=QUANTS, default=["int8"], help="default: int8")
    add("--gguf", nargs="+", type=existing_file, help="the peers' file, one for each --quant")
    add_program(parser, "llama-bench")
    add_openvino(parser)
    add_threads(parser)
    add("--rounds", type=positive, default=3, help="default: 3")
    add("--prefill", type=positive, nargs="*", default=[512, 4096], help="default: 512 4096")
    add("--decode", type=positive, nargs="*", default=[64], help="default: 64")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    options = parser.parse_args()

    peers = [label for label, _ in options.llama_bench] + [*map(openvino_label, options.openvino)]
    if not (options.model or peers) or not (options.prefill or options.decode):
        parser.error("there is nothing to time: give a model or a peer, and a workload")
    if (peers or options.gguf) and len(options.gguf or []) != len(options.quant):
        parser.error("the peers need one --gguf file for each --quant")
    check_labels(parser, [OPLOOM, *peers])
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    return options


def compare(options: argparse.Namespace, quant: str, gguf: Path | None) -> dict[str, Any]:
    """Print the table of one precision, and return its figures."""
    workloads = [Workload("prefill", tokens) for tokens in options.prefill]
    workloads += [Workload("decode", tokens) for tokens in options.decode]
    contenders: dict[str, Contender] = {}
    engines: dict[str, Any] = {}
    if options.model:
        engines[OPLOOM] = partial(Oploom, options.model, quant, options.threads)
    if gguf:
        for label, command in options.llama_bench:
            contenders[label] = LlamaBench(command, gguf, options.threads)
        for properties in options.openvino:
            load = partial(OpenVino, gguf, options.threads, dict(properties))
            engines[openvino_label(properties)] = load

    left_out = []
    with ExitStack() as stack:
        for label, load in engines.items():
            progress(f"loading {label}")
            try:
                contenders[label] = stack.enter_context(closing(EngineProcess(load)))
            except UnsupportedFileError as error:
                if not contenders:
                    raise
                left_out.append(f"Left out: {error}")
        rounds = run_rounds(contenders, workloads, options.rounds)

    standings = [standing(workload, rounds) for workload in workloads]
    title = [f"{options.model}, quant {quant}"] if options.model else []
    title += [f"peers on {gguf.name}"] if gguf else []
    print("; ".join([*title, f"{options.threads} thread(s)"]), end="\n\n")
    print(report(standings, rounds), *left_out, sep="\n", end="\n\n", flush=True)
    return {"standings": [*map(asdict, standings)], "rounds": [*map(asdict, rounds)]}


def main() -> None:
    options = parse_arguments()
    figures: dict[str, Any] = {"options": vars(options)}
    for index, quant in enumerate(options.quant):
        figures[quant] = compare(options, quant, options.gguf[index] if options.gguf else None)
        if options.json:
            options.json.write_text(json.dumps(figures, indent=2, default=str))


if __name__ == "__main__":
    run(main)
