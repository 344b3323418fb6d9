"""Time plain against speculated decoding on natural prompts, each seen for the first time.

python benchmarks/speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct --only chat \\
    --draft HuggingFaceTB/SmolLM2-135M-Instruct --gguf 1.7B-Q8_0.gguf \\
    --llama-server llama.cpp "llama-server -fa 1" \\
    --llama-server "llama.cpp, draft" "llama-server --spec-type draft-simple -md 135M-Q8_0.gguf"
"""

import argparse
import tomllib
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from answers import Answer, OploomAnswers, llama_server_answer
from command_line import (
    add_model,
    add_program,
    check_peers,
    existing_file,
    new_parser,
    positive,
    progress,
    run,
)
from contenders import EngineProcess, LlamaBench
from rounds import rotated
from servers import start_llama_server
from speculation_report import PLAIN, SPECULATED, Trial, describe, report
from workloads import WARM_UP_TOKENS, Workload

from oploom.errors import OploomError

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text("utf-8"))
# It invites drafts, so that nothing is used for the first time while the clock runs.
WARM_UP = "Repeat this sentence: The ship came in at noon, and the whole town went down to see it."
BENCH_WORKLOAD = Workload("decode", 64)
PROMPTS_FOR_EACH_BENCH = 4

Answerer = Callable[[list[int], dict[str, Any]], Answer]


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--draft", metavar="MODEL", help="a smaller model to draft with")
    add("--temperature", type=float, default=0.0, help="unless a prompt has its own (default: 0)")
    add("--only", nargs="+", choices=PROMPTS, default=[*PROMPTS], help="categories")
    add("--first", type=positive, metavar="N", help="take this many prompts of each category")
    add("--max-tokens", type=positive, default=600, help="the cap on a reply (default: 600)")
    add("--rounds", type=positive, default=1, help="each loads every contender anew (default: 1)")
    add("--gguf", type=existing_file, help="the peers' file")
    add_program(parser, "llama-server")
    add_program(parser, "llama-bench")
    options = parser.parse_args()
    peers = [label for label, _ in options.llama_server + options.llama_bench]
    check_peers(parser, [PLAIN, SPECULATED], peers, options.gguf)
    return options


def start_contenders(
    options: argparse.Namespace, trials: list[Trial], stack: ExitStack
) -> tuple[dict[str, Answerer], list[list[int]]]:
    """Each one, warmed up, and the trials' prompts as the token ids that all are given."""
    load = partial(OploomAnswers, options.model, options.quant, options.threads)
    # Two models, so that neither finds a prompt in its prefix cache.
    plain, speculated = (
        stack.enter_context(closing(EngineProcess(each)))
        for each in (partial(load, False), partial(load, True, options.draft))
    )
    prompts = [plain.call("encode", trial.text) for trial in trials]
    contenders: dict[str, Answerer] = {
        PLAIN: partial(plain.call, "answer"),
        SPECULATED: partial(speculated.call, "answer"),
    }
    longest = max(map(len, prompts)) + options.max_tokens
    for label, command in options.llama_server:
        server = start_llama_server(command, options.gguf, options.threads, 1, longest)
        contenders[label] = partial(llama_server_answer, stack.enter_context(closing(server)))
    warm_up = {"max_tokens": WARM_UP_TOKENS, "temperature": options.temperature, "seed": 0}
    for answer in contenders.values():
        answer(plain.call("encode", WARM_UP), warm_up)
    return contenders, prompts


def run_trial(
    trial: Trial, prompt: list[int], request: dict[str, Any], contenders: dict[str, Answerer]
) -> None:
    for label, answer in contenders.items():
        trial.answers.setdefault(label, []).append(answer(prompt, request))
    if trial.answers[PLAIN][-1].token_ids != trial.answers[SPECULATED][-1].token_ids:
        raise OploomError(f"Speculation changed the reply to {trial.name!r}.")
    progress(describe(trial))


def main() -> None:
    options = parse_arguments()
    trials = [
        Trial(category, **{"temperature": options.temperature, **entry})
        for category in options.only
        for entry in PROMPTS[category][: options.first]
    ]
    benches = {
        label: LlamaBench(command, options.gguf, options.threads)
        for label, command in options.llama_bench
    }
    bench_speeds: dict[str, list[float]] = {label: [] for label in benches}
    for round_index in range(options.rounds):
        with ExitStack() as stack:
            progress(f"round {round_index + 1}: loading")
            contenders, prompts = start_contenders(options, trials, stack)
            for index, (trial, prompt) in enumerate(zip(trials, prompts, strict=True)):
                request = {"max_tokens": options.max_tokens, "temperature": trial.temperature}
                turn = {each: contenders[each] for each in rotated(contenders, index + round_index)}
                run_trial(trial, prompt, request | {"seed": index}, turn)
                if index % PROMPTS_FOR_EACH_BENCH == 0:
                    for label, bench in benches.items():
                        [seconds] = bench.seconds(BENCH_WORKLOAD, 1)
                        bench_speeds[label].append(BENCH_WORKLOAD.tokens / seconds)

    title = f"{options.model}, quant {options.quant}, draft {options.draft or 'none'}"
    print(f"{title}; temperature {options.temperature:g}; {options.threads} thread(s)", end="\n\n")
    print(report(trials, bench_speeds))


if __name__ == "__main__":
    run(main)
