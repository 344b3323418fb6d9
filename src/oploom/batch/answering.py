"""Answers the requests of a batch with a model in this process."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from oploom.errors import GenerationError
from oploom.protocols import PROTOCOLS, Failure, respond
from oploom.protocols.wire import Json

if TYPE_CHECKING:
    from oploom.api import Model

_OUT_OF_MEMORY = 503
_FORMATS = ("response_format", "output_format", "text.format", "output_config.format")
# A body that sets any field of a group gets no default for the others.
_SAME_SETTING = (
    ("json_schema", "regex", "grammar", *_FORMATS),
    ("repetition_penalty", "repeat_penalty"),
    ("stop", "stop_sequences"),
)


class ModelAnswerer:
    """`defaults` are options of the Python interface, for the requests that leave them out."""

    def __init__(self, model: Model, defaults: Json) -> None:
        # A bad default would otherwise be recorded as the failure of every line.
        model.stream([0], **defaults | {"chat_template_kwargs": None}).close()
        self._model = model
        self._defaults = defaults | {"max_output_tokens": defaults.get("max_tokens")}
        if isinstance(schema := defaults.get("json_schema"), str):
            self._defaults["json_schema"] = json.loads(schema)

    async def __call__(self, url: str, body: Json) -> tuple[int, Json]:
        raw = json.dumps(self._fill(url, body), ensure_ascii=False, separators=(",", ":")).encode()
        try:
            status, response = await respond(url, raw, self._model)
        except MemoryError:
            raise
        except Exception as error:  # Or this one line would stop every later run too.
            status, response = 500, Failure(500, f"Internal error: {error!r}").body(url)
        # Neither is the request's fault, so it must be left for the next run.
        if status == _OUT_OF_MEMORY or (status != 200 and self._model.stats().failure):
            raise GenerationError(response["error"]["message"])
        return status, response

    def _fill(self, url: str, body: Json) -> Json:
        fields = PROTOCOLS[url].body_type.model_fields
        wanted = {name for name in self._defaults if name in fields and not _has(body, name)}
        for group in _SAME_SETTING:
            if any(_has(body, path) for path in group if path.partition(".")[0] in fields):
                wanted.difference_update(group)
        return body | {name: self._defaults[name] for name in wanted}


def _has(body: Json, path: str) -> bool:
    value: object = body
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value is not None
