"""`oploom bench`: prefill and decode speed, beside this machine's limits."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from oploom.cli import flags, terminal
from oploom.cli.speed import Speed, read_timed
from oploom.errors import RequestError

if TYPE_CHECKING:
    from oploom.api import Model
    from oploom.engine.runner import Runner

SUMMARY = "Measure prefill and decode speed, beside this machine's limits."

_PROMPT_TOKENS = 512
_DECODE_TOKENS = 128


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": flags.at_least(1), "metavar": "N"}
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("--prompt-tokens", **count, help=f"tokens to prefill (default: {_PROMPT_TOKENS})")
    add("--decode-tokens", **count, help=f"tokens to decode (default: {_DECODE_TOKENS})")
    add("--rounds", **count, default=5, help="rounds to take the median of (default: 5)")
    flags.add_json(parser)
    flags.add_loading(parser)


def execute(arguments: Namespace) -> None:
    from oploom.api import load

    with load(arguments.model, **flags.loading(arguments)) as model:
        # Decoding starts after one token of prompt and the one that its prefill gives.
        most_decoded = model.context - 2
        decode_tokens = arguments.decode_tokens or max(1, min(_DECODE_TOKENS, most_decoded))
        if decode_tokens > most_decoded:
            raise RequestError(
                f"Decoding {decode_tokens} tokens needs a context of {decode_tokens + 2}, "
                f"but it holds {model.context}."
            )
        prompt_tokens = arguments.prompt_tokens or min(_PROMPT_TOKENS, model.context)
        report = _measure(model, prompt_tokens, decode_tokens, arguments.rounds)
    if arguments.json:
        terminal.write_json(report)
    else:
        _show(report)


def _measure(model: Model, prompt_tokens: int, decode_tokens: int, rounds: int) -> dict[str, Any]:
    from random import Random
    from statistics import median

    from oploom.engine.prompts import check_length

    check_length(prompt_tokens, model.context)
    random = Random(0)

    def time_reply(prompt_length: int, max_tokens: int) -> Speed:
        prompt = random.choices(range(model.vocab_size), k=prompt_length)
        plain = {"temperature": 0, "ignore_eos": True, "speculate": False}
        return read_timed(model.stream(prompt, max_tokens=max_tokens, **plain))

    time_reply(prompt_tokens, 2)  # The first pass pays for paging the weights in.
    prefills, decodes = [], []
    for _ in terminal.progress(range(rounds), "Measuring"):
        prefills.append(time_reply(prompt_tokens, 1).prefill)
        decodes.append(time_reply(1, decode_tokens + 1).decode or 0.0)

    runner = model.runner
    limits = _limits(runner)
    read_limit, arithmetic_limit = limits.values()
    gops = median(prefills) * runner.linear_ops_per_token / 1e9
    gb_per_s = median(decodes) * runner.weight_bytes / 1e9
    return {
        "model": model.name,
        "quant": runner.quant,
        "device": runner.device_name,
        "threads": runner.threads,
        "rounds": rounds,
        "prefill": {
            "tokens": prompt_tokens,
            "tokens_per_s": median(prefills),
            "gops": gops,
            "share_of_limit": gops / arithmetic_limit,
        },
        "decode": {
            "tokens": decode_tokens,
            "tokens_per_s": median(decodes),
            "gb_per_s": gb_per_s,
            "share_of_limit": gb_per_s / read_limit,
        },
        "limits": limits,
    }


def _limits(runner: Runner) -> dict[str, float]:
    """Those of the GPU, if the whole model is on one, and otherwise the CPU's."""
    if [device.type for device in runner.devices] == ["cuda"]:
        from oploom.devices.cuda import limits as cuda_limits

        return asdict(cuda_limits.measure_limits(runner.devices[0]))

    from oploom.devices.cpu.limits import measure_limits

    return asdict(measure_limits(runner.threads))


def _show(report: dict[str, Any]) -> None:
    def row(phase: str, rate: str, limit: str, unit: str) -> list[str]:
        figures = report[phase]
        return [
            phase,
            str(figures["tokens"]),
            f"{figures['tokens_per_s']:,.1f}",
            f"{figures[rate]:,.1f} {unit}",
            f"{report['limits'][limit]:,.1f} {unit}",
            f"{figures['share_of_limit']:.0%}",
        ]

    heading = "{model}: quant {quant}, device {device}, threads {threads}, median of {rounds}\n"
    terminal.write(heading.format_map(report))
    terminal.table(
        ["", "tokens", "tokens/s", "achieved", "machine's limit", "share"],
        [
            row("prefill", "gops", [*report["limits"]][-1], "GOPS"),
            row("decode", "gb_per_s", "read_gb_per_s", "GB/s"),
        ],
    )
