"""Changes to a checkpoint folder."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

BOS, BOS_TEXT = 1, "<|im_start|>"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_bos_twice(folder):
    """Make both the tokenizer and the chat template open with BOS, as Llama 3's do."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{BOS_TEXT} $A", special_tokens=[(BOS_TEXT, BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")


def spoil_embedding(folder, token):
    """Make the logits NaN from wherever `token` is read."""
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][token] = np.nan
    save_file(weights, folder / "model.safetensors")
