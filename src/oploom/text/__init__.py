"""Between text and token ids: tokenizers, chat templates and streamed replies."""

from oploom.text.stream import TextStream
from oploom.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
