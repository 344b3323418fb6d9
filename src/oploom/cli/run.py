"""`oploom run`: one reply, or a chat."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from oploom.cli import flags, terminal
from oploom.cli.chat import Chat
from oploom.cli.replies import ShownReply
from oploom.cli.text_input import pipe_stirs_within, read_piped
from oploom.engine.options import check_options
from oploom.errors import RequestError

SUMMARY = "Answer a prompt or piped text. With neither, chat in the terminal."
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_PATIENCE_SECONDS = 2


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    model_help = f"{flags.MODEL_HELP} (default: {DEFAULT_MODEL})"
    add("model", metavar="MODEL", nargs="?", default=DEFAULT_MODEL, help=model_help)
    add("-p", "--prompt", help="what to ask; it follows any piped text")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--stdin", action="store_true", help="read standard input to its end, however slow")
    flags.add_json(parser)
    flags.add_loading(parser)
    flags.add_sampling(parser)


def execute(arguments: Namespace) -> None:
    # Mistakes are found before the load, which may be a long download.
    options = check_options(flags.sampling(arguments))
    as_json = arguments.json or "logprobs" in options or "prompt_logprobs" in options
    text = _gather_prompt(arguments.prompt, wait=arguments.stdin)
    if text is None and (arguments.raw or as_json):
        raise RequestError("--raw, --json and --logprobs are for one reply. Give a prompt with -p.")
    if arguments.raw and arguments.system is not None:
        raise RequestError("--raw applies no chat template, so it has no place for --system.")
    system = arguments.system
    opening: list[Any] = [] if system is None else [{"role": "system", "content": system}]

    if sys.stderr.isatty():
        terminal.notice(f"Loading {arguments.model}")
    from oploom.api import load

    with load(arguments.model, **flags.loading(arguments)) as model:
        if text is None:
            Chat(model, opening, options).converse()
            return
        request = text if arguments.raw else [*opening, {"role": "user", "content": text}]
        stream = model.stream(request, **options)
        if as_json:
            terminal.write_json(asdict(stream.result()))
        else:
            ShownReply(model.context).show(stream)


def _gather_prompt(prompt: str | None, wait: bool) -> str | None:
    """Piped text and then `prompt`, or None if the user is at a terminal and gave neither."""
    if sys.stdin is None:
        piped = ""
    elif sys.stdin.isatty() and not wait:
        if prompt is None:
            return None
        piped = ""
    elif wait or prompt is None or pipe_stirs_within(_PATIENCE_SECONDS):
        piped = read_piped()
    else:
        # Scripts and remote shells often hand down a pipe that nobody will write to or close.
        terminal.notice("Standard input is silent, so only -p is used. Add --stdin to wait for it.")
        piped = ""
    parts = [part for part in (piped, prompt) if part and not part.isspace()]
    if not parts:
        raise RequestError("The prompt is empty. Give one with -p, or pipe it in.")
    return "\n\n".join(parts)
