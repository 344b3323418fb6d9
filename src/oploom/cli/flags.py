"""The flags that mirror the Python interface: the arguments of `load`, and a request's options."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oploom.cli.text_input import read_file
from oploom.engine.options import LONGEST_CONSTRAINT
from oploom.errors import RequestError

Settings = dict[str, Any]

MODEL_HELP = "a Hugging Face repo id, a checkpoint folder, a GGUF file, or REPO:Q4_K_M"


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if (value := int(text)) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {value}")
        return value

    return integer


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"not valid JSON ({error})") from None


def _text_or_file(text: str) -> str:
    try:
        return read_file(Path(text[1:]), LONGEST_CONSTRAINT + 1) if text.startswith("@") else text
    except RequestError as error:
        raise ArgumentTypeError(str(error).rstrip(".")) from None


def _parse_device(text: str) -> str | dict[str, float]:
    """A name, or a map such as "cuda:0,1=3,cpu=1", where a name may itself hold commas."""
    if "=" not in text:
        return text
    entry = r"\s*([^\s=,:]+(?::[\d,]+)?)\s*=\s*(\d+(?:\.\d*)?|\.\d+)\s*"
    if not re.fullmatch(f"{entry}(?:,{entry})*", text):
        raise ArgumentTypeError(f"{text!r} is not a map of weights, such as reference=1,cpu=3")
    entries = re.findall(entry, text)
    if len(dict(entries)) < len(entries):
        raise ArgumentTypeError(f"{text!r} names a device twice")
    return {name: float(weight) for name, weight in entries}


def _valued(kind: Callable[[str], Any], metavar: str, text: str, **more: Any) -> Settings:
    return {"type": kind, "metavar": metavar, "help": text, **more}


_LOADING = {
    "quant": _valued(str, "KIND", "int8, int4, none (quantize nothing) or auto"),
    "device": _valued(
        _parse_device,
        "NAME",
        "cpu, reference (NumPy, float32), auto, or shares of the layers, as in reference=1,cpu=3",
    ),
    "threads": _valued(at_least(1), "N", "by default, one for each core available"),
    "context": _valued(at_least(1), "N", "the most tokens in a prompt and its reply"),
    "revision": _valued(str, "NAME", "a branch, tag or commit of the repo"),
    "draft": _valued(str, "MODEL", "a smaller model with the same tokenizer, to speculate with"),
    "cache_tokens": _valued(at_least(1), "N", "the size of the KV cache that requests share"),
}

_SAMPLING = {
    "max_tokens": _valued(int, "N", "end the reply after this many tokens"),
    "temperature": _valued(float, "X", "0 is greedy; higher is more varied"),
    "top_k": _valued(int, "N", "sample from this many likeliest tokens; 0 is all"),
    "top_p": _valued(float, "X", "sample from this share of the probability"),
    "min_p": _valued(float, "X", "drop tokens under this share of the likeliest"),
    "repetition_penalty": _valued(float, "X", "above 1, discourages any token seen so far"),
    "presence_penalty": _valued(float, "X", "subtracted once from each token of the reply"),
    "frequency_penalty": _valued(float, "X", "subtracted for each use of a token in the reply"),
    "logit_bias": _valued(_parse_json, "JSON", 'added to logits, as in {"42": -5}'),
    "seed": _valued(int, "N", "makes a sampled reply repeatable"),
    "stop": _valued(str, "TEXT", "end the reply before this text; repeatable", action="append"),
    "logprobs": _valued(int, "N", "report N alternatives to each token; implies --json"),
    "prompt_logprobs": _valued(int, "N", "the same for the prompt's tokens; implies --json"),
    "json_schema": _valued(_text_or_file, "JSON", "hold the reply to a JSON schema, or to @FILE"),
    "regex": _valued(str, "PATTERN", "hold the reply to a regular expression"),
    "grammar": _valued(_text_or_file, "TEXT", "hold the reply to Lark or GBNF, or to @FILE"),
    "ignore_eos": {"action": "store_true", "default": None, "help": "go on past the end of text"},
    "chat_template_kwargs": _valued(_parse_json, "JSON", "variables for the chat template"),
    "speculate": {"action": BooleanOptionalAction, "help": "check several guessed tokens a step"},
}


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_loading(parser: ArgumentParser) -> None:
    _add_group(parser, "loading", _LOADING)


def add_sampling(parser: ArgumentParser) -> None:
    _add_group(parser, "sampling (defaults come from the checkpoint)", _SAMPLING)


def loading(arguments: Namespace) -> Settings:
    """The keywords for `load`."""
    return _given(arguments, _LOADING)


def sampling(arguments: Namespace) -> Settings:
    """The keywords for a request."""
    return _given(arguments, _SAMPLING)


def _add_group(parser: ArgumentParser, title: str, flags: dict[str, Settings]) -> None:
    group = parser.add_argument_group(title)
    for name, settings in flags.items():
        group.add_argument(f"--{name.replace('_', '-')}", **settings)


def _given(arguments: Namespace, flags: dict[str, Settings]) -> Settings:
    return {name: value for name in flags if (value := getattr(arguments, name)) is not None}
