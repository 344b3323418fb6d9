"""The ways in which models mark their reasoning and their tool calls."""

from dataclasses import dataclass

from oploom.text.tools import Toolbox


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opener: str
    closer: str
    gap: str
    """What stands between the closer and the answer."""


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>", gap="\n\n"),
    ReasoningFormat("[THINK]", "[/THINK]", gap=""),
)


@dataclass(frozen=True, slots=True)
class CallFormat:
    opener: str
    closer: str = ""
    inner_markers: tuple[str, ...] = ()
    example: str = ""
    """A regex that finds a call of the tool NAME in what a template of this format writes."""


CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"

HERMES = CallFormat("<tool_call>", "</tool_call>", example=r'<tool_call>\s*\{\s*"name":\s*"NAME"')
# The opener is optional: a reply that begins with the JSON object is a call too.
LLAMA = CallFormat("<|python_tag|>", example=r'\{"name": "NAME", "parameters": \{"argument"')
MISTRAL_ARRAY = CallFormat("[TOOL_CALLS]", example=r'\[TOOL_CALLS\]\s*\[\{"name": "NAME"')
MISTRAL_NAMED = CallFormat(
    "[TOOL_CALLS]", inner_markers=(CALL_ID, ARGUMENTS), example=r"\[TOOL_CALLS\]NAME\["
)
CALL_FORMATS = (HERMES, MISTRAL_ARRAY, MISTRAL_NAMED, LLAMA)

RESULT_OPENER, RESULT_CLOSER = "<tool_response>", "</tool_response>"
# These open and close no turn, so a system or assistant message may hold them.
INLINE_MARKERS = (
    *(marker for each in REASONING_FORMATS for marker in (each.opener, each.closer)),
    HERMES.opener,
    HERMES.closer,
    RESULT_OPENER,
    RESULT_CLOSER,
)


@dataclass(frozen=True, slots=True)
class Markup:
    """What the reply to one prompt may hold besides its answer."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False
    toolbox: Toolbox | None = None
    calls: CallFormat = HERMES

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser must see, even where it is a special token."""
        markers: list[str] = []
        if self.reasoning:
            markers += self.reasoning.opener, self.reasoning.closer
        if self.toolbox:
            markers += self.calls.opener, self.calls.closer, *self.calls.inner_markers
        return tuple(filter(None, markers))
