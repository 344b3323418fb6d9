"""A model that replies with the user's last message, through the real engine and parsers."""

import shutil

import numpy as np
from engine.scripted import EOS, ScriptedRunner
from support.checkpoints import CHATML_TEMPLATE, VOCAB_SIZE

from oploom import Model
from oploom.engine.generation import Engine
from oploom.engine.options import OptionDefaults
from oploom.engine.scheduler import StepLimits
from oploom.text import Tokenizer

POISON = "☠"
"""In place of this character, the logits are NaN."""


def parrot_model(checkpoint, scratch):
    folder = shutil.copytree(checkpoint, scratch / "model")
    (folder / "chat_template.jinja").write_text("{# <think> #}" + CHATML_TEMPLATE)
    tokenizer = Tokenizer.from_folder(folder)
    assistant = tokenizer.encode("<|im_start|>assistant\n")

    def script(history):
        start = len(history) - history[::-1].index(assistant[0]) - 1 + len(assistant)
        said = tokenizer.decode(history).rpartition("<|im_start|>user\n")[2].split("<|im_end|>")[0]
        before, poison, _ = said.partition(POISON)
        if rest := tokenizer.encode(before)[len(history) - start :]:
            return rest[0]
        return np.full(VOCAB_SIZE, np.nan) if poison else EOS

    runner = ScriptedRunner(script, context=2048, pages=4096)
    runner.limits = StepLimits(tokens=512, outputs=64, mixed_tokens=512)
    return Model("parrot", Engine(runner, tokenizer, {EOS}), tokenizer, OptionDefaults({}))
