"""GGUF files, told in the terms of a transformers checkpoint."""
