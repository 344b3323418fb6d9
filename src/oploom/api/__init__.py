"""The Python interface: load a model, then ask it for text or logits."""

from oploom.api.loading import load
from oploom.api.model import Message, Model
from oploom.engine.generation import Stats
from oploom.engine.logprobs import TokenLogprob
from oploom.engine.results import Completion, Delta, ToolCall, Usage
from oploom.engine.streams import Stream

__all__ = [
    "Completion",
    "Delta",
    "Message",
    "Model",
    "Stats",
    "Stream",
    "TokenLogprob",
    "ToolCall",
    "Usage",
    "load",
]
