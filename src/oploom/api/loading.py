"""Puts a model together from its checkpoint."""

import os
from collections.abc import Mapping
from functools import partial

from oploom.api.model import Model
from oploom.engine.generation import Engine
from oploom.engine.options import OptionDefaults
from oploom.engine.runner import Runner
from oploom.errors import UnsupportedModelError
from oploom.formats import Checkpoint, open_checkpoint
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
    draft: str | os.PathLike[str] | None = None,
    *,
    cache_tokens: int | None = None,
) -> Model:
    """Load a Hugging Face repo id, a checkpoint folder, a GGUF file, or one as in "repo:Q4_K_M".

    Args:
        quant: "int8" or "int4" for float weights, "stored" for all as their file has them, or
            "none" for floats. "auto" is "stored" for a GGUF file or a quantized folder, and
            otherwise the device's choice.
        device: "cpu", "reference" (NumPy, float32), "auto", a registered name, a Device or an
            Executor. A map such as {"reference": 1, "cpu": 3} shares out the layers, in its order.
        threads: by default, as many as this process has cores to run on.
        context: the most tokens in a prompt and its reply; by default the model's own limit.
        revision: a branch, tag or commit of the repo.
        draft: a smaller model with the same tokenizer, to speculate with.
        cache_tokens: the size of the KV cache that all requests share; by default from free memory.
    """
    checkpoint = open_checkpoint(model, revision=revision, accept=family_for)
    defaults = OptionDefaults(checkpoint.generation_config)
    tokenizer = tokenizer_of(checkpoint)
    load_runner = partial(
        Runner, quant=quant, device=device, threads=threads, cache_tokens=cache_tokens
    )
    drafter = None
    if draft is not None:
        drafter = load_runner(_open_draft(draft, checkpoint.name, tokenizer), is_draft=True)
    runner = load_runner(checkpoint, context=context, promised=drafter.most_bytes if drafter else 0)
    engine = Engine(runner, tokenizer, checkpoint.eos_token_ids, drafter)
    return Model(checkpoint.name, engine, tokenizer, defaults)


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.metadata:
        return Tokenizer.from_gguf(checkpoint.metadata, checkpoint.config["gguf_file"])
    return Tokenizer.from_folder(checkpoint.folder)


def _open_draft(draft: str | os.PathLike[str], target: str, tokenizer: Tokenizer) -> Checkpoint:
    checkpoint = open_checkpoint(draft, accept=family_for)
    own = tokenizer_of(checkpoint)
    # Within a family the last few tokens often differ, which can only make a guess worse.
    ids = range(min(tokenizer.vocab_size, own.vocab_size) * 9 // 10)
    if own.decode(ids, skip_special=True) != tokenizer.decode(ids, skip_special=True):
        raise UnsupportedModelError(
            f"The draft model {checkpoint.name} has another vocabulary than {target}. "
            "Use a smaller model of the same family."
        )
    return checkpoint
