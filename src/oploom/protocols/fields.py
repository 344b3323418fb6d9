"""What the bodies of all protocols share: how they are checked, and the sampling options."""

import itertools
import json
import reprlib
from difflib import get_close_matches
from typing import Annotated, Any, NoReturn, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from oploom.protocols import limits, wire
from oploom.protocols.failures import Failure, invalid
from oploom.protocols.unsupported import NEUTRAL_VALUES
from oploom.protocols.wire import Json

T = TypeVar("T")

# A long list of bad items would otherwise make as long a list of errors.
Many = Annotated[list[T], Field(fail_fast=True)]
Turns = Annotated[Many[T], Field(min_length=1)]


def _check_size(value: T) -> T:
    text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
    if len(text) > limits.SCHEMA_BYTES:
        raise ValueError(f"its size is over the limit of {limits.SCHEMA_BYTES >> 10} KiB")
    return value


def _refuse(value: object) -> NoReturn:
    raise ValueError("it is not supported, so leave it out")


def or_text(part_type: str, parts: Any) -> BeforeValidator:
    """Lets a string stand for a list of one text part."""
    return BeforeValidator(
        lambda value: [{"type": part_type, "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | parts,
    )


Unsupported = Annotated[None, BeforeValidator(_refuse)]
Schema = Annotated[Json, AfterValidator(_check_size)]
Grammar = Annotated[str, AfterValidator(_check_size)]
Length = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Stops = Annotated[
    Many[Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]


class Shape(BaseModel):
    """A JSON object, in which null means absent and 4.0 means 4."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        if info.context and next(info.context) > limits.OBJECTS:
            raise Failure(400, f"The body has more than {limits.OBJECTS} messages and parts.")
        return {name: _whole(value) for name, value in given.items() if value is not None}


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and tools such as pandas write 4 as 4.0."""
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


class Body(Shape):
    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        given = wire.decode(raw)
        if not isinstance(given, dict):
            raise Failure(400, "The body must be a JSON object.")
        if len(given) > limits.FIELDS:
            raise Failure(400, f"The body has more than the limit of {limits.FIELDS} fields.")
        try:
            body = cls.model_validate(given, context=itertools.count(1))
        except ValidationError as error:
            raise _explain(error) from None
        for name, value in given.items():
            if value is not None and name not in cls.model_fields:
                cls._check_unread(name, value)
        return body

    @classmethod
    def _check_unread(cls, name: str, value: Any) -> None:
        """Clients send many fields of their own. Refuse those that are meant to change a reply."""
        if name in NEUTRAL_VALUES:
            if value not in NEUTRAL_VALUES[name]:
                raise invalid(name, "is not supported at this endpoint. Leave it out.")
        elif similar := get_close_matches(name[:100], cls.model_fields, n=1, cutoff=0.9):
            raise invalid(name, f"is not a field. Did you mean {similar[0]}?")


def _explain(error: ValidationError) -> Failure:
    first = error.errors(include_url=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in first["loc"])
    param = "".join(steps).removeprefix(".")
    if first["type"] == "missing":
        return invalid(param, "is required.")
    problem = first["msg"].removeprefix("Value error, ")[:300]
    if first["type"] == "literal_error":
        problem += f", not {reprlib.repr(first['input'])}"
    return invalid(param, f"is not valid: {problem}.")


class Sampled(Body):
    """Every protocol takes these, whether its makers define them or llama-server and vLLM do."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(max_length=20)], Any] | None = None
    seed: int | None = None
    stop: Stops | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None
    json_schema: Schema | None = None
    regex: Grammar | None = None
    grammar: Grammar | None = None

    def sampling(self, schema: Json | None = None) -> Json:
        """The options of the Python API. `schema` comes from the protocol's own field for one."""
        if schema is not None and self.json_schema is not None:
            raise invalid("json_schema", "cannot be given beside another output format.")
        options = {name: getattr(self, name) for name in _SAME_NAMES}
        return options | {
            # llama-server and vLLM spell "no cut" and "any seed" as -1.
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed == -1 else self.seed,
            "repetition_penalty": first_given(self.repetition_penalty, self.repeat_penalty),
            "json_schema": first_given(schema, self.json_schema),
            "regex": self.regex or None,
            "grammar": self.grammar or None,
        }


_SAME_NAMES = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "stop",
    "ignore_eos",
    "speculate",
)


def first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)
