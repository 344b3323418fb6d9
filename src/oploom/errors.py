"""Everything that oploom raises on purpose."""


class OploomError(Exception):
    """The base of every error whose message is meant for the user."""


class CheckpointError(OploomError):
    """A checkpoint is missing, damaged or inconsistent."""


class UnsupportedModelError(CheckpointError):
    """A checkpoint needs an architecture or an option that oploom does not implement."""


class RequestError(OploomError, ValueError):
    """A prompt, a conversation or an option is not valid."""


class PromptTooLongError(RequestError):
    """A prompt does not fit in the model's context."""


class GenerationError(OploomError):
    """A valid request could not be completed."""


class ConstraintError(GenerationError):
    """A schema, regex or grammar turned out midway to allow no token, or to be too complex."""


class TensorError(OploomError, ValueError):
    """A shape, a dtype or an index is not valid."""


class GraphError(OploomError, ValueError):
    """A graph is not well formed."""


class DeviceError(OploomError):
    """A device is unknown, or cannot do what was asked."""


class OutOfMemoryError(OploomError, MemoryError):
    """A model or a request needs more memory than is available."""
