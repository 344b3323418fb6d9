"""A line of the output file."""

from dataclasses import dataclass
from typing import Any, Self

from oploom.protocols import wire
from oploom.protocols.wire import Json

ID_PREFIX = "batch_req_"
LINE_OPENING = b'{"id":"'


@dataclass(frozen=True, slots=True)
class Result:
    id: str
    custom_id: str | None
    response: Json | None
    error: Json | None

    @classmethod
    def decode(cls, fields: Any) -> Self | None:
        match fields:
            case {
                "id": str(id),
                "custom_id": str() | None as custom_id,
                "response": {"body": dict()} | None as response,
                "error": dict() | None as error,
            }:
                return cls(id, custom_id, response, error)
        return None

    def encode(self) -> bytes:
        return wire.encode(self) + b"\n"

    @property
    def body(self) -> Json:
        return self.response["body"] if self.response else {}

    @property
    def reply_tokens(self) -> int:
        usage = self.body.get("usage", {})
        return int(usage.get("completion_tokens", usage.get("output_tokens", 0)))
