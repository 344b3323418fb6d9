"""Measure `oploom run` from process start to first token, and its peak memory.

python benchmarks/startup.py HuggingFaceTB/SmolLM2-135M-Instruct

A cold run has an empty oploom cache and a warm run the one that it left; both find the checkpoint
on disk. Your own cache is not touched. Linux only.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from command_line import QUANTS, new_parser, positive, progress, run
from footprint import watch_footprint
from tables import markdown

from oploom.errors import OploomError
from oploom.formats import open_checkpoint

QUESTION = "What is the capital of France?"
REPLY_TOKENS = 16
CACHE_STATES = ("cold", "warm")
ALLOWANCE_BYTES = 300e6
KV_VALUE_BYTES = 2


class Command:
    """`oploom run` with a cache folder of its own."""

    def __init__(self, options: argparse.Namespace, cache: Path) -> None:
        self.cache = cache
        self.notices = ""
        self._arguments = [sys.executable, "-m", "oploom", "run", options.model, "--ignore-eos"]
        self._arguments += ["--quant", options.quant, "--max-tokens", str(REPLY_TOKENS)]
        self._arguments += ["--seed", "0"]
        self._arguments += ["--threads", str(options.threads)] if options.threads else []

    @contextmanager
    def answering(self, prompt: str) -> Iterator[subprocess.Popen[bytes]]:
        with TemporaryFile("w+") as notices:
            with subprocess.Popen(
                [*self._arguments, "--prompt", prompt],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=notices,
                env=os.environ | {"OPLOOM_CACHE": str(self.cache)},
            ) as process:
                yield process
                process.communicate()
            notices.seek(0)
            self.notices = notices.read()
        if process.returncode:
            raise OploomError(f"oploom run failed ({process.returncode}):\n{self.notices}")

    def tokens_used(self) -> int:
        """In the last prompt and its reply, as the speed line gives them."""
        return sum(map(int, re.findall(r"(?:prompt|reply): (\d+) tokens", self.notices)))


@contextmanager
def cold_command(options: argparse.Namespace) -> Iterator[Command]:
    with TemporaryDirectory(prefix="oploom-startup-") as cache:
        yield Command(options, Path(cache).resolve())


def seconds_to_first_token(command: Command) -> float:
    start = time.perf_counter()
    with command.answering(QUESTION) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        return time.perf_counter() - start


def time_table(options: argparse.Namespace) -> str:
    seconds: dict[str, list[float]] = {state: [] for state in CACHE_STATES}
    for _ in range(options.rounds):
        with cold_command(options) as command:
            for state in CACHE_STATES:
                seconds[state].append(seconds_to_first_token(command))
                progress(f"{state} cache: first token after {seconds[state][-1]:.2f} s")
    rows = [
        [f"{state} cache", *(f"{pick(times):.2f}" for pick in (median, min, max))]
        for state, times in seconds.items()
    ]
    return markdown(["Seconds to first token", "Median", "Fastest", "Slowest"], rows)


def kv_bytes_per_token(config: dict[str, Any]) -> int:
    heads = config["num_attention_heads"]
    head_width = config.get("head_dim") or config["hidden_size"] // heads
    kv_width = (config.get("num_key_value_heads") or heads) * head_width
    return int(2 * config["num_hidden_layers"] * kv_width * KV_VALUE_BYTES)


def memory_table(options: argparse.Namespace, folder: Path, config: dict[str, Any]) -> str:
    # These runs are not the timed ones: watching takes a core, and needs a longer prompt.
    rows = []
    with cold_command(options) as command:
        for state in CACHE_STATES:
            with command.answering(" ".join(["the"] * options.words)) as process:
                peak = watch_footprint(process, command.cache, folder)
            packed = sum(path.stat().st_size for path in command.cache.glob("weights-*"))
            kv = command.tokens_used() * kv_bytes_per_token(config)
            budget = packed + kv + ALLOWANCE_BYTES
            sizes = (peak.own, peak.with_libraries, packed, kv, budget)
            verdict = "yes" if peak.own <= budget else "no"
            rows.append([f"{state} cache", *(f"{size / 1e6:,.0f}" for size in sizes), verdict])
    header = [f"MB, at {command.tokens_used()} tokens", "Peak", "Peak with libraries"]
    return markdown([*header, "Packed weights", "KV in use", "Budget", "Within budget"], rows)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("model", help="a Hugging Face repo id or a checkpoint folder")
    add("--quant", choices=QUANTS, default="int8", help="default: int8")
    add("--threads", type=positive, help="by default, oploom's choice")
    add("--rounds", type=positive, default=3, help="of the timed runs (default: 3)")
    add("--words", type=positive, default=512, help="in the memory runs' prompt (default: 512)")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    checkpoint = open_checkpoint(options.model)  # Any download happens here, untimed.
    print(time_table(options), end="\n\n", flush=True)
    print(memory_table(options, checkpoint.folder, checkpoint.config))


if __name__ == "__main__":
    run(main)
