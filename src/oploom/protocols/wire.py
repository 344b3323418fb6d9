"""JSON and server-sent events, as bytes."""

import codecs
import uuid
from typing import Any

from pydantic_core import from_json, to_json

from oploom.protocols.failures import Failure

Json = dict[str, Any]


def decode(raw: bytes) -> Any:
    try:
        return from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Failure(400, "The body is nested deeper than the limit of 200 levels.") from None
        raise Failure(400, f"The body is not valid JSON: {error}.") from None


def encode(value: Any) -> bytes:
    # Some clients split a stream into lines at U+2028 too, so it must be escaped.
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def data_event(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(kind: str, payload: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **payload}))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
