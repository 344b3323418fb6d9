"""Time decoding after a long prompt, and the first token after a cached prefix.

python benchmarks/long_context.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import time
from statistics import median

from command_line import add_model, new_parser, positive, progress, run
from engines import PLAIN_DECODING, load_oploom, random_prompt
from tables import markdown
from workloads import WARM_UP_TOKENS

from oploom import Model, OploomError
from oploom.devices.cpu.limits import measure_limits
from oploom.ops.paged import PAGE_TOKENS


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--context", type=positive, nargs="*", default=[64, 4096], help="default: 64 4096")
    add("--steps", type=positive, default=64, help="timed after each context (default: 64)")
    add("--prefix", type=positive, nargs="*", default=[2000], help="default: 2000")
    add("--suffix", type=positive, default=20, help="new tokens after a prefix (default: 20)")
    add("--rounds", type=positive, default=3, help="default: 3")
    return parser.parse_args()


def decode_speed(model: Model, prompt: list[int], steps: int) -> float:
    stream = model.stream(prompt, max_tokens=1 + steps, **PLAIN_DECODING)
    if stream.result().usage.completion_tokens != 1 + steps:
        raise OploomError(f"The context has no room for {steps} steps after {len(prompt)} tokens.")
    return steps / (stream.timing.last_token - stream.timing.first_token)


def decode_table(model: Model, options: argparse.Namespace) -> str:
    # Only decoding is timed, so later rounds may as well find the prompt in the prefix cache.
    prompts = {tokens: random_prompt(tokens) for tokens in options.context}
    speeds: dict[int, list[float]] = {tokens: [] for tokens in prompts}
    limits = []
    for index in range(options.rounds):
        for tokens, prompt in prompts.items():
            speeds[tokens].append(decode_speed(model, prompt, options.steps))
            progress(f"round {index + 1}, after {tokens}: {speeds[tokens][-1]:,.1f} tokens/s")
        limits.append(measure_limits(options.threads).read_gb_per_s)

    rows = []
    weights, limit = model.runner.weight_bytes, median(limits)
    for tokens, samples in speeds.items():
        kv = model.runner.page_bytes * (tokens + options.steps / 2) / PAGE_TOKENS
        read = median(samples) * (weights + kv) / 1e9
        figures = (median(samples), weights / 1e6, kv / 1e6, read, limit)
        rows.append([f"{tokens:,}", *(f"{each:,.1f}" for each in figures), f"{read / limit:.0%}"])
    header = ["Context", "Tokens/s", "Weights, MB", "KV, MB", "Read, GB/s", "Limit, GB/s", "Share"]
    return markdown(header, rows)


def first_token(model: Model, prompt: list[int]) -> tuple[float, int]:
    """The seconds that a caller waits, and how many of the prompt's tokens were cached."""
    start = time.perf_counter()
    reply = model.generate(prompt, max_tokens=1, **PLAIN_DECODING)
    return time.perf_counter() - start, reply.usage.cached_tokens


def prefix_row(model: Model, tokens: int, options: argparse.Namespace) -> list[str]:
    colds, warms = [], []
    for index in range(options.rounds):
        prefix = random_prompt(tokens)
        cold, _ = first_token(model, prefix + random_prompt(options.suffix))
        warm, cached = first_token(model, prefix + random_prompt(options.suffix))
        colds.append(cold)
        warms.append(warm)
        progress(f"round {index + 1}, prefix {tokens}: {cold:.3f} s cold, {warm:.3f} s cached")
    cold, warm = median(colds), median(warms)
    times = (f"{seconds * 1000:,.1f}" for seconds in (cold, warm))
    return [f"{tokens:,} + {options.suffix}", f"{cached:,}", *times, f"{cold / warm:.1f}x"]


def main() -> None:
    options = parse_arguments()
    print(f"{options.model}, quant {options.quant}; {options.threads} thread(s)", end="\n\n")
    with load_oploom(options.model, options.quant, options.threads) as model:
        decode_speed(model, random_prompt(WARM_UP_TOKENS), 2)
        if options.context:
            print(decode_table(model, options), end="\n\n", flush=True)
        if options.prefix:
            header = ["Prefix + new tokens", "Cached tokens", "Cold, ms", "Cached, ms", "Sooner"]
            print(markdown(header, (prefix_row(model, each, options) for each in options.prefix)))


if __name__ == "__main__":
    run(main)
