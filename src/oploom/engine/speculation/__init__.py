"""Guesses at the next tokens, which a step checks all at once. They never change a reply."""

from oploom.engine.speculation.speculator import Speculator

__all__ = ["Speculator"]
