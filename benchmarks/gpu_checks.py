"""What a GPU must get right before it is timed."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from oploom import testing
from oploom.devices import find_device
from oploom.engine.runner import Runner
from oploom.engine.scheduler import Chunk
from oploom.host.resources import default_threads
from oploom.ops import PAGE_TOKENS
from oploom.testing.shapes import LLAMA_8B

SEEDS = range(6)
PAGED = "CacheWrite and PagedAttention"
MODELS = {"A model, quant none": "none", "A model, quant int4": "int4"}
TWO_LAYERS = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 8192}
# Each size runs directly, is captured, and is replayed.
STEP_TOKENS = [size for size in (300, 1, 5, 64) for _ in range(3)]
ROUNDING = 0.02


def conformance() -> dict[str, str]:
    """For each check, what went wrong, or nothing."""
    names, context = [*MODELS, *testing.OPERATORS, PAGED], multiprocessing.get_context("spawn")
    # Compiling takes nearly all of the time, so several processes share it.
    with ProcessPoolExecutor(min(default_threads(), 12), context) as pool:
        return dict(zip(names, pool.map(fault_of, names), strict=True))


def check_model(quant: str, config: dict[str, Any] = TWO_LAYERS) -> None:
    """Its logits may be as far from the CPU's floats as the CPU's own are under that quant."""
    from seeded_models import seeded_checkpoint

    on_card = seeded_checkpoint(config, find_device("cuda"))
    copies = {name: weight.copied_to(None) for name, weight in on_card.weights.items()}
    on_host = replace(on_card, weights=copies)
    exact, ours = _logits(on_host, "cpu", "none"), _logits(on_card, "cuda", quant)
    theirs = exact if quant == "none" else _logits(on_host, "cpu", quant)
    for tokens, truth, got, allowed in zip(STEP_TOKENS, exact, ours, theirs, strict=True):
        error, limit = (np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in (got, allowed))
        assert error < 1.25 * limit + ROUNDING, f"A step of {tokens} tokens is {error:.1%} off."


def _logits(checkpoint: Any, device: str, quant: str) -> list[np.ndarray]:
    length = sum(STEP_TOKENS)
    runner = Runner(
        checkpoint, quant=quant, device=device, threads=4, cache_tokens=length, context=length
    )
    tokens = np.random.default_rng(0).integers(runner.vocab_size, size=length).tolist()
    pages, start, results = list(range(-(-length // PAGE_TOKENS)))[::-1], 0, []
    for count in STEP_TOKENS:
        chunk = Chunk(tokens[start : start + count], start, pages, min(count, 64))
        results.append(np.array(runner.step([chunk])))
        start += count
    return results


def fault_of(name: str) -> str:
    try:
        if name in MODELS:
            check_model(MODELS[name])
        elif name == PAGED:
            assert testing.check_paged("cuda", SEEDS) == len(SEEDS), "A use was declined."
        else:
            assert testing.check_operator("cuda", name, SEEDS) == len(SEEDS), "A use was declined."
    except Exception:
        return traceback.format_exc()
    return ""
