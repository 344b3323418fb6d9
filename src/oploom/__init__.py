"""oploom: a fast inference runtime for language models, written in Python."""
