"""Checkpoints, from a folder or the Hugging Face Hub, as named weights and a config."""

from oploom.formats.checkpoint import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
