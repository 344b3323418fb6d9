"""`oploom eval`: a model's quality on a text, against a reference."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oploom.cli import flags, terminal
from oploom.cli.text_input import read_file
from oploom.errors import RequestError
from oploom.quantization.options import CHARACTERS_PER_TOKEN

if TYPE_CHECKING:
    from oploom.api import Model

SUMMARY = "Measure perplexity, KL divergence and top-1 agreement against a reference."

_WINDOW = 512
_MAX_TOKENS = 8192

_REPORT = """\
{model} (quant {quant}) against {reference} (quant none)
{tokens} tokens predicted, in windows of {window}
perplexity            {perplexity:.4f}
reference perplexity  {reference_perplexity:.4f}
KL divergence         {kl_divergence:.6f}
top-1 agreement       {top1_agreement:.2%}
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": flags.at_least(2), "metavar": "N"}
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("--text", type=Path, metavar="FILE", required=True, help="the text to predict")
    reference_help = "loaded with quant none (default: the same model, or what it was made from)"
    add("--reference", metavar="MODEL", help=reference_help)
    add("--window", **count, help=f"tokens in each piece of the text (default: {_WINDOW})")
    most_help = f"the most tokens of the text to use (default: {_MAX_TOKENS})"
    add("--max-tokens", **count, default=_MAX_TOKENS, help=most_help)
    flags.add_json(parser)
    flags.add_loading(parser)


def execute(arguments: Namespace) -> None:
    max_characters = arguments.max_tokens * CHARACTERS_PER_TOKEN
    text = read_file(arguments.text, max_characters)
    settings = flags.loading(arguments)
    name, revision = _choose_reference(arguments)
    reference_settings: flags.Settings = settings | {"quant": "none", "revision": revision}

    from oploom.api import load
    from oploom.api.quality import compare, split_windows

    with (
        load(arguments.model, **settings) as model,
        load(name, **reference_settings) as reference,
    ):
        token_ids = _shared_token_ids(text, model, reference)
        window = _fit_window(arguments.window, min(model.context, reference.context))
        windows = split_windows(model, token_ids[: arguments.max_tokens], window)
        if len(token_ids) > arguments.max_tokens or len(text) == max_characters:
            terminal.notice("Using only the start of the text. Raise --max-tokens for more.")
        quality = compare(model, reference, terminal.progress(windows, "Scoring"))
        names = {"model": model.name, "quant": model.runner.quant, "reference": reference.name}
    report = {**names, "window": window, **asdict(quality)}
    if arguments.json:
        terminal.write_json(report)
    else:
        terminal.write(_REPORT.format_map(report))


def _choose_reference(arguments: Namespace) -> tuple[str, str | None]:
    """Its name and its revision."""
    if arguments.reference is not None:
        return arguments.reference or arguments.model, None

    from oploom.formats import open_checkpoint
    from oploom.formats.quantized import is_quantized, recorded_source
    from oploom.models import family_for
    from oploom.tensor import Encoded

    checkpoint = open_checkpoint(arguments.model, arguments.revision, accept=family_for)
    if is_quantized(checkpoint.config):
        name, revision = recorded_source(checkpoint.config) or ("", None)
        # Only a repo has a revision.
        if revision is None and not (name and os.path.exists(name)):  # noqa: PTH110 - It never raises.
            raise RequestError(
                f"{arguments.model} was made from {name or 'a model'}, which is not here. "
                "Name the original with --reference."
            )
        return name, revision
    if any(isinstance(weight, Encoded) for weight in checkpoint.weights.values()):
        terminal.notice(
            "The reference is this file's own weights in float32, so what the file lost when it "
            "was quantized does not show. Name the original with --reference."
        )
    return arguments.model, arguments.revision


def _shared_token_ids(text: str, model: Model, reference: Model) -> list[int]:
    token_ids = model.tokenize(text)
    if model.vocab_size != reference.vocab_size or token_ids != reference.tokenize(text):
        raise RequestError(
            f"{model.name} and {reference.name} have different vocabularies, so their "
            "predictions cannot be compared. Choose a reference with the same tokenizer."
        )
    return token_ids


def _fit_window(window: int | None, context: int) -> int:
    window = window or max(2, min(_WINDOW, context))
    if window > context:
        raise RequestError(f"A window of {window} tokens does not fit the context of {context}.")
    return window
