"""The limits on a request. Each is well above real use."""

BODY_BYTES = 16 << 20
# These bodies are tokenized whole, however far they exceed the context.
COUNTED_BODY_BYTES = 2 << 20
SCHEMA_BYTES = 256 << 10
FIELDS = 1024
# Messages, their parts, tools and so on.
OBJECTS = 32768
N = 128
CHOICES = 512
# Over all choices. It is enough to give one choice a bias for every token.
BIASES = 1 << 18
TOOLS = 512
TOP_LOGPROBS = 20
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
