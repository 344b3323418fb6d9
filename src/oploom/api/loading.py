"""Puts a model together from its checkpoint."""

import os
from collections.abc import Mapping

from oploom.api.model import Model
from oploom.engine.generation import Engine
from oploom.engine.options import OptionDefaults
from oploom.engine.runner import Runner
from oploom.formats import open_checkpoint
from oploom.models import family_for
from oploom.runtime import Device, Executor
from oploom.text import Tokenizer


def load(
    model: str | os.PathLike[str],
    quant: str = "auto",
    device: str | Device | Executor | Mapping[str, float] = "auto",
    threads: int | None = None,
    context: int | None = None,
    revision: str | None = None,
) -> Model:
    """Load a Hugging Face repo id or a checkpoint folder.

    Args:
        quant: "int8", "none" for the stored precision, or "auto" for the device's choice.
        device: "cpu", "reference" (NumPy, float32), "auto", a registered name, a Device or an
            Executor. A map such as {"reference": 1, "cpu": 3} shares out the layers, in its order.
        threads: by default, as many as this process has cores to run on.
        context: the most tokens in a prompt and its reply; by default the model's own limit.
        revision: a branch, tag or commit of the repo.
    """
    checkpoint = open_checkpoint(model, revision=revision, accept=family_for)
    defaults = OptionDefaults(checkpoint.generation_config)
    tokenizer = Tokenizer.from_folder(checkpoint.folder)
    runner = Runner(checkpoint, quant=quant, device=device, threads=threads, context=context)
    engine = Engine(runner, tokenizer, checkpoint.eos_token_ids)
    return Model(checkpoint.name, engine, tokenizer, defaults)
