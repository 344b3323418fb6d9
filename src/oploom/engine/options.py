"""The options of a request: what each may be, and where its default comes from."""

import json
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from oploom.errors import CheckpointError, RequestError

# Far beyond any useful setting, and small enough that no float32 score overflows.
_LARGEST = 1e6
_CUTS = ("top_k", "top_p", "min_p")
_CONSTRAINTS = ("json_schema", "regex", "grammar")
LONGEST_CONSTRAINT = 1 << 20
_CONFIG_OPTIONS = ("temperature", "repetition_penalty", *_CUTS)
# transformers applies this to a config that samples, and leaves it out when saving one.
_IMPLIED_TOP_K = 50


@dataclass(frozen=True, slots=True)
class Options:
    """Checked options. Each default here switches its feature off."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    ignore_eos: bool = False
    json_schema: str | None = None
    regex: str | None = None
    grammar: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    speculate: bool = False
    tools: Sequence[Any] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    # No caller sets these two: they follow from the reasoning and tool calls that a chat may have.
    markers: tuple[str, ...] = ()
    reply_grammar: tuple[str, str] | None = None
    """What errors call it, and its text."""

    @property
    def constraint(self) -> tuple[str, str] | None:
        """The kind and the text of whichever is set."""
        if self.reply_grammar:
            return self.reply_grammar
        texts = {kind: getattr(self, kind) for kind in _CONSTRAINTS}
        return next(((kind, text) for kind, text in texts.items() if text is not None), None)


class OptionDefaults:
    """What a checkpoint's generation config says about the options that a request leaves out."""

    def __init__(self, generation_config: Mapping[str, Any]) -> None:
        try:
            values = check_options({name: generation_config.get(name) for name in _CONFIG_OPTIONS})
        except RequestError as error:
            raise CheckpointError(f"The checkpoint's generation config is wrong: {error}") from None
        self._samples = bool(generation_config.get("do_sample"))
        top_k = _IMPLIED_TOP_K if self._samples else 0
        self._values = {"temperature": 1.0, "top_k": top_k, "speculate": True, **values}

    def fill(self, given: Mapping[str, Any]) -> Options:
        chosen = check_options(given)
        # A cut means nothing to greedy decoding, so to name one is to ask for sampling.
        if not self._samples and chosen.keys().isdisjoint(_CUTS):
            chosen.setdefault("temperature", 0.0)
        return Options(**(self._values | chosen))


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in their plain types, without those that are None."""
    checked = {}
    for name, value in given.items():
        if value is None:
            continue
        if name not in _CHECKS:
            raise RequestError(_describe_unknown(name))
        try:
            checked[name] = _CHECKS[name](value)
        except _Expected as expected:
            raise RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.") from None
    if len(constraints := [name for name in _CONSTRAINTS if name in checked]) > 1:
        raise RequestError(f"{' and '.join(constraints)} cannot be combined. Give one of them.")
    return checked


def _describe_unknown(name: str) -> str:
    from difflib import get_close_matches

    if similar := get_close_matches(name, _CHECKS, n=1, cutoff=0.75):
        return f"There is no option {name!r}. Did you mean {similar[0]!r}?"
    return f"There is no option {name!r}. The options are {', '.join(_CHECKS)}."


class _Expected(Exception):
    """Carries a description of the values that a check accepts."""


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_between(value: Any, low: float, high: float) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(low <= value <= high)


def _integer(least: float = -math.inf) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if not is_integer(value):
            raise _Expected("an integer")
        if value < least:
            raise _Expected(f"at least {least}")
        return int(value)

    return check


def _number(low: float, high: float) -> Callable[[Any], float]:
    def check(value: Any) -> float:
        if not _is_between(value, low, high):
            raise _Expected(f"a number from {low:.7g} to {high:.7g}")
        return float(value)

    return check


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _Expected("True or False")
    return value


def _logprobs(value: Any) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return _integer(least=0)(value)


def _stop(value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
        raise _Expected("a non-empty string or a list of them")
    return tuple(stops)


def _logit_bias(value: Any) -> dict[int, float]:
    # JSON spells the ids as strings.
    if not isinstance(value, Mapping) or not all(
        (token.isdecimal() if isinstance(token, str) else is_integer(token))
        and _is_between(bias, -math.inf, math.inf)
        for token, bias in value.items()
    ):
        raise _Expected("a mapping from token ids to numbers")
    return {int(token): float(min(max(bias, -_LARGEST), _LARGEST)) for token, bias in value.items()}


def _pattern(value: Any) -> str:
    if not isinstance(value, str) or len(value) > LONGEST_CONSTRAINT:
        raise _Expected(f"a string of at most {LONGEST_CONSTRAINT:,} characters")
    return value


def _schema(value: Any) -> str:
    try:
        return _pattern(json.dumps(value, allow_nan=False) if isinstance(value, dict) else value)
    except (_Expected, TypeError, ValueError, RecursionError):
        raise _Expected(
            f"a JSON schema of at most {LONGEST_CONSTRAINT:,} characters, as a dict or as text"
        ) from None


def _tools(value: Any) -> Sequence[Any]:
    with suppress(TypeError, ValueError, RecursionError):
        size = len(json.dumps(value, allow_nan=False))
        if isinstance(value, list | tuple) and size <= LONGEST_CONSTRAINT:
            return value
    raise _Expected(f"a list that takes at most {LONGEST_CONSTRAINT:,} characters as JSON")


def _tool_choice(value: Any) -> str | Mapping[str, Any]:
    if not isinstance(value, str | Mapping):
        raise _Expected('"auto", "none", "required" or a mapping that names a function')
    return value


def _keywords(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise _Expected("a mapping from names to values")
    return dict(value)


_CHECKS: dict[str, Callable[[Any], object]] = {
    "max_tokens": _integer(least=1),
    "temperature": _number(0, _LARGEST),
    "top_k": _integer(least=0),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(1 / _LARGEST, _LARGEST),
    "presence_penalty": _number(-_LARGEST, _LARGEST),
    "frequency_penalty": _number(-_LARGEST, _LARGEST),
    "logit_bias": _logit_bias,
    "seed": _integer(),
    "stop": _stop,
    "logprobs": _logprobs,
    "prompt_logprobs": _logprobs,
    "ignore_eos": _flag,
    "json_schema": _schema,
    "regex": _pattern,
    "grammar": _pattern,
    "chat_template_kwargs": _keywords,
    "speculate": _flag,
    "tools": _tools,
    "tool_choice": _tool_choice,
    "parallel_tool_calls": _flag,
}
