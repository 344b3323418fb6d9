"""Time concurrent chat streams through `oploom serve`, the Python API and llama-server.

python benchmarks/serving.py HuggingFaceTB/SmolLM2-360M-Instruct --gguf 360M-Q8_0.gguf \\
    --llama-server llama.cpp "llama.cpp/build/bin/llama-server -fa 1"
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import numpy as np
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
from contenders import EngineProcess
from questions import shuffled_questions
from rounds import rotated
from servers import Server, start_llama_server
from tables import markdown
from traffic import ApiTraffic, Outcome, drive_server

API = "Python API"
SERVE = "oploom serve"
PROMPT_ROOM = 128
WARM_UP_REPLY_TOKENS = 4

Driver = Callable[[list[list[str]], int], Outcome]


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--streams", type=positive, nargs="+", default=[1, 16], help="default: 1 16")
    add("--requests", type=positive, default=2, help="in turn, from each stream (default: 2)")
    add("--tokens", type=positive, default=128, help="in each reply (default: 128)")
    add("--rounds", type=positive, default=3, help="default: 3")
    add("--gguf", type=existing_file, help="the peers' file")
    add_program(parser, "llama-server")
    options = parser.parse_args()
    check_peers(parser, [API, SERVE], [label for label, _ in options.llama_server], options.gguf)
    needed = max(options.streams) + options.rounds * options.requests * sum(options.streams)
    if needed > (available := len(shuffled_questions())):
        parser.error(f"that takes {needed} distinct prompts, and there are {available}")
    return options


def start_contenders(options: argparse.Namespace, stack: ExitStack) -> dict[str, Driver]:
    def driver(server: Server) -> Driver:
        stack.callback(server.close)
        with server.awake():
            model = json.loads(server.ask("/v1/models"))["data"][0]["id"]
        return partial(drive_server, server, model)

    progress("loading")
    api = EngineProcess(partial(ApiTraffic, options.model, options.quant, options.threads))
    drivers: dict[str, Driver] = {API: partial(stack.enter_context(closing(api)).call, "drive")}
    serve = [sys.executable, "-m", "oploom", "serve", options.model, "--device", "cpu"]
    serve += ["--quant", options.quant, "--threads", str(options.threads)]
    drivers[SERVE] = driver(Server(serve))
    sizes = max(options.streams), PROMPT_ROOM + options.tokens
    for label, command in options.llama_server:
        drivers[label] = driver(start_llama_server(command, options.gguf, options.threads, *sizes))
    return drivers


def table(streams: int, outcomes: dict[str, list[Outcome]]) -> str:
    speeds = {label: median(each.tokens_per_s for each in outcomes[label]) for label in outcomes}
    rows = []
    for label, speed in speeds.items():
        waits = [wait * 1000 for each in outcomes[label] for wait in each.first_token_seconds]
        percentiles = (f"{wait:,.0f}" for wait in np.percentile(waits, [50, 99]))
        rows.append([label, f"{speed:,.1f}", f"{speeds[SERVE] / speed:.2f}x", *percentiles])
    header = [f"{streams} stream(s)", "Output tokens/s", f"{SERVE} against it"]
    return markdown([*header, "First token, median ms", "First token, p99 ms"], rows)


def main() -> None:
    options = parse_arguments()
    questions = iter(shuffled_questions())

    def fresh_prompts(streams: int, requests: int) -> list[list[str]]:
        return [[next(questions) for _ in range(requests)] for _ in range(streams)]

    with ExitStack() as stack:
        drivers = start_contenders(options, stack)
        warm_up = fresh_prompts(max(options.streams), 1)
        for drive in drivers.values():
            drive(warm_up, WARM_UP_REPLY_TOKENS)
        outcomes = {streams: {label: [] for label in drivers} for streams in options.streams}
        for index in range(options.rounds):
            for streams in outcomes:
                prompts = fresh_prompts(streams, options.requests)
                for label in rotated(drivers, index):
                    outcome = drivers[label](prompts, options.tokens)
                    outcomes[streams][label].append(outcome)
                    speed = f"{outcome.tokens_per_s:,.1f} tokens/s"
                    progress(f"round {index + 1}, {streams} stream(s), {label}: {speed}")

    print(
        f"{options.model}, quant {options.quant}; {options.rounds} round(s) of {options.requests}"
        f" replies of {options.tokens} tokens for each stream; {options.threads} thread(s)",
        *(table(*each) for each in outcomes.items()),
        sep="\n\n",
    )


if __name__ == "__main__":
    run(main)
