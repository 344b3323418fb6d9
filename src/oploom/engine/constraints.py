"""Holds a reply to a JSON schema, a regular expression or a grammar, with llguidance."""

from __future__ import annotations

from collections.abc import Set
from functools import cached_property, lru_cache
from time import thread_time
from typing import TYPE_CHECKING, Any

from oploom.engine.options import Options
from oploom.errors import ConstraintError, RequestError
from oploom.host.locks import ForkSafeLock
from oploom.text import Tokenizer
from oploom.text.messages import checked_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Free whitespace would let a model stall for ever, and would leave no token forced.
JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# Every other request waits meanwhile, and under some grammars one mask takes this long.
_LOOKAHEAD_SECONDS = 0.05


class Grammars:
    """Compiles constraints for one vocabulary. The last few are kept."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = max(vocab_size, tokenizer.vocab_size)
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._compiled = lru_cache(16)(self._compile)
        self._lock = ForkSafeLock()

    def constraint_for(self, options: Options) -> Constraint | None:
        if options.constraint is None:
            return None
        return Constraint(self._compiled(*options.constraint), self._lock)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        try:
            text = self._tokenizer.to_json()
            return LLTokenizer(text, self._vocab_size, self._eos_token_ids or None)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer allows no constraints: {error}") from None

    def _compile(self, kind: str, text: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits, grammar_from

        vocabulary, limits = self._vocabulary, LLParserLimits(verbose_errors=False)
        checked_text(text)
        try:
            if kind == "json_schema":
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=JSON_STYLE)
            else:
                grammar = grammar_from("regex" if kind == "regex" else "grammar", text)
        except ValueError as error:
            raise RequestError(f"The {kind} is not valid: {error}") from None
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some grammars turn out only now to allow nothing.
        if matcher.is_error():
            raise RequestError(f"The {kind} cannot be used: {_fault(matcher)}")
        return matcher


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, start: LLMatcher, lock: ForkSafeLock) -> None:
        self._start, self._lock = start, lock

    @cached_property
    def _matcher(self) -> LLMatcher:
        # Made late, so that a long queue of requests holds no copies.
        with self._lock:
            return self._start.deep_copy()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def masks(self, guesses: list[int]) -> list[bytes]:
        """The allowed tokens now, and after each guess up to the first that cannot lead on."""
        matcher = self._matcher
        masks = [matcher.compute_bitmask()]
        self._check()
        if guesses:
            # A guess may take the parser past its limits, which must not harm the reply.
            ahead, deadline = matcher.deep_copy(), thread_time() + _LOOKAHEAD_SECONDS
            for token in guesses:
                if not masks[-1][token // 8] >> token % 8 & 1 or thread_time() > deadline:
                    break
                ahead.consume_token(token)
                mask = b"" if ahead.is_stopped() else ahead.compute_bitmask()
                if not mask or ahead.is_error():
                    break
                masks.append(mask)
        return masks

    def advance(self, token: int) -> bool:
        """Take the token, and say whether the grammar is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _fault(self._matcher)
            raise ConstraintError(f"The reply cannot be held to its constraint: {reason}")


def _fault(matcher: LLMatcher) -> str:
    reason = matcher.get_error().replace("<non-verbose/>", "").strip()
    return "it allows no token" if reason == "NoExtensionBias" else reason
