"""`oploom quantize`: a smaller model, in a folder of its own."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from oploom.cli import flags, terminal
from oploom.cli.text_input import read_file
from oploom.quantization.options import Recipe

T = TypeVar("T")

SUMMARY = "Write a copy of a model with calibrated 4-bit weights."

_REPORT = """\
{folder}
size             {megabytes:.1f} MB, {bits_per_weight:.2f} bits for each weight
KL divergence    {kl_divergence:.4f} from the original, on {held_out_tokens} held-out tokens
top-1 agreement  {top1_agreement:.2%}
"""


def add_arguments(parser: ArgumentParser) -> None:
    add, usual = parser.add_argument, Recipe()
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("-o", "--output", type=Path, metavar="FOLDER", required=True, help="a folder to create")
    add("--quant", metavar="KIND", default=usual.quant, help="int4, the only kind")
    bits_help = "mean bits for each weight, scales included (default: %(default)s)"
    add("--bits", type=float, metavar="B", default=usual.bits, help=bits_help)
    text_help = "the text to calibrate on (default: the model writes its own)"
    add("--text", type=Path, metavar="FILE", help=text_help)
    tokens_help = "tokens to calibrate on (default: %(default)s)"
    add("--tokens", type=int, metavar="N", default=usual.tokens, help=tokens_help)
    seed_help = "chooses the text that the model writes (default: %(default)s)"
    add("--seed", type=int, metavar="N", default=usual.seed, help=seed_help)
    add("--threads", type=flags.at_least(1), metavar="N", help="by default, one for each core")
    add("--revision", metavar="NAME", help="a branch, tag or commit of the repo")
    flags.add_json(parser)


def execute(arguments: Namespace) -> None:
    recipe = Recipe(arguments.quant, arguments.bits, arguments.tokens, arguments.seed)
    text = arguments.text and read_file(arguments.text, recipe.most_characters)

    from oploom.quantization.pipeline import quantize

    report = quantize(
        arguments.model,
        arguments.output,
        **asdict(recipe),
        text=text,
        threads=arguments.threads,
        revision=arguments.revision,
        progress=_progress,
    )
    if arguments.json:
        terminal.write_json(asdict(report))
    else:
        terminal.write(_REPORT.format(**asdict(report), megabytes=report.bytes / 1e6))


def _progress(items: Sequence[T], description: str) -> Iterator[T]:
    """The work takes minutes, so a log gets a line for each quarter of a phase."""
    told = None
    for done, item in enumerate(terminal.progress(items, description)):
        if not sys.stderr.isatty() and told != (told := 4 * done // len(items)):
            terminal.notice(f"{description}: {done / len(items):.0%}")
        yield item
