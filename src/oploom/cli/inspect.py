"""`oploom inspect`: a model's plan, and where its time and memory go."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from oploom.cli import flags, terminal

SUMMARY = "Show a model's plan: nodes, fusions, devices, memory, and time for each operator."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": flags.at_least(1), "metavar": "N"}
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("--prompt-tokens", **count, help="tokens in the prefill step (default: a full step)")
    past_help = "tokens in the cache before that step (default: 0)"
    add("--past-tokens", type=flags.at_least(0), metavar="N", default=0, help=past_help)
    add("--rounds", **count, default=9, help="rounds to take the median of (default: 9)")
    add("--all", action="store_true", help="show each layer, instead of folding those that repeat")
    add("--graph", type=_picture_path, metavar="FILE", help="draw the graph, as .svg or .dot")
    add("--trace", type=_output_path, metavar="FILE", help="write a trace that Perfetto opens")
    flags.add_json(parser)
    flags.add_loading(parser)


def execute(arguments: Namespace) -> None:
    from oploom.api import load
    from oploom.inspection import inspect_model

    with load(arguments.model, **flags.loading(arguments)) as model:
        report = inspect_model(
            model,
            prompt_tokens=arguments.prompt_tokens,
            past_tokens=arguments.past_tokens,
            rounds=arguments.rounds,
        )
    fold = not arguments.all
    if arguments.graph:
        draw = report.dot if arguments.graph.suffix.lower() == ".dot" else report.svg
        arguments.graph.write_text(draw(fold=fold), encoding="utf-8")
    if arguments.trace:
        arguments.trace.write_text(json.dumps(report.trace()), encoding="utf-8")
    if arguments.json:
        terminal.write_json(report.as_dict())
    else:
        terminal.write(report.text(fold=fold))


def _output_path(text: str) -> Path:
    """Mistakes are found before the load, which may be a long download."""
    path = Path(text)
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    except OSError as error:
        raise ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from None
    return path


def _picture_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".svg", ".dot"):
        raise ArgumentTypeError(f"{text!r} must end in .svg or .dot")
    return _output_path(text)
