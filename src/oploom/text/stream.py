"""Turn a reply's tokens into text as they arrive."""

import codecs
from collections.abc import Collection, Sequence

from oploom.text.stops import StopMatcher
from oploom.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3


class TextStream:
    """Gives out whole characters, and ends before the first stop string to be completed.

    Special tokens are not shown, except for the `markers` that a parser of the text needs.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        markers: Collection[str] = (),
    ) -> None:
        self.stop_string: str | None = None
        """The stop string that ended the text, if one has."""
        self._tokenizer = tokenizer
        self._markers = markers
        self._stops = frozenset(filter(None, stop))
        self._matcher = StopMatcher(self._stops) if self._stops else None
        self._unfinished = b""
        self._has_text = any(tokenizer.token_bytes(id_) is not None for id_ in prompt_ids)
        # A prompt given as ids may end inside a character, which the reply then completes.
        for token_id in prompt_ids[-_MAX_UNFINISHED_BYTES:]:
            self._decode(tokenizer.token_bytes(token_id) or b"")

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show."""
        piece = self._tokenizer.token_bytes(token_id, first=not self._has_text)
        if piece is None:
            if (name := self._tokenizer.decode([token_id])) not in self._markers:
                return self._stop_at(name) if name in self._stops else ""
            piece = name.encode()
        self._has_text = True
        text = self._decode(piece)
        return text if self._matcher is None else self._release(self._matcher, text)

    def finish(self) -> str:
        """The text still held back. A character that was cut short becomes U+FFFD."""
        text, self._unfinished = self._unfinished.decode(errors="replace"), b""
        if self._matcher is None:
            return text
        return self._release(self._matcher, text) + self._matcher.flush()

    def _stop_at(self, special_token: str) -> str:
        text = self.finish()
        self.stop_string = self.stop_string or special_token
        return text

    def _decode(self, piece: bytes) -> str:
        data = self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def _release(self, matcher: StopMatcher, text: str) -> str:
        if self.stop_string is not None:
            return ""
        text = matcher.release(text)
        self.stop_string = matcher.match
        return text
