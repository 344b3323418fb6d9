"""The OpenAI and Anthropic protocols, without HTTP: JSON bodies in, responses and events out."""

from oploom.protocols.backend import Backend
from oploom.protocols.calls import PROTOCOLS, Call, respond
from oploom.protocols.failures import Failure

__all__ = ["PROTOCOLS", "Backend", "Call", "Failure", "respond"]
