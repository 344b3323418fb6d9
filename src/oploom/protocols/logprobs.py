"""Log-probabilities, with tokens spelled as OpenAI spells them."""

import codecs
from collections.abc import Iterable, Sequence

from oploom.engine.logprobs import TokenLogprob
from oploom.engine.results import Delta
from oploom.protocols.wire import Json
from oploom.text import Tokenizer


def chat_logprobs(deltas: Iterable[Delta], tokenizer: Tokenizer) -> list[Json]:
    def describe(token_id: int, logprob: float) -> Json:
        piece = tokenizer.token_bytes(token_id)
        if piece is None:
            return {"token": tokenizer.decode([token_id]), "bytes": [], "logprob": logprob}
        token = piece.decode(errors="backslashreplace")
        return {"token": token, "bytes": list(piece), "logprob": logprob}

    return [
        describe(entry.token_id, entry.logprob)
        | {"top_logprobs": [describe(*other) for other in entry.top.items()]}
        for delta in deltas
        for entry in delta.logprobs or ()
    ]


class Columns:
    """The logprobs of one text completion, as parallel lists that are taken piece by piece."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add_prompt(self, text: str, token_ids: Sequence[int], first: Delta) -> None:
        scores = [None, *(first.prompt_logprobs or ())]
        has_text = False
        for token_id, score in zip(token_ids, scores, strict=True):
            token = self._spell(token_id)
            self._add_row(token, score)
            if (piece := self._tokenizer.token_bytes(token_id, first=not has_text)) is not None:
                self._offset += len(self._utf8.decode(piece))
                has_text = True
            elif text.startswith(token, self._offset):  # A BOS that the tokenizer added is not.
                self._offset += len(token)
        self._offset = len(text)

    def add_reply(self, delta: Delta) -> None:
        for score in delta.logprobs or ():
            self._add_row(self._spell(score.token_id), score)
            piece = self._tokenizer.token_bytes(score.token_id) or b""
            self._offset += len(self._utf8.decode(piece))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add_row(self, token: str, score: TokenLogprob | None) -> None:
        if score is None:
            self._rows.append((token, None, None, self._offset))
            return
        top: dict[str, float] = {}
        for token_id, logprob in (score.top | {score.token_id: score.logprob}).items():
            # Where two tokens are spelled alike, the likelier one stays.
            top.setdefault(self._spell(token_id), logprob)
        self._rows.append((token, score.logprob, top, self._offset))

    def _spell(self, token_id: int) -> str:
        piece = self._tokenizer.token_bytes(token_id)
        if piece is None:
            return self._tokenizer.decode([token_id])
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
