"""Turn a reply's tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from oploom.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3


class TextStream:
    """Gives out whole characters, and ends before the first stop string to be completed."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = [string for string in stop if string]
        self._held = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._has_text = any(tokenizer.token_bytes(id_) is not None for id_ in prompt_ids)
        # A prompt given as ids may end inside a character, which the reply then completes.
        for token_id in prompt_ids[-_MAX_UNFINISHED_BYTES:]:
            self._utf8.decode(tokenizer.token_bytes(token_id) or b"")

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show."""
        piece = self._tokenizer.token_bytes(token_id, first=not self._has_text)
        if piece is not None:
            self._has_text = True
            return self._release(self._utf8.decode(piece))
        # A special token is never shown, but callers name one as a stop string.
        if self._tokenizer.decode([token_id]) not in self._stops:
            return ""
        text = self.finish()
        self.stopped = True
        return text

    def finish(self) -> str:
        """The text still held back. A character that was cut short becomes U+FFFD."""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new_text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new_text
        # Choosing the match that ends first makes the cut independent of token boundaries.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            _, start = min(matches)
            return text[:start]
        safe = next((at for at in range(len(text)) if self._begins_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
